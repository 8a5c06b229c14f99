"""Disks in a folder of the node's, by KubeVirt's provisioner. See docs/storage.md."""

hosts = [("gpu1.example.com", {"ssh_user": "ubuntu", "node_name": "gpu1"})]
