"""Whether the card itself will work in a guest, and again after the guest stops."""

from collections.abc import Iterator, Sequence

from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.host.binding import next_cmdline
from pyinfra_kubevirt.host.cards import Card
from pyinfra_kubevirt.host.pci import AMD, CLASSIC_BAR, INTEL, PciDevice
from pyinfra_kubevirt.host.state import HostState, kernel_option

# Polaris, Vega and the first Navi, by the start of their device ids.
_AMD_RESET_BUG = (
    "67c",
    "67d",
    "67e",
    "67f",
    "698",
    "699",
    "686",
    "687",
    "66a",
    "731",
    "734",
    "736",
)


def _try_option(state: HostState, option: str) -> str:
    """Advice to boot with a kernel option, unless that has been done."""
    name, _, value = option.partition("=")
    if value in kernel_option(state.cmdline, name):
        return ""
    if value in kernel_option(next_cmdline(state), name):
        return f"reboot: GRUB now passes {option}, which this boot lacks"
    return f"boot with {option}"


def cards_answer(state: HostState, cards: Sequence[Card]) -> Iterator[Finding]:
    for gpu in (card.gpu for card in cards if card.gpu.responds is False):
        if gpu.power_state == "D3cold":
            option = _try_option(state, "vfio-pci.disable_idle_d3=1")
            yield Finding(
                "card-asleep",
                f"{gpu} does not wake from D3cold: its configuration space reads as all ones",
                "Power the host off and on. To keep the card awake, "
                + (option or "turn off PCIe power saving (ASPM, D3cold) in the firmware")
                + ".",
            )
        else:
            yield Finding(
                "card-dead",
                f"{gpu} does not answer: its configuration space reads as all ones",
                "Power the host off and on; a reboot may not be enough. If it happens whenever a "
                "guest stops, the card's reset is faulty: update its firmware.",
            )


def cards_can_be_reset(state: HostState, cards: Sequence[Card]) -> Iterator[Finding]:
    for gpu in (card.gpu for card in cards):
        if gpu.can_reset is False:
            yield Finding(
                "no-reset-method",
                f"the kernel has no way to reset {gpu} alone, so a second guest start may fail",
                "Try it with deploys/s11_lifecycle_validation.py. If that fails, power the host "
                "off and on between guests.",
                Severity.WARNING,
            )
        if gpu.vendor == AMD and not gpu.has_id:
            yield Finding(
                "model-unseen",
                f"the listing has no id for {gpu}, so it was not checked for AMD's reset bug",
                "Give the whole output of: lspci -Dnnk",
                Severity.UNCHECKED,
            )
        is_known_bad = gpu.vendor == AMD and gpu.pci_id[5:].startswith(_AMD_RESET_BUG)
        if is_known_bad and "vendor_reset" not in state.loaded_modules:
            yield Finding(
                "reset-bug",
                f"{gpu} is of a family that often hangs after a reset",
                "If a second guest start fails, load the vendor-reset module and write "
                f"device_specific to /sys/bus/pci/devices/{gpu.address}/reset_method.",
                Severity.WARNING,
            )


def bars_are_usable(state: HostState, cards: Sequence[Card]) -> Iterator[Finding]:
    for gpu in (card.gpu for card in cards):
        if unplaced := [str(bar.index) for bar in gpu.bars if bar.start is None]:
            is_tried = "realloc=on" in kernel_option(state.cmdline, "pci")
            option = "" if is_tried else _try_option(state, "pci=realloc")
            yield Finding(
                "bar-unassigned",
                f"the host found no addresses for BAR {' and '.join(unplaced)} of {gpu}",
                "Enable Above 4G Decoding and disable CSM in the firmware. If that is not enough, "
                f"{option or 'update the firmware, or try another slot'}.",
            )
        for bar in gpu.bars:
            if gpu.vendor == AMD and bar.is_resizable and bar.size > CLASSIC_BAR:
                yield Finding(
                    "resizable-bar",
                    f"BAR {bar.index} of {gpu} is enlarged to {bar.size >> 20} MiB, which some AMD "
                    "guest drivers cannot handle",
                    "If the guest's driver fails, disable Resizable BAR in the firmware.",
                    Severity.WARNING,
                )


def console_is_elsewhere(state: HostState, cards: Sequence[Card]) -> Iterator[Finding]:
    for gpu in (card.gpu for card in cards):
        if owners := _framebuffers_on(state, gpu):
            yield Finding(
                "boot-framebuffer",
                f"the boot console ({', '.join(owners)}) holds memory of {gpu}",
                _free_the_console(state, gpu),
                # A newer vfio-pci evicts the console as it binds, so until then it is no fault.
                Severity.ERROR if gpu.on_vfio else Severity.WARNING,
            )
        is_integrated = gpu.vendor == INTEL and gpu.address == "0000:00:02.0"
        is_apu = gpu.vendor == AMD and any(d.vendor == "1022" for d in state.slots[gpu.slot])
        if gpu.boot_vga or is_integrated or is_apu:
            what = "the boot display, whose console goes dark" if gpu.boot_vga else "integrated"
            yield Finding(
                "rom-may-be-missing",
                f"{gpu} is {what}; a guest may get no usable video ROM from it",
                "If the guest's driver fails, boot the host from another display, or supply a ROM "
                "file with a KubeVirt hook sidecar.",
                Severity.WARNING,
            )


def _free_the_console(state: HostState, gpu: PciDevice) -> str:
    remedy = "Make another display the primary one in the firmware"
    if option := _try_option(state, "initcall_blacklist=sysfb_init"):
        return f"{remedy}, or {option}. Either way this card's console goes dark."
    return (
        f"{remedy}: the usual kernel option is already set, and did not free the memory.\n"
        "With no other display, stop all that uses the card and have the kernel find it anew, "
        "after each boot. Its console goes dark.\n"
        f"echo 1 | sudo tee /sys/bus/pci/devices/{gpu.address}/remove "
        "&& echo 1 | sudo tee /sys/bus/pci/rescan"
    )


def _framebuffers_on(state: HostState, gpu: PciDevice) -> list[str]:
    return [
        name
        for name, span in state.framebuffers.items()
        if any(bar.start and 0 <= span.start - bar.start < bar.size for bar in gpu.bars)
    ]
