"""Further disks, growth, snapshots and backups on the real KubeVirt and CDI. Run in order.

A nested boot takes minutes without KVM, so several steps share each boot.
"""

import re
import signal
import socket
import subprocess
import time

import pytest

from lab.real.inventory import VM_NAME
from pyinfra_kubevirt.host.paths import LOCAL_PATH
from tests.guests import marks
from tests.guests.marks import everywhere
from tests.rig.expect import succeeded

pytestmark = pytest.mark.real_copies

PHOTOS = "/var/tmp/pyinfra-kubevirt-real-lab-photos.qcow2"
# An earlier run's backups are of another VM with the same name.
REPOSITORY = f"/var/tmp/pyinfra-kubevirt-real-lab-backups-{int(time.time())}"
NEW_NAME, CLONE = f"{VM_NAME}-renamed", f"{VM_NAME}-clone"
GROWN_MIB = {"system": 768, "photos": 48, "scratch": 32}


def further_disks(photos=None, scratch="16Mi"):
    return [
        {"name": "photos", "image_remote_path": PHOTOS, "size": photos},
        {"name": "scratch", "size": scratch},
    ]


def read_marks(target):
    return dict(zip(marks.PLACES, target.in_vm(marks.READ).split(), strict=True))


def read_sizes(target):
    sizes = (int(size) >> 20 for size in target.in_vm(marks.SIZES).split())
    return dict(zip(GROWN_MIB, sizes, strict=True))


def assert_site_has_nothing_to_do(target):
    rerun = target.pyinfra("site")
    # A healthy host can have warnings of its own, such as an address from DHCP.
    assert not re.search(r"warning \[[a-z-]+\] .*" + VM_NAME, succeeded(rerun))
    assert rerun.changes == []


def wait_for_the_folders_to_go(target):
    target.wait_for("its folders to go", lambda: VM_NAME not in target.sudo(f"ls {LOCAL_PATH}"))


@pytest.fixture(scope="module")
def identity(target, tmp_path_factory):
    """Start the VM with two further disks, and give the identity that it reads from inside."""
    target.send_image()
    succeeded(target.pyinfra("site"))
    target.send_image(marks.photos_image(tmp_path_factory.mktemp("photos")), PHOTOS)
    target.settings |= {
        "allow_guest_shutdown": "true",
        "backup_repository": REPOSITORY,
        "backup_password": "real-lab",
    }
    target.turn_off_cloud_init()
    target.act("stop")
    target.guest["disks"] = further_disks()
    succeeded(target.pyinfra("site"))
    target.act("start")
    return target.in_vm(marks.IDENTITY).split()


def test_the_vm_can_write_to_each_of_its_disks(target, identity):
    target.in_vm(marks.write("before"))
    assert read_marks(target) == everywhere("before")


@pytest.mark.parametrize(("option", "greeting"), [("--ssh", b"SSH-"), ("--vnc", b"RFB ")])
def test_connect_leads_to_the_vm(target, identity, option, greeting):
    command = [*target.guest_command("connect", option), *target.data_options()]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as tunnel:
        try:
            ports = (re.search(r"127\.0\.0\.1:(\d+)", line) for line in tunnel.stdout)
            port = int(next(filter(None, ports))[1])
            with socket.create_connection(("127.0.0.1", port), timeout=120) as connection:
                assert connection.recv(4, socket.MSG_WAITALL) == greeting
        finally:
            tunnel.send_signal(signal.SIGINT)


def test_the_disks_of_the_stopped_vm_grow_and_are_copied(target, identity):
    target.act("stop")
    system, photos, scratch = (f"{size}Mi" for size in GROWN_MIB.values())
    target.guest |= {"disk_size": system, "disks": further_disks(photos, scratch)}
    succeeded(target.pyinfra("site"))
    target.act("snapshot", "--as", "first")
    target.act("clone", CLONE)
    assert target.kubectl(f"get -n {target.namespace} vm {CLONE} -o name")
    target.act("remove", "--confirm", CLONE, "--delete-disks", name=CLONE)
    target.act("start")
    assert read_sizes(target) == GROWN_MIB
    assert read_marks(target) == everywhere("before")
    assert_site_has_nothing_to_do(target)


def test_a_backup_shuts_the_vm_down_and_starts_it_again(target, identity):
    output = target.act("backup", "--verify")
    assert "reads back the same" in output and "shutdown-" not in output
    assert read_marks(target) == everywhere("before")


def test_a_rollback_brings_back_every_mark(target, identity):
    target.in_vm(marks.write("second"))
    assert read_marks(target) == everywhere("second")
    target.act("rollback", "--to", "first", "--confirm", VM_NAME)
    assert read_marks(target) == everywhere("before")
    assert target.in_vm(marks.IDENTITY).split() == identity


def test_a_restore_brings_back_a_vm_that_was_deleted_with_its_disks(target, identity):
    target.act("remove", "--confirm", VM_NAME, "--delete-disks")
    wait_for_the_folders_to_go(target)
    target.act("restore")
    target.guest["state"] = "running"
    succeeded(target.pyinfra("site"))
    assert read_marks(target) == everywhere("before")
    assert read_sizes(target) == GROWN_MIB
    assert target.in_vm(marks.IDENTITY).split() == identity


def test_a_rename_keeps_every_mark_and_the_identity(target, identity):
    target.act("rename", NEW_NAME)
    target.guest["name"] = NEW_NAME
    succeeded(target.pyinfra("site"))
    assert read_marks(target) == everywhere("before")
    assert target.in_vm(marks.IDENTITY).split() == identity
    assert_site_has_nothing_to_do(target)


def test_a_removal_leaves_no_vm_and_no_claim(target, identity):
    target.act("remove", "--confirm", NEW_NAME, "--delete-disks")
    left = target.kubectl(f"get -n {target.namespace} vm,dv,pvc,service,secret -o name")
    assert VM_NAME not in left
    wait_for_the_folders_to_go(target)
