"""What the doctor says slows a card, from what sysfs shows."""

from dataclasses import replace

import pytest

from pyinfra_kubevirt.facts.pci import PciDevices
from pyinfra_kubevirt.host import check_speed
from pyinfra_kubevirt.host.cards import Card
from pyinfra_kubevirt.host.numa import NumaNode, cpus_in
from pyinfra_kubevirt.host.pci import PciDevice, PcieLink
from pyinfra_kubevirt.host.state import Holder, HostState

FULL = PcieLink(16, 16, 16.0, 16.0)


def found(check, chain, **state):
    """`chain` has the id and the link of each function from the slot down to the GPU."""
    devices = {}
    for bus, (pci_id, link) in enumerate(chain):
        address = f"0000:0{bus}:00.0"
        devices[address] = PciDevice(
            address=address,
            pci_id=pci_id,
            pci_class="0300",
            parents=tuple(devices),
            link=link,
            power_state="D0",
            numa_node=1,
        )
    card = Card(devices[address], ())
    return [each.problem for each in check(HostState(devices=devices, **state), [card])]


@pytest.mark.parametrize(
    ("slot", "card", "said"),
    [
        (FULL, FULL, None),
        (FULL, replace(FULL, speed=2.5), None),
        (FULL, replace(FULL, width=2, speed=2.5), None),
        (FULL, PcieLink(8, 8, 16.0, 16.0), None),
        (FULL, replace(FULL, width=4), "at full speed on 4"),
        (PcieLink(4, 4, 2.5, 8.0), replace(FULL, width=4, speed=2.5), "its slot has 4"),
        (None, FULL, None),
    ],
)
def test_a_narrow_link_is_told_from_an_idle_one(slot, card, said):
    problems = found(check_speed.links_are_wide, [("8086:1901", slot), ("10de:2684", card)])
    assert [said in each for each in problems] == [True] * bool(said)


def test_a_card_with_its_own_switch_is_judged_at_its_connector():
    inside = [("1002:1478", replace(FULL, width=4)), ("1002:1479", FULL), ("1002:73bf", FULL)]
    [problem] = found(check_speed.links_are_wide, [("1022:1483", FULL), *inside])
    assert "0000:03:00.0" in problem and "on 4" in problem


def test_a_guest_that_may_run_on_the_far_node_is_named():
    nodes = {0: NumaNode(cpus_in("0-3,8-11")), 1: NumaNode(cpus_in("4-7,12-15"))}

    def far(cpus):
        holders = {"0000:00:00.0": (Holder(1, "qemu", "/dev/vfio/1", "cad", cpus_in(cpus)),)}
        chain = [("10de:2684", None)]
        return found(check_speed.cores_are_near, chain, numa_nodes=nodes, holders=holders)

    assert far("4,12") == [] and "8 CPUs of other nodes" in far("0-15")[0]


@pytest.mark.parametrize(
    ("size", "sizes", "warned"), [(28, "ffc0", 1), (35, "ffc0", 0), (21, "01fe", 0)]
)
def test_a_small_bar_is_named_if_it_could_be_larger(size, sizes, warned):
    at = "0000:01:00.0"
    attributes = {"class": "0x030000", "vendor": "0x10de", "device": "0x2684", "numa_node": "-1"}
    attributes |= {"resource1_resize": f"000000000000{sizes}", "max_link_width": "16"}
    attributes |= {"current_link_speed": "Unknown", "max_link_speed": "16.0 GT/s PCIe"}
    output = [
        "# pci attributes",
        *(f"{at}/{name}:{value}" for name, value in attributes.items()),
        *("# pci links", f"{at}/resource1_resize "),
        *("# pci bars", f"{at}/resource:2:{1 << 40:#x} {(1 << 40) + (1 << size) - 1:#x} 0x14220c"),
    ]
    gpu = PciDevices().process(output)[at]
    assert (gpu.link, gpu.numa_node) == (PcieLink(0, 16, 0, 16.0), None)
    problems = [each.problem for each in check_speed.bars_are_large(HostState(), [Card(gpu, ())])]
    assert ["could have 32768 MiB" in each for each in problems] == [True] * warned
