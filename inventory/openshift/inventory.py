"""OpenShift. Run deploys/openshift.py; see docs/openshift.md."""

# Here @local means the controller, which is no node: nothing is run over SSH.
hosts = ["@local"]
