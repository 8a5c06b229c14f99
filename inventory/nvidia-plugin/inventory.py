"""Cards that NVIDIA's sandbox device plugin advertises. See docs/providers.md."""

# Here @local means the controller, which is no node: nothing is run over SSH.
hosts = ["@local"]
