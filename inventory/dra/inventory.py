"""Cards by claim, on a cluster with NVIDIA's DRA driver. See docs/providers.md."""

# SSH lets the ResourceSlices be compared with the real bindings.
hosts = [("gpu1.example.com", {"ssh_user": "ubuntu", "node_name": "gpu1"})]
