"""A real guest keeps its files, EFI variables and TPM through its life. The tests run in order."""

import pytest

from lab.rig import Rig, wait_until
from lab.standin.objects import holds
from tests.guests.inside import IDENTITY, READ_MARKS, Login, prepare, write_marks
from tests.rig.expect import succeeded

pytestmark = pytest.mark.guests

IMPORT, GUESTS = "deploys/s05_minio_cdi.py", "deploys/s07_windows_vm.py"


@pytest.fixture(scope="module")
def login(tmp_path_factory):
    return Login(tmp_path_factory.mktemp("login"))


@pytest.fixture(scope="module")
def rig(login):
    with Rig(qemu=True) as rig:
        prepare(rig)
        rig.data["guests"] = [login.declare("work")]
        succeeded(rig.pyinfra(IMPORT, GUESTS))
        yield rig


def act(rig, action, *arguments):
    return succeeded(rig.run("pyinfra-kubevirt", "guest", action, rig.inventory(), *arguments))


def test_the_guest_takes_its_ssh_key_and_has_the_identity_of_its_vm(rig, login):
    domain = rig.api.get("VirtualMachine", "work", "vms")["spec"]["template"]["spec"]["domain"]
    assert login.run(rig, "work", IDENTITY) == [
        domain["firmware"]["uuid"],
        domain["firmware"]["serial"],
        domain["devices"]["interfaces"][0]["macAddress"],
    ]
    wait_until(
        lambda: holds(rig.api.get("VirtualMachineInstance", "work", "vms"), "AgentConnected"),
        "the agent",
    )


def test_the_marks_outlast_a_restart(rig, login):
    assert login.run(rig, "work", READ_MARKS) == ["none"] * 3
    # Nothing syncs the file, so only a clean shutdown keeps it.
    login.run(rig, "work", write_marks("before") + "touch /run/first-boot")
    act(rig, "restart", "work")
    assert login.run(rig, "work", "test ! -e /run/first-boot" + READ_MARKS) == ["before"] * 3
