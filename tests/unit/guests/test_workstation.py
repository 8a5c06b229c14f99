"""A guest's LAN, devices, dedicated CPUs and huge pages: the settings, the plans and the checks."""

import json
from dataclasses import replace

import pytest

from lab.standin.faults import Faults
from lab.standin.launcher import launcher_pod
from pyinfra_kubevirt.checks import host as checks
from pyinfra_kubevirt.cluster.kubelet_policy import kubelet_policy
from pyinfra_kubevirt.disks.guest_identity import lan_mac_in
from pyinfra_kubevirt.facts.snapshot import HostSnapshot
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.gpu.providers import View
from pyinfra_kubevirt.guests.check_capacity import room_in_each_pool, room_on_host
from pyinfra_kubevirt.guests.copies.definition import entry_of
from pyinfra_kubevirt.guests.host_hardware import (
    hardware_request,
    is_defined_for_other_hardware,
    lan_network,
)
from pyinfra_kubevirt.guests.huge_pages import pages_needed
from pyinfra_kubevirt.guests.network import attachment, is_attached_to_lan, lan_address
from pyinfra_kubevirt.guests.pod_requests import launcher_requests, pod_requests
from pyinfra_kubevirt.guests.vm import virtual_machine
from pyinfra_kubevirt.host.huge_pages import Pool, reserved_at_boot
from pyinfra_kubevirt.host.interfaces import Interface
from pyinfra_kubevirt.host.numa import NumaNode, cpus_in
from pyinfra_kubevirt.host.pci import PciDevice
from pyinfra_kubevirt.host.state import HostState, Node
from pyinfra_kubevirt.host.usb import UsbDevice
from pyinfra_kubevirt.objects import dig
from pyinfra_kubevirt.objects.cluster import ClusterState
from pyinfra_kubevirt.settings import Settings
from pyinfra_kubevirt.templates import render

MIB, GIB = 2**20, 2**30
GPU, DRIVE, TWIN, USB = (f"0000:0{bus}:00.0" for bus in (1, 4, 5, 6))
DONGLE = UsbDevice(port="1-1", usb_id="0529:0001", controller=USB)
ETHERNET = Interface(name="eno1", is_physical=True, has_carrier=True)
BRIDGE = Interface(name="br0", is_bridge=True, lower=("eno1",))


def device(address, pci_id, pci_class, **fields):
    fields = {"group": int(address[6]), "driver": "vfio-pci"} | fields
    return {address: PciDevice(address=address, pci_id=pci_id, pci_class=pci_class, **fields)}


HOST = HostState(
    hostname="a",
    memory_bytes=64 * GIB,
    cpu_count=16,
    threads_of_a_core=2,
    devices=device(GPU, "10de:2684", "0300", numa_node=1)
    | device(DRIVE, "144d:a808", "0108")
    | device(TWIN, "144d:a808", "0108", driver="nvme")
    | device(USB, "1022:149c", "0c03"),
    usb_devices=(DONGLE,),
    interfaces={"eno1": ETHERNET, "br0": BRIDGE},
    numa_nodes={
        n: NumaNode(cpus_in(cpus), 32 * GIB, {GIB: 0, 2 * MIB: 0})
        for n, cpus in enumerate(("0-7", "8-15"))
    },
)


def declare(*guests, **data):
    listed = [{"name": f"g{n}", "image_remote_path": "/w.qcow2"} | g for n, g in enumerate(guests)]
    return Settings.from_data({"guests": listed, "lan_bridge": "br0"} | data)


def codes(*guests, data=None, **host):
    found = checks.run(checks.WORKSTATION, replace(HOST, **host), declare(*guests, **data or {}))
    return sorted({each.code for each in found})


def machine(settings, node="a"):
    view, (guest,) = View(settings, HOST, node=node), settings.declared_guests
    request, network = hardware_request(view, guest), lan_network(view, guest)
    return virtual_machine(settings, guest, "disk", request, lan_network=network)


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        ("lan", "yes", True),
        ("lan", {}, True),
        ("lan", {"vlan": "20"}, {"vlan": 20}),
        ("lan", False, None),
        ("usb_devices", "ID 046D:C52B, 046d:c52b", ["046d:c52b"] * 2),
        ("pci_devices", "04:00.0", [DRIVE]),
    ],
)
def test_values_as_people_type_them(key, typed, meant):
    flat = {"windows_vm_image_remote_path": "/w.qcow2", f"windows_vm_{key}": typed}
    for settings in (declare({key: typed}), declare(**flat)):
        assert entry_of(settings.declared_guests[0]).get(key) == meant


