"""A real guest keeps its files, EFI variables and TPM through its life. The tests run in order.

Each boot costs about a minute without KVM, so no test starts the guest more than once.
"""

import shutil

import pytest

from lab.real.linux_image import linux_image
from lab.rig import Card, Rig, wait_until
from lab.standin import guest_agent, launcher
from lab.standin.objects import holds, uid_of
from tests.guests import marks
from tests.guests.login import BOOT_SECONDS, Login
from tests.guests.marks import everywhere
from tests.rig.expect import succeeded

pytestmark = pytest.mark.guests

BELOW = ("deploys/s03_storage.py", "deploys/s04_kubevirt.py", "deploys/s06_gpu.py")
IMPORT, GUESTS = "deploys/s05_minio_cdi.py", "deploys/s07_windows_vm.py"
IMAGE, PHOTOS, REPOSITORY = "/srv/debian.qcow2", "/srv/photos.qcow2", "/srv/backups"
SETTINGS = {
    "allow_guest_shutdown": True,
    "backup_password": "correct horse",
    "backup_repository": REPOSITORY,
    "wait_timeout": BOOT_SECONDS,
}
MIB = 1 << 20
GROWN = {"system": 1024, "photos": 48, "scratch": 32}


def declared(login, name, sizes=None):
    size = {disk: f"{mebibytes}Mi" for disk, mebibytes in (sizes or {}).items()}
    return {
        "name": name,
        "os": "linux",
        "image_remote_path": IMAGE,
        "cpus": 1,
        "memory": "512Mi",
        "tpm": True,
        "expose": "node-port",
        "ssh_keys": [login.public_key],
        "disk_size": size.get("system"),
        "disks": [
            {"name": "photos", "image_remote_path": PHOTOS, "size": size.get("photos")},
            {"name": "scratch", "size": size.get("scratch", "16Mi")},
        ],
    }


def act(rig, action, *arguments):
    return succeeded(rig.run("pyinfra-kubevirt", "guest", action, rig.inventory(), *arguments))


def read_marks(rig, login, name):
    return dict(zip(marks.PLACES, login.run(rig, name, marks.READ), strict=True))


def read_sizes(rig, login, name):
    sizes = (int(size) / MIB for size in login.run(rig, name, marks.SIZES))
    return dict(zip(GROWN, sizes, strict=True))


def instance(rig, name):
    return rig.api.get("VirtualMachineInstance", name, "vms")


@pytest.fixture(scope="module")
def login(tmp_path_factory):
    return Login(tmp_path_factory.mktemp("login"))


@pytest.fixture(scope="module")
def rig(login, tmp_path_factory):
    with Rig(qemu=True) as rig:
        host = rig.hosts[0]
        host.path(IMAGE).parent.mkdir(exist_ok=True)
        shutil.copyfile(linux_image(), host.path(IMAGE))
        shutil.copyfile(marks.photos_image(tmp_path_factory.mktemp("photos")), host.path(PHOTOS))
        rig.data.update(SETTINGS, guests=[declared(login, "work")])
        succeeded(rig.pyinfra(*BELOW, IMPORT, GUESTS))
        yield rig


@pytest.fixture(scope="module")
def identity(rig):
    """The firmware UUID, serial number and MAC address that the guest's first VM has."""
    domain = rig.api.get("VirtualMachine", "work", "vms")["spec"]["template"]["spec"]["domain"]
    (interface,) = domain["devices"]["interfaces"]
    return [domain["firmware"]["uuid"], domain["firmware"]["serial"], interface["macAddress"]]


def test_the_guest_takes_its_ssh_key_and_has_the_identity_of_its_vm(rig, login, identity):
    assert login.run(rig, "work", marks.IDENTITY) == identity
    assert read_marks(rig, login, "work") == everywhere("none")


def test_a_freeze_reaches_its_agent(rig):
    wait_until(lambda: holds(instance(rig, "work"), "AgentConnected"), "the agent")
    folder = rig.hosts[0].path(launcher.folder_of(uid_of(instance(rig, "work"))))
    url = "/apis/subresources.kubevirt.io/v1/namespaces/vms/virtualmachineinstances/work"
    rig.api.request("PUT", f"{url}/freeze", {"unfreezeTimeout": "300s"})
    assert guest_agent.ask(folder, "guest-fsfreeze-status") == "frozen"
    rig.api.request("PUT", f"{url}/unfreeze", {})
    assert guest_agent.ask(folder, "guest-fsfreeze-status") == "thawed"


def test_it_is_restarted_for_larger_disks_and_sees_them_with_its_marks(rig, login):
    login.run(rig, "work", marks.write("before"))
    rig.data["guests"] = [declared(login, "work", GROWN)]
    assert "warning [" not in succeeded(rig.pyinfra(IMPORT, GUESTS))
    assert read_sizes(rig, login, "work") == GROWN
    assert read_marks(rig, login, "work") == everywhere("before")


def test_it_runs_on_after_a_snapshot(rig, login):
    act(rig, "snapshot", "work", "--as", "first")
    login.run(rig, "work", marks.write("second"))
    assert read_marks(rig, login, "work") == everywhere("second")


def test_a_rollback_brings_back_every_mark(rig, login, identity):
    act(rig, "rollback", "work", "--to", "first", "--confirm", "work")
    assert read_marks(rig, login, "work") == everywhere("before")
    assert login.run(rig, "work", marks.IDENTITY) == identity


def test_a_rename_keeps_every_mark_and_the_identity(rig, login, identity):
    act(rig, "rename", "work", "studio")
    rig.data["guests"] = [declared(login, "studio", GROWN)]
    succeeded(rig.pyinfra(IMPORT, GUESTS))
    assert read_marks(rig, login, "studio") == everywhere("before")
    assert login.run(rig, "studio", marks.IDENTITY) == identity


def test_a_clone_has_the_files_but_a_tpm_and_an_identity_of_its_own(rig, login, identity):
    act(rig, "stop", "studio")
    act(rig, "clone", "studio", "twin")
    guests = [declared(login, "twin", GROWN) | {"state": "running"}]
    succeeded(rig.pyinfra(IMPORT, GUESTS, guests=guests))
    found = read_marks(rig, login, "twin")
    assert [found[disk] for disk in GROWN] == ["before"] * 3 and found["tpm"] == "none"
    assert not set(login.run(rig, "twin", marks.IDENTITY)) & set(identity)
    act(rig, "stop", "twin")


def test_a_restore_on_a_new_host_with_another_card_brings_back_the_whole_guest(
    rig, login, identity
):
    act(rig, "backup", "studio")
    with Rig({"gpu2": [Card(pci_id="10de:2204")]}, qemu=True) as fresh:
        # It gets the backups, and neither image.
        shutil.copytree(rig.hosts[0].path(REPOSITORY), fresh.hosts[0].path(REPOSITORY))
        succeeded(fresh.pyinfra(*BELOW, IMPORT))
        fresh.data.update(SETTINGS, guests=rig.data["guests"])
        act(fresh, "restore", "studio")
        succeeded(fresh.pyinfra(IMPORT, GUESTS))
        assert read_marks(fresh, login, "studio") == everywhere("before")
        assert login.run(fresh, "studio", marks.IDENTITY) == identity
        assert read_sizes(fresh, login, "studio") == GROWN
