"""Further, dropped and grown disks through a reset and a new install. The tests run in order."""

import pytest

from lab.rig import Card, make_qcow2
from pyinfra_kubevirt.cluster.kubeadm import ADMIN_CONF
from tests.rig.apt_repository import bare_rig
from tests.rig.expect import command, succeeded
from tests.rig.site import IMAGE, RESET, SITE, guest, replaced

DISKS = ("windows-disk", "windows-disk-data", "windows-disk-old")
MIB = 1 << 20


def files(rig):
    return [rig.volume(name, "vms") for name in DISKS]


@pytest.fixture(scope="module")
def rig():
    with bare_rig({"plane": [], "worker": [Card()]}) as rig:
        make_qcow2(rig.hosts[1].path(IMAGE))
        rig.data.update(windows_vm_image_remote_path=IMAGE, allow_guest_shutdown=True)
        disks = [{"name": "data", "size": "8Mi"}, {"name": "old", "size": "8Mi"}]
        succeeded(rig.pyinfra(SITE, windows_vm_disks=disks))
        for file in files(rig):
            with file.open("r+b") as disk:
                disk.write(file.parent.name.encode())
        rig.data.update(windows_vm_disk_size="80Mi", windows_vm_disks=[disks[0] | {"size": "16Mi"}])
        yield rig


def test_drift_lists_the_growth_and_the_dropped_disk(rig):
    result = command(rig, "drift", rig.inventory())
    assert result.returncode == 3, result
    assert "windows-disk-data from 8Mi to 16Mi" in result.stdout
    assert "[disk-detached]" in result.stdout
    succeeded(rig.pyinfra("deploys/s07_windows_vm.py"))


def test_with_the_cluster_away_a_reset_would_keep_every_disk(rig):
    with replaced(rig.hosts[0], ADMIN_CONF, ""):
        output = succeeded(rig.pyinfra(RESET, "--dry", confirm_reset="worker"))
    kept = output.partition("keep these disks")[2]
    assert all(file.parent.name in kept for file in files(rig)), output


def test_a_new_install_attaches_them_as_they_were_and_can_grow_them_further(rig):
    before = files(rig)
    succeeded(rig.pyinfra(RESET, confirm_reset="worker"))
    assert rig.api.list("DataVolume") == []
    rig.hosts[1].path(IMAGE).unlink()
    rig.data.update(windows_vm_disk_size="82Mi", allow_guest_shutdown=False)
    assert "windows-disk from 80Mi to 82Mi" in succeeded(rig.pyinfra(SITE, "--dry"))

    output = succeeded(rig.pyinfra(SITE))
    assert "Now: import" not in output and "[disk-detached]" in output
    assert files(rig) == before
    assert [file.stat().st_size for file in before] == [82 * MIB, 16 * MIB, 8 * MIB]
    assert all(file.read_bytes().startswith(file.parent.name.encode()) for file in before)
    assert [each["dataVolume"]["name"] for each in guest(rig)["spec"]["volumes"]] == [*DISKS[:2]]
    assert command(rig, "drift", rig.inventory()).returncode == 0
