"""Everything that the host checks know about a host."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from ipaddress import IPv4Address, IPv4Network

from pyinfra_kubevirt.host.interfaces import Interface
from pyinfra_kubevirt.host.mdev import MdevType
from pyinfra_kubevirt.host.numa import NumaNode
from pyinfra_kubevirt.host.pci import PciDevice
from pyinfra_kubevirt.host.role import Role
from pyinfra_kubevirt.host.usb import UsbDevice
from pyinfra_kubevirt.objects import Object


@dataclass(frozen=True)
class Holder:
    """A process that has a device open. `guest` is the name of the VM, if it is QEMU."""

    pid: int
    command: str
    node: str
    guest: str = ""
    cpus: frozenset[int] = field(default=frozenset(), compare=False)
    """The host's CPUs that a VM may run on."""

    def __str__(self) -> str:
        who = f"VM {self.guest}" if self.guest else self.command
        return f"{who} (pid {self.pid}, {self.node})"


@dataclass(frozen=True)
class Route:
    network: IPv4Network
    interface: str = ""
    protocol: str = ""
    source: IPv4Address | None = None


@dataclass(frozen=True)
class Address:
    ip: IPv4Address
    interface: str
    is_dynamic: bool = False


@dataclass(frozen=True)
class BootFile:
    """A file that may steer a driver at boot, without its comments."""

    path: str
    lines: tuple[str, ...]
    newer_than_initramfs: bool = False


@dataclass(frozen=True)
class Recorded:
    """A function as it was when stage 00 bound it."""

    pci_id: str
    group_members: tuple[str, ...]


@dataclass(frozen=True)
class Filesystem:
    """Sizes are in bytes. `unallocated` is what its LVM volume group could add to it."""

    device: str
    mount: str
    total: int
    free: int
    unallocated: int = 0


