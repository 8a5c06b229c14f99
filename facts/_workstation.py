"""Reads what workstation.sh prints: USB devices, NUMA nodes, bridges and kubelet settings."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

from yaml import YAMLError

from pyinfra_kubevirt import yamlio
from pyinfra_kubevirt.facts._script import Sections, pairs
from pyinfra_kubevirt.facts.pci import addresses_in
from pyinfra_kubevirt.host.interfaces import Interface
from pyinfra_kubevirt.host.numa import NumaNode, cpus_in
from pyinfra_kubevirt.host.usb import UsbDevice
from pyinfra_kubevirt.objects import Object


def _by_folder(lines: list[str]) -> dict[str, dict[str, str]]:
    """Group lines of the form `folder/file:value`."""
    folders: dict[str, dict[str, str]] = defaultdict(dict)
    for line in lines:
        if match := re.match(r"([^/]+)/([^:]+):(.*)", line):
            folders[match[1]][match[2]] = match[3].strip()
    return folders


def usb_devices(seen: Sections) -> Iterator[UsbDevice]:
    folders = _by_folder(seen["usb"])
    for port, file in sorted(folders.items()):
        # A device that was unplugged while we read has only some of its files.
        if file.keys() >= {"idVendor", "idProduct", "busnum", "devnum"}:
            parts = (each for name, each in folders.items() if name.startswith(f"{port}:"))
            yield UsbDevice(
                port=port,
                usb_id=f"{file['idVendor']}:{file['idProduct']}",
                name=f"{file.get('manufacturer', '')} {file.get('product', '')}".strip(),
                bus=int(file["busnum"]),
                number=int(file["devnum"]),
                plugged_at=_plugged_at(seen, int(file["busnum"]), int(file["devnum"])),
                classes=frozenset(each.get("bInterfaceClass", "") for each in parts),
                controller="".join(addresses_in(file.get("path", ""))[-1:]),
            )


def _plugged_at(seen: Sections, bus: int, number: int) -> datetime | None:
    """udev notes when it first saw a device, in microseconds since the boot."""
    times = dict(pairs(seen["usb times"], " ")) | dict(pairs(seen["usb times"], ":I:"))
    seen_at = times.get(f"/run/udev/data/c189:{(bus - 1) * 128 + number - 1}")
    if not (seen_at and "btime" in times):
        return None
    return datetime.fromtimestamp(int(times["btime"]) + int(seen_at) // 10**6, UTC)


def numa_nodes(seen: Sections) -> Iterator[tuple[int, NumaNode]]:
    for folder, file in sorted(_by_folder(seen["numa"]).items()):
        memory = re.search(r"(\d+) kB", file.get("meminfo", ""))
        sizes = ((re.search(r"-(\d+)kB/", name), count) for name, count in file.items())
        node = NumaNode(
            cpus_in(file.get("cpulist", "")),
            int(memory[1]) << 10 if memory else 0,
            {int(size[1]) << 10: int(count) for size, count in sizes if size},
        )
        yield int(folder.removeprefix("node")), node


def threads_of_a_core(seen: Sections) -> int:
    return len(cpus_in("".join(seen["core"]))) or 1


def cpu_policy(seen: Sections) -> str | None:
    return next((line.split('"')[3] for line in seen["cpu policy"]), None)


def kubelet_reserves(seen: Sections) -> Object:
    with suppress(YAMLError):
        for document in yamlio.load_all("\n".join(seen["kubelet reserves"])):
            return document if isinstance(document, dict) else {}
    return {}


def interfaces(seen: Sections) -> Iterator[tuple[str, Interface]]:
    paths, vlans = dict(pairs(seen["class links"], " ")), dict(_vlans(seen))
    for name, file in _by_folder(seen["interfaces"]).items():
        below = f"/sys/class/net/{name}/lower_"
        interface = Interface(
            name=name,
            is_physical="/virtual/" not in paths.get(f"/sys/class/net/{name}", "/virtual/"),
            is_wireless="phy80211/index" in file,
            is_bridge="bridge/vlan_filtering" in file,
            has_carrier=file.get("carrier") == "1",
            mtu=int(file.get("mtu", 1500)),
            lower=tuple(p.removeprefix(below) for p in seen["stacks"] if p.startswith(below)),
            filters_vlans=file.get("bridge/vlan_filtering") == "1",
            vlans=vlans.get(name, frozenset()),
        )
        yield name, interface


def _vlans(seen: Sections) -> Iterator[tuple[str, frozenset[int]]]:
    with suppress(ValueError):
        for port in json.loads("".join(seen["bridge vlans"])):
            spans = ((each["vlan"], each.get("vlanEnd", each["vlan"])) for each in port["vlans"])
            yield port["ifname"], frozenset(v for low, high in spans for v in range(low, high + 1))
