"""Quarters of a T4, on a host with NVIDIA's vGPU manager. See docs/providers.md."""

hosts = [("gpu1.example.com", {"ssh_user": "ubuntu", "node_name": "gpu1"})]