@pytest.mark.parametrize(
    ("guest", "data", "said"),
    [
        ({"lan": "br0"}, {}, "expected True, False, or a VLAN"),
        ({"lan": {"tag": 20}}, {}, "expected True, False, or a VLAN"),
        ({"lan": {"vlan": 4095}}, {}, "4094"),
        ({"lan": True}, {"lan_bridge": None}, "g0 has lan: set lan_bridge"),
        ({}, {"lan_bridge": "br0; reboot"}, "an interface's name"),
        ({}, {"lan_interface": "br0"}, "the same interface"),
        ({"usb_devices": ["1-2"]}, {}, "as lsusb shows it"),
        ({"hugepages": True, "memory": "1025Mi"}, {}, "a multiple of 2Mi"),
        ({"pci_devices": [DRIVE]}, {"platform": "openshift"}, "do not work on OpenShift"),
    ],
)
def test_bad_settings_are_named(guest, data, said):
    with pytest.raises(Refusal, match=said):
        declare(guest, **data)


@pytest.mark.parametrize(
    ("guests", "host", "expected"),
    [
        ([{"pci_devices": [DRIVE], "usb_devices": ["0529:0001"], "lan": True}], {}, []),
        ([{"pci_devices": [DRIVE, TWIN]}], {}, []),
        ([{"pci_devices": [DRIVE]}, {"pci_devices": [DRIVE], "state": "stopped"}], {}, []),
        ([{"pci_devices": [DRIVE]}, {"pci_devices": [DRIVE]}], {}, ["device-shared"]),
        ([{"pci_devices": [DRIVE]}, {"pci_devices": [TWIN]}], {}, ["device-ambiguous"]),
        ([{"pci_devices": [TWIN]}], {}, ["device-twin-bound"]),
        ([{"pci_devices": ["09:00.0"]}], {}, ["device-missing"]),
        ([{"pci_devices": [GPU]}], {}, ["device-unsuitable"]),
        ([{"pci_devices": [DRIVE]}], {"uses": {DRIVE: ("swap",)}}, ["host-needs-device"]),
        ([{"usb_devices": ["0529:0001"] * 2}], {}, ["device-missing"]),
        ([{"usb_devices": ["dead:beef"], "state": "stopped"}], {}, []),
        ([{"usb_devices": ["0529:0001"]}], {"usb_devices": (DONGLE,) * 2}, ["device-ambiguous"]),
        ([{"usb_devices": ["0529:0001"]}, {"pci_devices": [USB]}], {}, ["device-unsuitable"]),
        ([{"lan": {"vlan": 20}}], {}, ["vlan-not-carried"]),
        ([{"lan": True}], {"interfaces": {"br0": BRIDGE}}, ["bridge-cut-off"]),
        ([{"lan": True}], {"forwarding_rules": ("-P FORWARD DROP",)}, ["bridge-filtered"]),
        (
            [{"lan": True}],
            {
                "forwarding_rules": (
                    "-P FORWARD DROP",
                    "-A ufw-user-forward -i br0 -o br0 -j ACCEPT",
                )
            },
            [],
        ),
        ([{"hugepages": True}], {}, ["hugepages-missing"]),
        ([{"hugepages": True}], {"numa_nodes": {0: NumaNode()}}, ["hugepages-unsupported"]),
        ([{"dedicated_cpus": True}], {"node": Node(cpu_policy="none")}, ["cpu-policy-missing"]),
        ([{"dedicated_cpus": True, "cpus": 8, "memory": "30Gi"}], {}, []),
        ([{"dedicated_cpus": True, "cpus": 9}], {}, ["numa-node-short"]),
        ([{"dedicated_cpus": True, "memory": "31Gi"}], {}, ["numa-node-short"]),
    ],
)
def test_what_the_host_cannot_give_is_named(guests, host, expected):
    assert codes(*guests, **host) == expected


