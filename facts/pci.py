"""The host's PCI functions and their drivers, from sysfs."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from struct import unpack_from

from pyinfra.api.facts import FactBase

from pyinfra_kubevirt.facts._script import Sections, pairs, script, sections
from pyinfra_kubevirt.host.listings.lspci import device_names
from pyinfra_kubevirt.host.pci import ADDRESS, Bar, PciDevice, PcieLink

_IORESOURCE_MEM = 0x200
_IORESOURCE_UNSET = 0x20000000


class PciDevices(FactBase[dict[str, PciDevice]]):
    """Every PCI function by address, with what `lspci -nnk` shows. Only names need pciutils."""

    @staticmethod
    def default() -> dict[str, PciDevice]:
        return {}

    def command(self) -> str:
        return script("pci")

    def process(self, output: Iterable[str]) -> dict[str, PciDevice]:
        return parse_devices(sections(output))


def addresses_in(path: str) -> list[str]:
    """The PCI functions along a path in /sys/devices, outermost first."""
    return [part for part in path.split("/") if re.fullmatch(ADDRESS, part)]


def parse_devices(seen: Sections) -> dict[str, PciDevice]:
    files: dict[str, dict[str, str]] = defaultdict(dict)
    for line in (*seen["pci attributes"], *seen["pci bars"]):
        if match := re.match(r"([^/]+)/(resource:\d|\w+):(.*)", line):
            files[match[1]][match[2]] = match[3].strip()
    for path, target in pairs(seen["pci links"], " "):
        address, _, name = path.partition("/")
        files[address].setdefault(name or "path", target)
    for address, digits in pairs(seen["pci headers"], " "):
        files[address]["header"] = digits

    names = device_names(seen["pci names"])
    aliases = [line.split()[1:3] for line in seen["pci aliases"]]
    # vfio's no-IOMMU mode makes up groups that isolate nothing.
    false_groups = {path.split("/")[-2] for path in seen["pci false groups"]}
    unread = (address for address in sorted(files) if "driver_override" not in files[address])
    locked = next(unread, None) if "locked" in seen["pci attributes"] else None
    devices = {}
    for address, file in sorted(files.items()):
        # A device that was unplugged while we read has only some of its files.
        if not file.keys() >= {"class", "vendor", "device"}:
            continue
        group = _leaf(file.get("iommu_group"))
        header = bytes.fromhex(file.get("header", ""))
        modalias = file.get("modalias", "")
        devices[address] = PciDevice(
            address=address,
            pci_id=f"{file['vendor'][2:]}:{file['device'][2:]}",
            pci_class=file["class"][2:6],
            name=names.get(address, ""),
            driver=_leaf(file.get("driver")),
            override=file.get("driver_override", "").replace("(null)", "") or None,
            modules=_modules(aliases, modalias),
            variant_modules=tuple(
                module for module in _modules(aliases, f"vfio_{modalias}") if module != "vfio_pci"
            ),
            group=int(group) if group and group not in false_groups else None,
            parents=tuple(addresses_in(file.get("path", ""))[:-1]),
            physfn=_leaf(file.get("physfn")),
            virtual_functions=int(file.get("sriov_numvfs") or 0),
            boot_vga=file.get("boot_vga") == "1",
            bars=tuple(_bars(file, header)),
            can_reset="reset" in file or "reset_method" in file,
            responds=set(header) != {0xFF} if header else None,
            is_locked=address == locked,
            power_state=file.get("power_state", ""),
            numa_node=int(file["numa_node"]) if file.get("numa_node", "").isdigit() else None,
            link=_link(file),
        )
    return devices


def _leaf(link: str | None) -> str | None:
    return link.rstrip("/").rpartition("/")[2] if link else None


def _link(file: dict[str, str]) -> PcieLink | None:
    names = ("current_link_width", "max_link_width", "current_link_speed", "max_link_speed")
    width, top_width, speed, top_speed = (
        float(found[0]) if (found := re.match(r"\d+(\.\d+)?", file.get(name, ""))) else 0
        for name in names
    )
    # A function that is powered off reads as all ones.
    return PcieLink(int(width), int(top_width), speed, top_speed) if 0 < top_width <= 32 else None


def _modules(aliases: list[list[str]], modalias: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for glob, name in aliases if fnmatchcase(modalias, glob)))


def _bars(file: dict[str, str], header: bytes) -> Iterator[Bar]:
    declared = _declared_bars(header)
    for index in range(6):
        if line := file.get(f"resource:{index + 1}"):
            start, end, flags = (int(number, 16) for number in line.split())
            if flags & _IORESOURCE_MEM:
                placed = start if start and not flags & _IORESOURCE_UNSET else None
                sizes = file.get(f"resource{index}_resize")
                # Each bit stands for a size that the BAR can have, from 1 MiB upwards.
                largest = (1 << int(sizes or "0", 16).bit_length() >> 1) << 20
                yield Bar(index, placed, end - start + 1, sizes is not None, largest)
        elif index in declared:
            # The kernel may blank a window that it failed to place; the card still asks for it.
            yield Bar(index, None, 0)


def _declared_bars(header: bytes) -> set[int]:
    if len(header) < 40 or set(header) == {0xFF}:
        return set()
    declared = set()
    registers = iter(enumerate(unpack_from("<6I", header, 16)))
    for index, register in registers:
        if register and not register & 1:
            declared.add(index)
            if register & 0b110 == 0b100:
                next(registers, None)
    return declared
