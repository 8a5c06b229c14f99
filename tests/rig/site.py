"""What the tests of a whole site with one Windows guest share."""

from contextlib import contextmanager

SITE, RESET, IMAGE = "deploys/site.py", "deploys/reset.py", "/srv/windows.qcow2"


@contextmanager
def replaced(host, path, text):
    before = host.path(path).read_text()
    if text is None:
        host.path(path).unlink()
    else:
        host.write(path, text)
    try:
        yield
    finally:
        host.write(path, before)


def guest(rig):
    return rig.api.get("VirtualMachineInstance", "windows", "vms")


def state_folder(rig):
    [claim] = rig.api.list("PersistentVolumeClaim", "vms", "persistent-state-for=windows")
    return rig.volume(claim["metadata"]["name"], "vms").parent