def test_a_device_in_another_guests_iommu_group_is_refused():
    devices = HOST.devices | device(USB, "1022:149c", "0c03", group=4)
    assert codes({"pci_devices": [DRIVE, USB]}, devices=devices) == []
    assert codes({"pci_devices": [DRIVE]}, {"pci_devices": [USB]}, devices=devices) == [
        "group-shared"
    ]


@pytest.mark.parametrize(
    ("section", "line", "use"),
    [
        ("block members", "nvme0n1p1 zfs_member", "a member of a ZFS pool"),
        ("block members", "nvme0n1p1 linux_raid_member", "a member of an md array"),
        ("stacks", "/sys/class/block/dm-0/slaves/nvme0n1p1", "a part of /dev/dm-0"),
        ("fstab devices", "/dev/nvme0n1p1", "a filesystem in /etc/fstab"),
    ],
)
def test_a_drive_counts_as_the_hosts_although_it_is_not_mounted(section, line, use):
    link = (
        f"/sys/class/block/nvme0n1p1 ../../devices/pci0000:00/{DRIVE}/nvme/nvme0/nvme0n1/nvme0n1p1"
    )
    state = HostSnapshot().process(["# class links", link, f"# {section}", line])
    assert state.uses == {DRIVE: (use,)}


def test_the_boot_rule_takes_a_drive_only_behind_its_own_bridge():
    rule = render("vfio.rules", functions={DRIVE: "144d:a808"}, places={DRIVE: "/sys/x"}).text
    binding = [line for line in rule.splitlines() if "driver" in line and line[0] != "#"]
    assert len(binding) == 3 and all(line.startswith('TEST=="/sys/x", ') for line in binding)


def test_an_existing_bridge_tags_a_vlan_that_it_carries_and_keeps_its_mtu():
    interfaces = {
        "eno1": replace(ETHERNET, vlans=frozenset({20})),
        "br0": replace(BRIDGE, filters_vlans=True, mtu=9000),
    }
    assert codes({"lan": {"vlan": 20}}, interfaces=interfaces) == []
    settings = declare({"lan": {"vlan": 20}})
    made = attachment(settings, settings.guests[0].lan, replace(HOST, interfaces=interfaces))
    assert json.loads(made["spec"]["config"]).items() >= {"vlan": 20, "mtu": 9000}.items()


def test_guests_of_one_name_on_two_hosts_have_different_lan_addresses():
    one, again, other = (
        lan_mac_in(machine(declare({"lan": True}), node)["spec"]["template"]["spec"])
        for node in "aab"
    )
    assert one == again != other


def test_a_self_assigned_address_is_no_lease():
    def reported(*addresses):
        return lan_address({"status": {"interfaces": [{"name": "lan", "ipAddresses": addresses}]}})

    assert reported("fe80::1%7", "169.254.3.4") is None
    assert reported("fe80::1", "192.0.2.9") == "192.0.2.9"


def test_pages_go_to_the_cards_node_and_only_what_does_not_fit_goes_elsewhere():
    def pages(*guests):
        return pages_needed(HOST, declare(*({"hugepages": True} | each for each in guests)))

    assert pages({"memory": "16Gi"}, {"state": "stopped"}) == {Pool(1, GIB): 16}
    assert pages({"memory": "40Gi"}) == {Pool(1, GIB): 31, Pool(0, GIB): 9}
    mixed = pages({"memory": "1026Mi", "gpus": 0}, {"dedicated_cpus": True})
    assert mixed == {Pool(0, 2 * MIB): 513, Pool(1, GIB): 8}
    assert (
        reserved_at_boot(render("cpus-and-pages.conf", state_files=[], pages=mixed).text) == mixed
    )


