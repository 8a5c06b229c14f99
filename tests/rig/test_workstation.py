"""A guest with the LAN, a USB device and a drive, from its first run to its clone. In order."""

import json
import re

import pytest

from lab.rig import make_qcow2
from pyinfra_kubevirt.disks.guest_identity import lan_mac_in
from tests.rig.copies import CONSENT, GUESTS, IMPORT, STACK, entry, guest, instance_uid, machine
from tests.rig.copies import refusal as refused_action
from tests.rig.expect import command, lifecycle, quiet, refused, succeeded

LAN, GPU, RUNTIME = (f"deploys/{n}.py" for n in ("s12_lan", "s06_gpu", "s10_windows_vm_runtime"))
DRIVE, DONGLE = "0000:04:00.0", "0529:0001"
HARDWARE = {"lan": True, "usb_devices": [DONGLE], "pci_devices": [DRIVE]}


def spec(rig, name="cad"):
    return machine(rig, name)["spec"]["template"]["spec"]


def doctor(rig):
    return command(rig, "doctor", rig.inventory()).stdout


@pytest.fixture(scope="module", autouse=True)
def _host(rig):
    host = rig.hosts[0]
    make_qcow2(host.path(entry()["image_remote_path"]))
    host.add_drive(DRIVE, "144d:a808")
    host.plug_usb(1, DONGLE, "HASP HL")
    host.add_bridge("br0")
    host.add_bridge("docker0", None)
    rig.data.update(guests=[entry(**HARDWARE)], lan_bridge="br0", guest_boot_timeout=0)
    rig.data["wait_timeout"] = 30
    succeeded(rig.pyinfra(*STACK, IMPORT))


def test_a_wrong_bridge_or_no_multus_makes_no_guest(rig):
    assert "card are: br0" in refused(rig.pyinfra(GUESTS, lan_bridge="bro"), "bridge-missing")
    refused(rig.pyinfra(GUESTS, lan_bridge="docker0"), "bridge-cut-off")
    refused(rig.pyinfra(GUESTS), "multus-absent")
    assert machine(rig) is None


def test_the_guest_starts_with_its_network_and_devices(rig):
    lifecycle(rig, LAN, GUESTS)
    asked = [each["deviceName"] for each in spec(rig)["domain"]["devices"]["hostDevices"]]
    assert asked == ["pci.kubevirt.io/144d-a808", "usb.kubevirt.io/0529-0001"]
    name = spec(rig)["networks"][1]["multus"]["networkName"]
    config = rig.api.get("NetworkAttachmentDefinition", name, "vms")["spec"]["config"]
    assert json.loads(config)["bridge"] == "br0" and instance_uid(rig)


def test_a_guest_with_no_lease_is_named_with_its_mac_address(rig):
    assert lan_mac_in(spec(rig)) in doctor(rig) and "[lan-no-address]" in doctor(rig)
    assert "error [lan-no-address]" in rig.pyinfra(RUNTIME).output


def test_status_and_the_summary_show_the_lease(rig):
    lease = f"{rig.server.block}.0.77"
    rig.faults.set(lan_lease=lease)
    guest(rig, "restart", "cad")
    assert f"LAN {lease}" in command(rig, "status", rig.inventory()).stdout
    assert f"; LAN {lease}" in quiet(rig, GUESTS)
    assert f"cad at {lease}" in doctor(rig)
    assert "error [lan-unreachable]" in rig.pyinfra(RUNTIME).output


def test_a_guest_is_not_started_on_a_bridge_that_the_settings_no_longer_name(rig):
    rig.hosts[0].add_bridge("br1")
    assert "lan-br0" in refused_action(rig, "lan-not-attached", "restart", "cad", lan_bridge="br1")


def test_an_unplugged_device_is_named_and_a_restart_takes_it_again(rig):
    running = instance_uid(rig)
    rig.hosts[0].plug_usb(1, None)
    assert DONGLE in refused_action(rig, "device-missing", "restart", "cad")
    refused_action(rig, "device-missing", "snapshot", "cad", "--as", "one", **CONSENT)
    assert instance_uid(rig) == running
    rig.hosts[0].plug_usb(2, DONGLE, "HASP HL")
    assert "[usb-replugged]" in doctor(rig)
    assert "restart the node's virt-handler" in guest(rig, "restart", "cad")
    assert "[usb-replugged]" not in doctor(rig) and re.search(f"{DONGLE} .*HASP HL", doctor(rig))


def test_a_copy_says_that_it_leaves_the_drive_out_and_a_clone_gets_its_own_addresses(rig):
    output = guest(rig, "clone", "cad", "twin", **CONSENT)
    assert re.search(rf"\[drive-left-out\].*{DRIVE}", output)
    assert "'lan': True" in output and "pci_devices" not in output
    clone = spec(rig, "twin")
    assert "hostDevices" not in clone["domain"]["devices"]
    assert lan_mac_in(clone) not in ("", lan_mac_in(spec(rig)))
    assert lan_mac_in(clone) in json.dumps(clone["volumes"])
    rig.data["guests"] += [entry("twin", state="stopped", lan=True)]
    succeeded(rig.pyinfra(GUESTS))
    assert spec(rig, "twin") == clone


def test_a_renamed_guest_keeps_its_lan_address_even_with_a_new_vm(rig):
    mac = lan_mac_in(spec(rig))
    guest(rig, "rename", "cad", "desk", **CONSENT)
    rig.data["guests"][0] = entry("desk", **HARDWARE)
    guest(rig, "remove", "desk", "--confirm", "desk", **CONSENT)
    succeeded(rig.pyinfra(GUESTS))
    assert lan_mac_in(spec(rig, "desk")) == mac


def test_a_guest_that_drops_it_all_has_a_plain_vm_again(rig):
    rig.data["guests"][0] = entry("desk")
    assert "restart-required" in succeeded(rig.pyinfra(GPU, GUESTS))
    assert not re.search(r"multus|networkData|hostDevices|affinity", json.dumps(spec(rig, "desk")))
    assert "usb" not in str(rig.api.get("KubeVirt", "kubevirt", "kubevirt")["spec"])
