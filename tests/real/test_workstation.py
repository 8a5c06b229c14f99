"""A guest on the LAN with its own devices, on the real KubeVirt and Multus. Run in order."""

import json
import os
import subprocess

import pytest

from lab.guest import workstation as ws
from lab.guest.demo import PYINFRA
from lab.guest.disk import ADDRESS
from lab.real.inventory import write_inventory
from lab.real.linux_image import workstation_image
from lab.real.machine import RealWorkstation
from tests.real.target import Target
from tests.rig.expect import succeeded

pytestmark = pytest.mark.real_workstation

USB_IDS = "cd /sys/bus/usb/devices; for d in */idVendor; do echo $(cat $d ${d%/*}/idProduct); done"
TABLET = ws.TABLET_ID.replace(":", " ")


@pytest.fixture(scope="module")
def host(request):
    host = RealWorkstation()
    host.supplies()
    workstation_image()
    if not os.environ.get("LAB_KEEP_DISK"):
        host.reset()
    host.up()
    host.add_wire()
    yield host
    if not request.session.testsfailed:  # Its disk does not suit the plain guest's hardware.
        host.reset()


@pytest.fixture(scope="module")
def target(host, tmp_path_factory):
    inventory = write_inventory(
        host,
        host.folder / "test_inventory.py",
        gpu_pci_addresses=[ws.FAR_CARD.display],
        gpu_extra_functions=[ws.FAR_CARD.audio],
        lan_interface=ws.WIRE,
        metrics_server=None,
        metallb_addresses=None,
    )
    target = Target(inventory, tmp_path_factory.mktemp("real"), host.forward_node_ports)
    target.guest |= {
        "memory": "1Gi",
        "lan": True,
        "usb_devices": [ws.TABLET_ID],
        "pci_devices": [ws.SPARE_DRIVE],
        "dedicated_cpus": True,
        "hugepages": True,
    }
    target.send_image(workstation_image())
    succeeded(target.pyinfra("site"))
    return target


def shown(target, command, *options):
    words = [PYINFRA.with_name("pyinfra-kubevirt"), command, target.inventory, *options]
    return subprocess.run([*words, *target.data_options()], capture_output=True, text=True).stdout


def lan(target):
    return json.loads(shown(target, "status", "--json"))["clusters"][0]["guests"][0]["lan"]


def greeting_from_the_lan(target, address, port=22):
    read = f"timeout 60 bash -c 'head -c 4 </dev/tcp/{address}/{port}'"
    return target.wait_for(
        f"an answer at {address}", lambda: target.try_sudo(f"ip netns exec router {read}").stdout
    )


def test_the_guest_takes_a_lease_and_is_reached_on_it(target):
    address = target.wait_for("its address", lambda: lan(target)["address"])
    assert address.startswith(ws.LAN_PREFIX)
    assert f"{lan(target)['mac']} {address} " in target.sudo("cat /var/lib/misc/lab.leases")
    assert greeting_from_the_lan(target, address) == "SSH-"
    assert f"via {ws.LAN_PREFIX}1 " in target.in_vm("ip route get 192.0.2.1")
    assert f"{address}:22 answers its host" in succeeded(target.pyinfra("s10_windows_vm_runtime"))


def test_its_service_still_answers_a_client_on_the_lan(target):
    own = target.sudo("ip -br -4 address show dev br0").split()[2].partition("/")[0]
    target.sudo(f"ip -netns router route replace {ADDRESS} via {own}")
    assert greeting_from_the_lan(target, ADDRESS, target.vm_endpoint()[1]) == "SSH-"
    # With Calico, the guest sees such a client under an address of the LAN.
    assert "via 10.0.2.1 " in target.in_vm(f"ip route get {own} from 10.0.2.2")


def test_it_lists_its_usb_device_and_writes_to_its_drive(target, host):
    assert TABLET in target.in_vm(USB_IDS)
    assert target.in_vm("cat /sys/class/nvme/nvme0/serial").strip() == "spare"
    target.in_vm("echo from-the-guest | dd of=/dev/nvme0n1 conv=fsync")
    assert (host.folder / "spare-drive.raw").read_bytes().startswith(b"from-the-guest")


def test_it_runs_in_a_huge_page_on_a_core_beside_its_card(target):
    status = target.sudo("grep _allowed_list /proc/$(pgrep ^qemu)/status").split()
    assert int(status[1]) in ws.FAR_CPUS and status[3] == "1"
    pool = "/sys/devices/system/node/node1/hugepages/hugepages-1048576kB"
    assert target.sudo(f"cat {pool}/nr_hugepages {pool}/free_hugepages").split() == ["1", "0"]
    report = shown(target, "doctor")
    assert "no link was found broken" in report and "cores-far" not in report


def test_a_rerun_is_quiet_and_names_the_address(target):
    run = target.pyinfra("site")
    assert f"; LAN {lan(target)['address']}" in succeeded(run) and run.changes == []


def test_a_restart_brings_a_replugged_device_back_and_moves_the_guest_to_a_vlan(target, host):
    mac = lan(target)["mac"]
    host.monitor("device_del", id=ws.TABLET["id"])
    target.wait_for("the unplugging", lambda: "device-missing" in shown(target, "doctor"))
    host.monitor("device_add", **ws.TABLET)
    target.wait_for("the replugging", lambda: "usb-replugged" in shown(target, "doctor"))
    target.guest |= {"lan": {"vlan": ws.VLAN}}
    assert "restart-required" in succeeded(target.pyinfra("site"))
    target.act("restart")
    address = target.wait_for("its address", lambda: lan(target)["address"])
    assert address.startswith(ws.VLAN_PREFIX) and lan(target)["mac"] == mac
    assert greeting_from_the_lan(target, address) == "SSH-"
    assert TABLET in target.in_vm(USB_IDS)
