"""Site from bare hosts, where only the worker has a guest with the LAN and a drive."""

import pytest

from lab.rig import Card, make_qcow2
from tests.rig.apt_repository import bare_rig
from tests.rig.copies import entry, instance_uid
from tests.rig.expect import lifecycle, refused
from tests.rig.site import SITE

DRIVE = "0000:04:00.0"
GUEST = entry(lan=True, pci_devices=[DRIVE], disks=[])


@pytest.fixture(scope="module")
def rig():
    with bare_rig({"plane": [], "desk": [Card(driver="nouveau")]}) as rig:
        for host in rig.hosts:
            host.add_drive(DRIVE, "144d:a808", "nvme")
        rig.hosts[1].add_bridge("br0")
        make_qcow2(rig.hosts[1].path(GUEST["image_remote_path"]))
        rig.data["allow_reboot"] = True
        yield rig


def test_an_address_in_group_data_binds_no_hosts_drive(rig):
    refused(rig.pyinfra(SITE, guests=[GUEST], lan_bridge="br0"), "guest-needs-one-host")
    assert [host.reboots for host in rig.hosts] == [0, 0]


def test_only_the_workers_drive_is_bound_and_its_guest_runs(rig):
    rig.hosts[1].data |= {"guests": [GUEST], "lan_bridge": "br0"}
    lifecycle(rig, SITE)
    assert [host.driver(DRIVE) for host in rig.hosts] == ["nvme", "vfio-pci"]
    assert instance_uid(rig)
