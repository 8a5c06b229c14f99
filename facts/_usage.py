"""Traces filesystems, swap, routes and open device nodes back to PCI functions."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from pyinfra_kubevirt.facts._script import Sections, pairs
from pyinfra_kubevirt.facts.pci import addresses_in
from pyinfra_kubevirt.host.numa import cpus_in
from pyinfra_kubevirt.host.pci import PciDevice
from pyinfra_kubevirt.host.state import Holder

ROOT_DISK = "the root filesystem"
# A name alone is ambiguous: drm and sound each have a card0.
_NODE_FOLDERS = {
    "drm": "/dev/dri",
    "sound": "/dev/snd",
    "graphics": "/dev",
    "vfio-dev": "/dev/vfio/devices",
}
_USB_PORT = re.compile(r"/(\d+-[\d.]+)(?=/)")
_MEMBERSHIPS = {
    "LVM2_member": "an LVM volume",
    "linux_raid_member": "a member of an md array",
    "zfs_member": "a member of a ZFS pool",
}


class Usage:
    """What the host uses its devices for. A device is named `<class>/<name>`, as in /sys/class."""

    def __init__(self, seen: Sections) -> None:
        self._seen = seen
        links = pairs(seen["class links"], " ")
        self._paths = {name.removeprefix("/sys/class/"): path for name, path in links}
        self._below: dict[str, list[str]] = defaultdict(list)
        for upper, lower in self._layers():
            self._below[upper].append(lower)
        self._known_as: dict[str, str] = {}
        self._encrypted = set()
        for line in seen["block"]:
            if match := re.match(r"/sys/class/(block/[^/]+)/(dev|dm/name|dm/uuid):(.*)", line):
                device, attribute, value = match.groups()
                self._known_as[f"/dev/mapper/{value}" if attribute == "dm/name" else value] = device
                if attribute == "dm/uuid" and value.startswith("CRYPT-"):
                    self._encrypted.add(device)

    def uses(self) -> dict[str, tuple[str, ...]]:
        """Return what the host would lose with each device, by its PCI address or USB port."""
        active = self._traced([*self._disks_in_use(), *self._interfaces_in_use()])
        return self._traced(self._memberships()) | active

    def _traced(self, used: Iterable[tuple[str, str]]) -> dict[str, tuple[str, ...]]:
        uses: dict[str, dict[str, None]] = defaultdict(dict)
        for device, use in used:
            for path in (self._paths.get(layer, "") for layer in self._stack(device)):
                for place in (*addresses_in(path), *_USB_PORT.findall(path)):
                    uses[place][use] = None
        return {address: tuple(found) for address, found in uses.items()}

    def root_is_encrypted(self) -> bool:
        roots = (device for device, use in self._disks_in_use() if use == ROOT_DISK)
        return any(self._stack(device) & self._encrypted for device in roots)

    def holders(self, devices: Mapping[str, PciDevice]) -> dict[str, tuple[Holder, ...]]:
        behind: dict[str, list[str]] = defaultdict(list)
        for name, path in self._paths.items():
            kind, _, node = name.partition("/")
            if kind in _NODE_FOLDERS:
                behind[f"{_NODE_FOLDERS[kind]}/{node}"] = addresses_in(path)[-1:]
        for device in devices.values():
            # During a hung unbind the driver link is already gone.
            if not device.on_host_driver:
                behind[f"/dev/vfio/{device.group}"].append(device.address)
        for line in self._seen["nvidia minors"]:
            behind[f"/dev/nvidia{line.split()[-1]}"] = addresses_in(line)

        processes = dict(pairs(self._seen["processes"], ":"))
        holders: dict[str, list[Holder]] = defaultdict(list)
        for folder, node in dict.fromkeys(pairs(self._seen["open devices"], " ")):
            if not (match := re.fullmatch(r"/proc/(\d+)/fd/?", folder)):
                continue
            command = processes.get(f"/proc/{match[1]}/comm", "a process")
            guest = processes.get(f"/proc/{match[1]}/cmdline", "").split(",")[0]
            cpus = cpus_in(processes.get(f"/proc/{match[1]}/status", "").partition(":")[2])
            holder = Holder(int(match[1]), command, node, guest.removeprefix("guest="), cpus)
            for address in behind[node]:
                holders[address].append(holder)
        return {address: tuple(found) for address, found in holders.items()}

    def _layers(self) -> Iterator[tuple[str, str]]:
        for name, path in self._paths.items():
            parent = path.rpartition("/")[0].rpartition("/")[2]
            if name.startswith("block/"):
                # A partition lies on its disk, a multipath NVMe disk on its subsystem.
                yield name, f"block/{parent}"
        for line in self._seen["stacks"]:
            match line.split("/")[2:]:
                case ["class", "block", upper, "slaves", lower]:
                    yield f"block/{upper}", f"block/{lower}"
                case ["class", "net", upper, lower]:
                    yield f"net/{upper}", f"net/{lower.removeprefix('lower_')}"
                case ["class", "nvme-subsystem", subsystem, controller]:
                    yield f"block/{subsystem}", f"nvme/{controller}"
                case ["fs", "btrfs", filesystem, "devices", member]:
                    yield f"block/{member}", f"btrfs/{filesystem}"
                    yield f"btrfs/{filesystem}", f"block/{member}"
        pool = ""
        for line in self._seen["zpools"]:
            name = line.split()[0]
            if name.startswith("/dev/"):
                yield f"zfs/{pool}", f"block/{name.removeprefix('/dev/')}"
            elif not line[0].isspace() and name not in ("logs", "cache", "special", "spare"):
                pool = name

    def _stack(self, device: str) -> set[str]:
        found, waiting = set(), [device]
        while waiting:
            if (layer := waiting.pop()) not in found:
                found.add(layer)
                waiting += self._below.get(layer, ())
        return found

    def _block(self, source: str) -> str:
        return self._known_as.get(source, f"block/{source.removeprefix('/dev/')}")

    def _disks_in_use(self) -> Iterator[tuple[str, str]]:
        for line in self._seen["mounts"]:
            mount, _, filesystem = line.partition(" - ")
            _, _, number, folder, target, *_ = mount.split()
            kind, source, *_ = filesystem.split()
            if target != "/" and folder != "/" and kind != "btrfs":
                continue
            use = ROOT_DISK if target == "/" else f"the filesystem on {target}"
            if kind == "zfs":
                yield f"zfs/{source.partition('/')[0]}", use
            else:
                yield self._known_as.get(number) or self._block(source), use
        for line in self._seen["swaps"]:
            yield self._block(line.split()[0]), "swap"

    def _memberships(self) -> Iterator[tuple[str, str]]:
        """Yield what the host depends on although nothing is mounted or addressed there now."""
        for name, kind in pairs(self._seen["block members"], " "):
            yield f"block/{name}", _MEMBERSHIPS.get(kind, "a member of a RAID array")
        for source in self._seen["fstab devices"]:
            yield self._block(source), "a filesystem in /etc/fstab"
        for line in self._seen["stacks"]:
            match line.split("/")[2:]:
                case ["class", "block", upper, "slaves", lower] if lower != "*":
                    yield f"block/{lower}", f"a part of /dev/{upper}"
                case ["class", "net", upper, lower] if lower != "lower_*":
                    yield f"net/{upper}", f"the interface {upper}"
        for pool in (name for name in self._below if name.startswith("zfs/")):
            yield pool, _MEMBERSHIPS["zfs_member"]

    def _interfaces_in_use(self) -> Iterator[tuple[str, str]]:
        for line in (*self._seen["routes"], *self._seen["routes6"]):
            if line.startswith("default"):
                for interface in re.findall(r"\bdev (\S+)", line):
                    yield f"net/{interface}", "the default route"
        for line in self._seen["addresses"]:
            if match := re.match(r"\d+: (\S+)\s+inet ([\d.]+)", line):
                yield f"net/{match[1]}", f"the address {match[2]}"
