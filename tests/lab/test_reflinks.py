"""Snapshots of a running guest whose volumes are on a real XFS. Run in order."""

import base64
import json
import re
import subprocess

import pytest

from lab.guest.demo import PYINFRA
from lab.guest.inventory import VM_NAME, write_inventory
from lab.guest.tools import install_missing, run
from pyinfra_kubevirt.host.paths import LOCAL_PATH
from tests.rig.expect import succeeded

pytestmark = pytest.mark.lab_full

DISK = f"$(echo {LOCAL_PATH}/pvc-*_{VM_NAME}-disk/disk.img)"
SAVED = f"{LOCAL_PATH}/.pyinfra-kubevirt/snapshots/vms/{VM_NAME}/one/disks/system.img"
DATA_MIB = 16
SCRIBBLE = f"dd if=/dev/urandom of={DISK} bs=1M count={DATA_MIB} conv=notrunc,fsync status=none"


@pytest.fixture(scope="module", autouse=True)
def _installed_on_xfs(bare, pyinfra, tmp_path_factory):
    # The guest has the kernel's XFS but not its tools, so the filesystem is made here.
    install_missing({"mkfs.xfs": "xfsprogs"})
    folder = tmp_path_factory.mktemp("xfs")
    run("truncate", "--size=20G", folder / "volumes.xfs")
    run("mkfs.xfs", "-q", "-m", "reflink=1", folder / "volumes.xfs")
    run("fallocate", "--dig-holes", folder / "volumes.xfs")
    run("tar", "-Sczf", "volumes.tgz", "volumes.xfs", cwd=folder)
    bare.sudo(
        f"base64 -d | tar -xzC /var; mkdir -p {LOCAL_PATH}\n"
        f"echo '/var/volumes.xfs {LOCAL_PATH} xfs loop 0 0' >>/etc/fstab; mount {LOCAL_PATH}",
        stdin=base64.b64encode((folder / "volumes.tgz").read_bytes()).decode(),
    )
    succeeded(pyinfra("deploys/site.py"))


def command(guest, action, *options):
    inventory = write_inventory(guest, guest.folder / "test_inventory.py")
    words = [PYINFRA.with_name("pyinfra-kubevirt"), "guest", action, inventory, VM_NAME, *options]
    result = subprocess.run(words, capture_output=True, text=True, timeout=1800)
    print(result.stderr)
    assert result.returncode == 0, result.stderr
    return result.stderr


def instance_uid(guest):
    found = json.loads(guest.ssh(f"kubectl -n vms get vmi {VM_NAME} -o json").stdout)
    assert found["status"]["phase"] == "Running"
    return found["metadata"]["uid"]


def used_mib(guest):
    return int(guest.sudo(f"sync; df -m --output=used {LOCAL_PATH}").split()[-1])


def digest(guest, path):
    return guest.sudo(f"sha256sum <{path}")


def test_a_snapshot_freezes_the_guest_briefly_and_takes_no_room(guest):
    guest.sudo(SCRIBBLE)
    instance, used = instance_uid(guest), used_mib(guest)
    assert "while the guest is frozen" in command(guest, "snapshot", "--as", "one", "--dry")
    output = command(guest, "snapshot", "--as", "one")
    assert float(re.search(r"was frozen for ([\d.]+) s", output)[1]) < 10
    assert instance_uid(guest) == instance
    told = guest.sudo(f"cat /run/standin/{instance}/agent.log").split()
    assert told == ["guest-fsfreeze-freeze", "guest-fsfreeze-thaw"]
    assert used_mib(guest) - used < DATA_MIB / 4
    assert digest(guest, SAVED) == digest(guest, DISK)


def test_later_writes_do_not_reach_the_snapshot_and_a_rollback_undoes_them(guest):
    saved = digest(guest, SAVED)
    guest.sudo(SCRIBBLE)
    assert digest(guest, SAVED) == saved != digest(guest, DISK)
    command(guest, "rollback", "--to", "one", "--confirm", VM_NAME)
    assert digest(guest, DISK) == saved and instance_uid(guest)
    guest.sudo(SCRIBBLE)
    assert digest(guest, SAVED) == saved
