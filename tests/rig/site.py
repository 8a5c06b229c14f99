"""What the tests of a whole site with one Windows guest share."""

from contextlib import contextmanager

SITE, RESET, IMAGE = "deploys/site.py", "deploys/reset.py", "/srv/windows.qcow2"
BEFORE_REBOOT = """
from pyinfra_kubevirt.operations.guests.node_downtime import running_guests, shut_down_for_reboot
from pyinfra_kubevirt.runtime import Change, step

@step
def before_reboot(session):
    yield Change(f"shut down {running_guests(session)}")
    shut_down_for_reboot(session)

before_reboot(name="Shut the guests down")
"""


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


@contextmanager
def program(rig, name, script):
    """Put a script in front of one of the host's programs."""
    path = rig.hosts[0].path(f"/usr/local/sbin/{name}")
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    try:
        yield
    finally:
        path.unlink()


def guest(rig):
    return rig.api.get("VirtualMachineInstance", "windows", "vms")


def state_folder(rig):
    [claim] = rig.api.list("PersistentVolumeClaim", "vms", "persistent-state-for=windows")
    return rig.volume(claim["metadata"]["name"], "vms").parent
