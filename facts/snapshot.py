"""All that the host checks need, in one read-only command."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from ipaddress import IPv4Address, IPv4Network

from cryptography.x509 import load_pem_x509_certificate
from pyinfra.api.facts import FactBase

from pyinfra_kubevirt.facts import _surroundings, _workstation
from pyinfra_kubevirt.facts._containerd import parse_containerd
from pyinfra_kubevirt.facts._script import Sections, pairs, script, sections
from pyinfra_kubevirt.facts._usage import Usage
from pyinfra_kubevirt.facts.mdev import parse_profiles, parse_types
from pyinfra_kubevirt.facts.pci import parse_devices
from pyinfra_kubevirt.facts.residue import parse_residue
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.host.grub import next_boot
from pyinfra_kubevirt.host.record import Record
from pyinfra_kubevirt.host.role import Role
from pyinfra_kubevirt.host.state import Address, BootFile, HostState, Node, Recorded, Route

_TABLES = "/sys/firmware/acpi/tables"
_IOMMU_TABLES = ("DMAR", "IVRS", "VIOT", "IORT")


class HostSnapshot(FactBase[HostState]):
    """The hardware, the boot configuration, and what the host uses. It runs without root too."""

    _inventory_name = ""
    _role = Role.ALONE

    @staticmethod
    def default() -> HostState:
        return HostState()

    def command(self, inventory_name: str = "", role: Role = Role.ALONE) -> str:
        self._inventory_name, self._role = inventory_name, role
        return script("pci", "mdev", "residue", "surroundings", "workstation", "dracut", "snapshot")

    def process(self, output: Iterable[str]) -> HostState:
        seen = sections(output)
        values = dict(pairs(seen["values"], ":"))
        present = set(seen["present"])
        cpu = {key.strip(): value for key, value in pairs(seen["cpu"], ":")}
        kernel, _, machine = _first(seen["uname"]).partition(" ")
        devices = parse_devices(seen)
        usage = Usage(seen)
        tables = tuple(name for name in _IOMMU_TABLES if f"{_TABLES}/{name}" in present)
        entry = next_boot("\n".join(seen["grub"]), "\n".join(seen["grubenv"]))
        return HostState(
            inventory_name=self._inventory_name,
            role=self._role,
            hostname=_first(seen["hostname"]),
            boot_id=values.get("/proc/sys/kernel/random/boot_id", ""),
            machine=machine,
            kernel=kernel,
            now=datetime.fromtimestamp(int(seen["now"][0]), UTC) if seen["now"] else None,
            os_release={key: value.strip("\"'") for key, value in pairs(seen["os"], "=")},
            is_root=seen["uid"] == ["0"],
            cpu_vendor=cpu.get("vendor_id", ""),
            cpu_flags=frozenset(cpu.get("flags", "").split()),
            memory_bytes=int(seen["memory"][0]) * 1024 if seen["memory"] else None,
            cpu_count=int(_first(seen["processors"]) or 0) or None,
            threads_of_a_core=_workstation.threads_of_a_core(seen),
            numa_nodes=dict(_workstation.numa_nodes(seen)),
            has_kvm="/dev/kvm" in present,
            cmdline=tuple(values.get("/proc/cmdline", "").split()),
            next_cmdline=entry.options if entry else None,
            iommu_tables=tables if _TABLES in present else None,
            remaps_interrupts=seen["interrupts"] == ["remapped"] if seen["interrupts"] else None,
            allows_unsafe_interrupts=any(
                path.endswith("unsafe_interrupts") and value == "Y"
                for path, value in values.items()
            ),
            loaded_modules=frozenset(
                path.rpartition("/")[2] for path in present if path.startswith("/sys/module/")
            ),
            vfio_is_builtin=bool(seen["builtin"]),
            lacks_vfio_nodes=_surroundings.lacks_vfio_nodes(seen, kernel),
            nvidia_reloaders=_surroundings.nvidia_reloaders(seen),
            devices=devices,
            usb_devices=tuple(_workstation.usb_devices(seen)),
            mdev_types=tuple(each for each in parse_types(seen) if each.parent in devices),
            vgpu_profiles={at: each for at, each in parse_profiles(seen).items() if at in devices},
            direct_mapped_groups=frozenset(int(p.split("/")[-2]) for p in seen["direct groups"]),
            framebuffers=dict(_framebuffers(seen["framebuffers"])),
            holders=usage.holders(devices),
            uses=usage.uses(),
            root_is_encrypted=usage.root_is_encrypted(),
            uses_dracut=bool(seen["dracut"]),
            boot_files=tuple(_boot_files(seen)),
            started=frozenset(path for path in seen["started"] if _is_in_use(seen, path)),
            recorded=_recorded(seen["record"]),
            routes=tuple(_routes(seen["routes"])),
            interface_addresses=tuple(_addresses(seen["addresses"])),
            interfaces=dict(_workstation.interfaces(seen)),
            forwarding_rules=tuple(seen["forwarding"]),
            ufw=_surroundings.ufw(seen),
            unmanaged_devices=_surroundings.unmanaged_devices(seen),
            filesystems=dict(_surroundings.filesystems(seen)),
            residue=parse_residue(seen),
            node=_node(seen, values, present),
        )


def _first(lines: list[str]) -> str:
    return lines[0].strip() if lines else ""


def _by_file(lines: list[str]) -> dict[str, list[str]]:
    files = defaultdict(list)
    for line in lines:
        # driverctl names its files after addresses, which have colons of their own.
        if match := re.match(r"((?:[^:]|:(?=\w\w:\w\w\.\d|\w\w\.\d))+):(.*)", line):
            files[match[1]].append(match[2].strip())
    return files


def _framebuffers(lines: list[str]) -> Iterator[tuple[str, range]]:
    for span, name in pairs(lines, " : "):
        start, end = (int(number, 16) for number in span.split("-"))
        # Without root every address reads as zero.
        if end:
            yield name, range(start, end + 1)


def _boot_files(seen: Sections) -> Iterator[BootFile]:
    for path, lines in _by_file(seen["boot files"]).items():
        active = tuple(line for line in lines if not line.startswith("#"))
        if _is_in_use(seen, path):
            yield BootFile(path, active, path in seen["newer than initramfs"])


def _is_in_use(seen: Sections, path: str) -> bool:
    """Whether the path is not one of an initramfs tool that the host does not use."""
    idle = ("/etc/initramfs-tools/",) if seen["dracut"] else ("/etc/dracut.", "/usr/lib/dracut/")
    return not path.startswith(idle)


def _recorded(lines: list[str]) -> dict[str, Recorded]:
    try:
        functions = Record.parse("\n".join(lines) or None).functions
    except Refusal:
        # Here the record only adds warnings. The stages that rely on it refuse a damaged record.
        return {}
    return {
        address: Recorded(entry.pci_id, tuple(entry.group_members))
        for address, entry in functions.items()
    }


def _routes(lines: list[str]) -> Iterator[Route]:
    for line in lines:
        if match := re.match(r"(?:[a-z]+ )?(default|[\d.]+(?:/\d+)?)(?: |$)", line):
            detail = dict(reversed(re.findall(r"\b(dev|proto|src) (\S+)", line)))
            yield Route(
                IPv4Network(match[1].replace("default", "0.0.0.0/0"), strict=False),
                detail.get("dev", ""),
                detail.get("proto", ""),
                IPv4Address(detail["src"]) if "src" in detail else None,
            )


def _addresses(lines: list[str]) -> Iterator[Address]:
    for line in lines:
        if match := re.match(r"\d+: (\S+)\s+inet ([\d.]+)", line):
            yield Address(IPv4Address(match[2]), match[1], " dynamic " in line)


def _certificates(lines: list[str]) -> Iterator[tuple[str, datetime]]:
    for path, pem in _by_file(lines).items():
        with suppress(ValueError):
            yield path, load_pem_x509_certificate("\n".join(pem).encode()).not_valid_after_utc


def _node(seen: Sections, values: dict[str, str], present: set[str]) -> Node:
    kubelet = dict(pairs(seen["kubelet"], ":"))
    has_containerd = seen["containerd"] or "/run/containerd" in present
    advertised = re.search(r"=(\d+\.\d+\.\d+\.\d+)$", _first(seen["advertised"]))
    instances = values.get("/proc/sys/fs/inotify/max_user_instances")
    return Node(
        has_kubelet=bool(
            present & {"/var/lib/kubelet/config.yaml", "/etc/kubernetes/kubelet.conf"}
        ),
        kubelet_allows_swap=kubelet.get("failSwapOn") == "false",
        kubelet_cgroup_driver=kubelet.get("cgroupDriver"),
        containerd=parse_containerd(seen["containerd"]) if has_containerd else None,
        advertise_address=IPv4Address(advertised[1]) if advertised else None,
        certificates=dict(_certificates(seen["certificates"])),
        active_swap=tuple(line.split()[0] for line in seen["swaps"]),
        fstab_swap=tuple(seen["fstab swap"]),
        inotify_instances=int(instances) if instances else None,
        eviction=_surroundings.eviction_settings(seen),
        reserves=_workstation.kubelet_reserves(seen),
        cpu_policy=_workstation.cpu_policy(seen),
    )
