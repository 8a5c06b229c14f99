"""Builds a host's state from pasted listings, or refuses those that cannot decide."""

import json
import re
import unicodedata
from collections import Counter
from dataclasses import replace

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.hardware.group_listing import LIST_GROUPS, members_by_group
from pyinfra_kubevirt.hardware.lspci import Entry, entries
from pyinfra_kubevirt.hardware.pci import PciDevice
from pyinfra_kubevirt.hardware.state import HostState

_RUN_LSPCI = "On the host, run: lspci -Dnnk > lspci.txt"
_INVISIBLE = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*\x07?|\x1b\(B"
    r"|[\x00-\x08\x0e-\x1f\x7f-\x9f\xad\u200b-\u200f\u202a-\u202e\u2060\ufeff]"
)
# All that a host without groups prints: a fence, the command, or a glob that matched nothing.
_NO_GROUPS = re.compile(
    r"^\W*$|^(```|~~~)|^([$#] |PS .*>|\S+@\S+( \S+)? ?[$#%]( |$))"
    r"|iommu_groups|group [*.]|^lspci: ",
    re.IGNORECASE,
)


def lines_of(data: bytes) -> list[str]:
    text = unicodedata.normalize("NFKC", data.decode(json.detect_encoding(data), errors="replace"))
    return [" ".join(line.split()) for line in _INVISIBLE.sub("", text).splitlines() if line]


def read_listings(
    lspci: bytes, groups: bytes | None = None, cmdline: bytes | None = None
) -> HostState:
    devices = _with_virtual_functions(_devices(lines_of(lspci)))
    members = {} if groups is None else _groups(lines_of(groups))
    if groups is not None:
        group_of = {address: group for group, found in members.items() for address in found}
        devices = {a: replace(device, group=group_of.get(a)) for a, device in devices.items()}
    return HostState(
        is_listing=True,
        devices=devices,
        groups_seen=groups is not None,
        unlisted_members={
            group: unlisted
            for group, found in members.items()
            if (unlisted := tuple(address for address in found if address not in devices))
        },
        cmdline=tuple(" ".join(lines_of(cmdline or b"")).split()),
    )


def _devices(lines: list[str]) -> dict[str, PciDevice]:
    found = list(entries(lines))
    if not found:
        raise Refusal.of("listing-unreadable", "the lspci listing names no PCI device", _RUN_LSPCI)
    # Someone may paste a short listing and then a fuller one: the fuller entry comes last.
    found.sort(key=lambda entry: entry.tells_drivers)
    devices: dict[str, PciDevice] = {}
    told = set()
    for entry in found:
        if device := entry.device():
            earlier = devices.get(entry.address)
            if entry.is_garbled or (entry.address in told and _disagree(earlier, device)):
                raise Refusal.of(
                    "listing-unreadable",
                    f"the lspci listing says two things about {entry.address}: lines were lost "
                    "or joined, or it holds two listings",
                    _RUN_LSPCI,
                )
            devices[entry.address] = device
            if entry.tells_drivers:
                told.add(entry.address)
    if lacks := _lacks(found, devices):
        problem = f"the lspci listing cannot decide: {' and '.join(lacks)}"
        raise Refusal.of("listing-incomplete", problem, _RUN_LSPCI)
    return dict(sorted(devices.items()))


def _disagree(earlier: PciDevice | None, later: PciDevice) -> bool:
    return earlier is not None and (earlier.pci_id, earlier.driver) != (later.pci_id, later.driver)


def _lacks(found: list[Entry], devices: dict[str, PciDevice]) -> list[str]:
    lacks = []
    unnumbered = [
        entry
        for entry in found
        if entry.address not in devices or (entry.tells_drivers and not entry.device())
    ]
    if unnumbered:
        address = unnumbered[0].address
        lacks.append(f"it has no numeric ids for {address} (-nn was left out, or the line is cut)")
    if not any(entry.tells_drivers for entry in found):
        lacks.append("it has no `Kernel driver in use` or `Kernel modules` line (-k was left out)")
    return lacks


def _groups(lines: list[str]) -> dict[int, list[str]]:
    members = members_by_group(lines)
    if not members and not all(_NO_GROUPS.search(line) for line in lines):
        raise Refusal.of(
            "listing-unreadable",
            "the group listing is not empty, yet names no IOMMU group with a device",
            f"On the host, run: {LIST_GROUPS} > groups.txt",
        )
    return members


def _with_virtual_functions(devices: dict[str, PciDevice]) -> dict[str, PciDevice]:
    """A listing does not mark them, but only SR-IOV puts further GPUs in a GPU's own slot."""
    parents = {}
    for device in devices.values():
        if device.is_gpu and not device.address.endswith(".0"):
            first = devices.get(f"{device.slot}.0")
            if first and first.is_gpu and first.vendor == device.vendor:
                # Where they overflow the slot, they run on along the same bus.
                head = devices.get(f"{device.address[:-4]}00.0") if device.bus else None
                is_parent = head and head.is_gpu and head.vendor == device.vendor
                parent = head if head and is_parent else first
                parents[device.address] = parent.address
                if first is not parent:
                    parents[first.address] = parent.address
    counts = Counter(parents.values())
    return devices | {
        address: replace(
            devices[address], physfn=parents.get(address), virtual_functions=counts[address]
        )
        for address in (*parents, *counts)
    }
