"""A site with mirrors, a proxy and a CA of its own. See docs/closed-networks.md."""

hosts = [("gpu1.example.com", {"ssh_user": "ubuntu", "node_name": "gpu1"})]
