"""Which functions the next boot should bind, and what it takes to get there."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from pyinfra_kubevirt.findings import Finding
from pyinfra_kubevirt.host.grub import BootEntry, turning_iommu_off
from pyinfra_kubevirt.host.pci import VFIO, PciDevice
from pyinfra_kubevirt.host.record import FunctionEntry, Record
from pyinfra_kubevirt.host.state import HostState, kernel_option

Functions = Mapping[str, PciDevice]

# The image may have grown since it was last built: firmware and modules come with updates.
_GROWTH = 1.25
_MIB = 1 << 20


@dataclass(frozen=True)
class Image:
    size: int
    modified_at: int
    stamp: str
    """Differs once the file has been replaced or rewritten."""


@dataclass(frozen=True)
class BootState:
    has_grub: bool = False
    has_initramfs_tools: bool = False
    uses_dracut: bool = False
    grub_environment: str = ""
    entry: BootEntry | None = None
    newest_release: str | None = None
    images: Mapping[str, Image] = field(default_factory=dict)
    free_bytes: int = 0
    booted_at: int = 0
    locked_disks: tuple[str, ...] = ()
    qemu_processes: int = 0

    def next_boot(self, state: HostState) -> BootEntry:
        """Return the entry that the next boot will use, which is GRUB's choice if there is one.

        Any other boot loader is assumed to boot the newest kernel with the present options.
        """
        release = self.newest_release or state.kernel
        return self.entry or BootEntry(release, state.cmdline, f"/boot/initrd.img-{release}")


def bound_at_boot(state: HostState, chosen: Functions, record: Record) -> dict[str, str]:
    """Return the PCI id of each function that our udev rule should bind, by address."""
    # Keep binding the cards that were on vfio-pci before we came: since our first reboot, our rule
    # may be all that keeps them there.
    inherited = {
        address: state.devices[address]
        for address, entry in record.functions.items()
        if entry.on_vfio_before and _is_still_there(state, address, entry)
        if state.devices[address].on_vfio
    }
    return {
        address: function.pci_id
        for address, function in sorted({**inherited, **chosen}.items())
        # The rule would take a card away from a variant of vfio-pci.
        if function.driver == VFIO or not function.on_vfio
    }


def note_functions(record: Record, state: HostState, functions: Functions) -> None:
    """Record each function's IOMMU group, and its driver unless that is already recorded.

    Only the first driver counts, because a later one may be our own doing.
    """
    for address, function in functions.items():
        entry = record.functions.get(address)
        if entry is None or entry.pci_id != function.pci_id:
            entry = record.functions[address] = FunctionEntry(
                pci_id=function.pci_id,
                driver_before=function.driver,
                on_vfio_before=function.on_vfio,
                group_members=[],
            )
        entry.group_members = sorted(member.address for member in state.group_of(function))


def forget_returned(record: Record, state: HostState, chosen: Functions) -> None:
    record.functions = {
        address: entry
        for address, entry in record.functions.items()
        if address in chosen
        or (_is_still_there(state, address, entry) and state.devices[address].on_vfio)
    }


def never_bound(state: HostState, functions: Functions) -> Iterator[Finding]:
    for address, function in functions.items():
        uses = state.uses.get(address)
        if function.is_bridge or uses:
            what = "is a bridge" if function.is_bridge else f"carries {' and '.join(uses or ())}"
            yield Finding(
                "host-needs-device",
                f"{function} {what}, so it is never given to {VFIO}",
                "Choose another device.",
                is_waivable=False,
            )


def iommu_options(state: HostState) -> tuple[str, ...]:
    """Return the kernel options that turn the IOMMU on.

    AMD's IOMMU is on unless it is turned off. Intel's depends on how the kernel was built.
    """
    is_intel = "DMAR" in state.iommu_tables if state.iommu_tables else "Intel" in state.cpu_vendor
    return ("intel_iommu=on",) if is_intel else ()


def boots_with_iommu(state: HostState, options: tuple[str, ...]) -> bool:
    """Whether a boot with these options can be relied on to have the IOMMU on."""
    if turning_iommu_off(options):
        return False
    is_on_unasked = state.iommu_is_on and "on" not in kernel_option(state.cmdline, "intel_iommu")
    is_asked = "on" in kernel_option(options, "intel_iommu")
    return is_on_unasked or is_asked or not iommu_options(state)


def reasons_to_reboot(state: HostState, chosen: Functions, needs_iommu: bool = False) -> list[str]:
    """Return why the host needs a reboot; empty if it does not.

    Only a function with no driver is bound live, because unbinding a GPU can hang the kernel.
    """
    reasons = ["the IOMMU is off"] if (chosen or needs_iommu) and not state.iommu_is_on else []
    taken = (function for function in chosen.values() if function.driver and not function.on_vfio)
    return reasons + [f"{function.address} is on {function.driver}" for function in taken]


def cannot_rebuild(boot: BootState, entry: BootEntry) -> Iterator[Finding]:
    image = boot.images.get(entry.initramfs)
    is_standard = entry.initramfs == f"/boot/initrd.img-{entry.release}"
    if not ((boot.has_initramfs_tools or boot.uses_dracut) and image and is_standard):
        yield Finding(
            "initramfs-unsupported",
            f"the next boot's {entry.initramfs} is missing, or neither initramfs-tools nor dracut "
            "builds it",
            f"Bind the card to {VFIO} at boot by your own means, and leave out stage 00.",
            is_waivable=False,
        )
    elif boot.free_bytes < image.size * _GROWTH:
        yield Finding(
            "boot-full",
            f"/boot has {boot.free_bytes // _MIB} MiB free, and a second initramfs beside the "
            f"present one needs about {int(image.size * _GROWTH) // _MIB + 1} MiB",
            "Remove old kernels: sudo apt autoremove --purge",
            is_waivable=False,
        )


def asking_for_a_passphrase(crypttab: Iterable[str]) -> list[str]:
    """The volumes that have no key of their own and that the boot waits for."""
    locked = []
    for line in crypttab:
        name, _, key, options = [*line.split(), "", "", ""][:4]
        names = {option.partition("=")[0] for option in options.split(",")}
        if key in ("", "-", "none") and not names & {"noauto", "nofail", "tpm2-device"}:
            locked.append(name)
    return locked


def _is_still_there(state: HostState, address: str, entry: FunctionEntry) -> bool:
    return address in state.devices and state.devices[address].pci_id == entry.pci_id