def test_the_kubelet_keeps_one_core_and_the_users_own_reserves():
    pinned = declare({"dedicated_cpus": True})
    assert kubelet_policy(HOST, declare({})) is None
    assert "reservedMemory" not in kubelet_policy(replace(HOST, numa_nodes={}), pinned)
    assert kubelet_policy(HOST, pinned)["systemReserved"] == {"cpu": "2"}
    node = Node(has_kubelet=True, reserves={"kubeReserved": {"cpu": "500m", "memory": "1Gi"}})
    policy = kubelet_policy(replace(HOST, node=node), pinned)
    assert "systemReserved" not in policy
    assert policy["reservedMemory"] == [{"numaNode": 0, "limits": {"memory": str(1124 * MIB)}}]


def test_the_fit_checks_count_whole_cpus_and_the_reserved_core():
    def fits(**guest):
        settings = declare(guest)
        return not list(room_on_host(HOST, settings, settings.guests))

    assert fits(cpus=16) and fits(cpus=12, dedicated_cpus=True)
    assert not fits(cpus=13, dedicated_cpus=True)


@pytest.mark.parametrize(
    "guest", [{"dedicated_cpus": True}, {"gpus": 0, "usb_devices": "0529:0001"}]
)
def test_our_estimate_is_what_the_launcher_requests(guest):
    settings = declare(guest)
    vmi = {
        "kind": "VirtualMachineInstance",
        "metadata": {"name": "a", "namespace": "b", "uid": "1"},
    }
    pod = launcher_pod(vmi | machine(settings)["spec"]["template"] | vmi, [], False, Faults())
    for container in pod["spec"]["initContainers"]:  # as the API server does
        container["resources"].setdefault("requests", container["resources"].get("limits"))
    assert pod_requests(pod) == launcher_requests(settings.guests[0])


def test_an_encrypted_host_keeps_a_keyboard():
    keyboards = (replace(DONGLE, classes=frozenset({"03"})),)
    guest = {"pci_devices": [USB]}
    assert codes(guest, usb_devices=keyboards) == []
    assert codes(guest, usb_devices=keyboards, root_is_encrypted=True) == ["keyboard-taken"]


@pytest.mark.parametrize(
    ("before", "after", "by_hand", "waits"),
    [
        ({"pci_devices": [DRIVE]}, {"pci_devices": [USB]}, False, True),
        ({"pci_devices": [DRIVE]}, {"pci_devices": [TWIN]}, False, False),
        ({}, {"hugepages": True}, False, True),
        ({"hugepages": True}, {"hugepages": True, "memory": "4Gi"}, False, True),
        ({"dedicated_cpus": True}, {}, False, True),
        ({"dedicated_cpus": True, "hugepages": True}, {}, True, False),
    ],
)
def test_only_a_vm_that_stage_07_will_redefine_waits_for_it(before, after, by_hand, waits):
    def is_ours(vm, *path):
        return not by_hand and dig(vm, *path) is not None

    vm, (guest,) = machine(declare(before)), declare(after).guests
    assert is_defined_for_other_hardware(vm, guest, HOST, is_ours) == waits


def test_a_start_cannot_use_huge_pages_as_memory_or_take_those_of_another_guest():
    status = {"allocatable": {"memory": "4Gi", "hugepages-1Gi": "8Gi"}}
    cluster = ClusterState(nodes=({"metadata": {"name": "a"}, "status": status},))
    pages = {"hugepages-1Gi": "8Gi"}
    holder = {
        "metadata": {"name": "other", "namespace": "vms"},
        "spec": {
            "nodeName": "a",
            "containers": [{"resources": {"limits": pages, "requests": pages}}],
        },
    }

    def short(pods, **guest):
        settings = declare(guest)
        found = room_in_each_pool(View(settings, HOST, cluster, "a"), settings.guests[0], pods)
        return " ".join(each.problem for each in found)

    assert short([], hugepages=True) == short([holder], memory="2Gi") == ""
    assert "of memory" in short([]) and "of hugepages-1Gi" in short([holder], hugepages=True)


def test_an_interface_that_is_only_in_a_running_instances_spec_is_not_attached():
    spec = machine(declare({"lan": True}))["spec"]["template"]["spec"]
    first, second = ({"name": name, "infoSource": "domain"} for name in ("default", "lan"))
    assert not is_attached_to_lan({"spec": spec, "status": {"interfaces": [first]}})
    assert is_attached_to_lan({"spec": spec, "status": {"interfaces": [first, second]}})