@dataclass(frozen=True)
class Ufw:
    """Ubuntu's firewall. `trusted` has the sources from which it admits everything."""

    is_filtering: bool = False
    trusted: tuple[IPv4Network, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ContainerdConfig:
    """What containerd's files say. `runtime` is the one that pods get by default."""

    runtime: str
    # The imported file that has the last word on that runtime, if config.toml does not.
    runtime_import: str | None
    # None for a runtime that is not of runc's type, and so has no SystemdCgroup.
    cgroup_driver: str | None
    sets_device_owner: bool


@dataclass(frozen=True, kw_only=True)
class Node:
    """The host as a Kubernetes node. None means that it was not seen."""

    has_kubelet: bool = False
    kubelet_allows_swap: bool = False
    kubelet_cgroup_driver: str | None = None
    containerd: ContainerdConfig | None = None
    advertise_address: IPv4Address | None = None
    certificates: Mapping[str, datetime] = field(default_factory=dict)
    active_swap: tuple[str, ...] = ()
    fstab_swap: tuple[str, ...] = ()
    inotify_instances: int | None = None
    # The eviction keys of its KubeletConfiguration.
    eviction: Object | None = None
    # Its systemReserved, kubeReserved and reservedSystemCPUs.
    reserves: Object = field(default_factory=dict)
    # The policy of its CPU manager when it last started.
    cpu_policy: str | None = None


@dataclass(frozen=True, kw_only=True)
class HostState:
    """What was seen of a host.

    None means that a value was not seen. Mappings are keyed by PCI address unless noted otherwise.
    """

    inventory_name: str = ""
    role: Role = Role.ALONE
    hostname: str = ""
    boot_id: str = ""
    machine: str = ""
    kernel: str = ""
    now: datetime | None = None
    os_release: Mapping[str, str] = field(default_factory=dict)
    is_root: bool = True
    is_listing: bool = False
    # False where only the cluster's API is reached: every other field is then empty.
    is_seen: bool = True

    cpu_vendor: str = ""
    cpu_flags: frozenset[str] = frozenset()
    has_kvm: bool = False
    memory_bytes: int | None = None
    cpu_count: int | None = None
    threads_of_a_core: int = 1
    numa_nodes: Mapping[int, NumaNode] = field(default_factory=dict)
    cmdline: tuple[str, ...] = ()
    next_cmdline: tuple[str, ...] | None = None
    iommu_tables: tuple[str, ...] | None = None
    remaps_interrupts: bool | None = None
    allows_unsafe_interrupts: bool = False
    loaded_modules: frozenset[str] = frozenset()
    vfio_is_builtin: bool = False
    # The kernel makes no character devices in /dev/vfio/devices.
    lacks_vfio_nodes: bool = False
    # The udev rule files that load NVIDIA's driver whenever it registers.
    nvidia_reloaders: tuple[str, ...] = ()

    devices: Mapping[str, PciDevice] = field(default_factory=dict)
    usb_devices: tuple[UsbDevice, ...] = ()
    mdev_types: tuple[MdevType, ...] = ()
    vgpu_profiles: Mapping[str, int] = field(default_factory=dict)
    groups_seen: bool = True
    # Members that a group listing names and the device listing leaves out, by group.
    unlisted_members: Mapping[int, tuple[str, ...]] = field(default_factory=dict)
    # Devices that a listing names without the lines that would show their driver.
    drivers_unseen: frozenset[str] = frozenset()
    # Devices that are missing from a per-device listing of groups, such as dmesg's.
    groups_unseen: frozenset[str] = frozenset()
    direct_mapped_groups: frozenset[int] = frozenset()
    framebuffers: Mapping[str, range] = field(default_factory=dict)
    holders: Mapping[str, tuple[Holder, ...]] = field(default_factory=dict)
    # A USB device is listed here too, by its port.
    uses: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    root_is_encrypted: bool = False
    uses_dracut: bool = False
    boot_files: tuple[BootFile, ...] = ()
    # The names of enabled units, and the paths of scripts that the boot runs.
    started: frozenset[str] = frozenset()
    recorded: Mapping[str, Recorded] = field(default_factory=dict)

    routes: tuple[Route, ...] = ()
    interface_addresses: tuple[Address, ...] = ()
    # Keyed by name.
    interfaces: Mapping[str, Interface] = field(default_factory=dict)
    # The FORWARD chain's policy and what it accepts, from `iptables -S`, on a host with a bridge.
    forwarding_rules: tuple[str, ...] = ()
    ufw: Ufw = Ufw()
    # What NetworkManager is told to leave alone.
    unmanaged_devices: tuple[str, ...] = ()
    # Keyed by the folder that each filesystem holds or would hold.
    filesystems: Mapping[str, Filesystem] = field(default_factory=dict)
    residue: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    node: Node = Node()

    @cached_property
    def groups(self) -> dict[int, list[PciDevice]]:
        groups = defaultdict(list)
        for device in self.devices.values():
            if device.group is not None:
                groups[device.group].append(device)
        return dict(groups)

    @cached_property
    def slots(self) -> dict[str, list[PciDevice]]:
        slots = defaultdict(list)
        for device in self.devices.values():
            slots[device.slot].append(device)
        return dict(slots)

    @property
    def iommu_is_on(self) -> bool:
        return bool(self.groups or self.unlisted_members)

    @property
    def gpus(self) -> list[PciDevice]:
        return [device for device in self.devices.values() if device.is_gpu]

    @property
    def addresses(self) -> tuple[IPv4Address, ...]:
        return tuple(address.ip for address in self.interface_addresses)

    @property
    def default_address(self) -> IPv4Address | None:
        """The address that traffic on the default route leaves from."""
        for route in self.routes:
            if route.network.prefixlen == 0:
                own = (a.ip for a in self.interface_addresses if a.interface == route.interface)
                return route.source or next(own, None)
        return None

    def device_behind(self, unit: str) -> PciDevice | None:
        """The function at an address, or the parent of the mediated device with this UUID."""
        parents = (each.parent for each in self.mdev_types if unit in each.instances)
        return self.devices.get(next(parents, unit))

    def group_of(self, device: PciDevice) -> list[PciDevice]:
        return [] if device.group is None else self.groups[device.group]


def kernel_option(cmdline: tuple[str, ...], name: str) -> list[str]:
    """Every comma-separated value given to an option. The kernel reads `-` and `_` alike."""
    values = []
    for word in cmdline:
        if word == "--":
            break
        key, _, value = word.replace('"', "").partition("=")
        if key.replace("-", "_") == name.replace("-", "_"):
            values += value.split(",")
    return values


def kernel_switch(cmdline: tuple[str, ...], name: str) -> str | None:
    """The last `on` or `off` given to an option."""
    return next((v for v in reversed(kernel_option(cmdline, name)) if v in ("on", "off")), None)
