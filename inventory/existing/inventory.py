"""A GPU guest on a cluster that is already there. See docs/existing-cluster.md."""

# Here @local means the controller, which is no node: nothing is run over SSH.
hosts = ["@local"]
