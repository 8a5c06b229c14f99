"""Whether the card itself will work in a guest, and again after the guest stops."""

from collections.abc import Iterator, Sequence

from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.hardware.cards import Card
from pyinfra_kubevirt.hardware.pci import AMD, INTEL, PciDevice
from pyinfra_kubevirt.hardware.state import HostState

_CLASSIC_BAR = 256 << 20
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


def cards_answer(state: HostState, cards: Sequence[Card]) -> Iterator[Finding]:
    for gpu in (card.gpu for card in cards if card.gpu.responds is False):
        if gpu.power_state == "D3cold":
            yield Finding(
                "card-asleep",
                f"{gpu} does not wake from D3cold: its configuration space reads as all ones",
                "Add vfio-pci.disable_idle_d3=1 to the kernel command line, then power the host "
                "off and on.",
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
            yield Finding(
                "bar-unassigned",
                f"the host found no addresses for BAR {' and '.join(unplaced)} of {gpu}",
                "Enable Above 4G Decoding and disable CSM in the firmware. If that is not enough, "
                "boot with pci=realloc.",
            )
        for bar in gpu.bars:
            if gpu.vendor == AMD and bar.is_resizable and bar.size > _CLASSIC_BAR:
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
                "Make another display the primary one in the firmware, or boot with "
                "initcall_blacklist=sysfb_init. Either way this card's console goes dark.",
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


def _framebuffers_on(state: HostState, gpu: PciDevice) -> list[str]:
    return [
        name
        for name, span in state.framebuffers.items()
        if any(bar.start and 0 <= span.start - bar.start < bar.size for bar in gpu.bars)
    ]
