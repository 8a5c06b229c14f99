"""Runs against the rig's cluster with a kubeconfig alone: the inventory's one host is @local."""

import tempfile
from pathlib import Path


def inventory(rig, **data):
    given = rig.data | {"platform": "existing", "kubeconfig": str(rig.server.kubeconfig)} | data
    hosts = [("@local", {key: value for key, value in given.items() if value is not None})]
    path = Path(tempfile.mkdtemp(prefix="inventory-", dir=rig.folder)) / "inventory.py"
    path.write_text(f"hosts = {hosts!r}\n")
    return path


def without_ssh(rig, stage, *flags, **data):
    consent = [] if "--dry" in flags else ["-y"]
    return rig.run("pyinfra", *consent, inventory(rig, **data), stage, *flags)


class Remote:
    """Stands where `tests.rig.expect.quiet` takes a rig."""

    def __init__(self, rig, **data):
        self.rig, self.data, self.writes = rig, data, rig.writes

    def pyinfra(self, stage, *flags, **data):
        return without_ssh(self.rig, stage, *flags, **self.data | data)

    def command(self, name, *flags, **data):
        path = inventory(self.rig, **self.data | data)
        return self.rig.run("pyinfra-kubevirt", name, path, *flags)
