"""Disks on an NFS export. See docs/storage.md."""

hosts = [("gpu1.example.com", {"ssh_user": "ubuntu", "node_name": "gpu1"})]
