"""Whether the host can run all the guests at once."""

from collections.abc import Iterator

from pyinfra_kubevirt.findings import Finding
from pyinfra_kubevirt.hardware.cards import select
from pyinfra_kubevirt.hardware.state import HostState
from pyinfra_kubevirt.manifests.guest import launcher_memory
from pyinfra_kubevirt.settings import Settings
from pyinfra_kubevirt.settings.guest_values import GIB, size_shown

_KEPT_FOR_THE_HOST = GIB


def guests_fit(state: HostState, settings: Settings) -> Iterator[Finding]:
    guests = settings.all_guests
    cards = select(state, settings).cards
    # Cards of one IOMMU group can only go to a guest together, so they count once.
    offered = len(
        {card.gpu.address if card.gpu.group is None else card.gpu.group for card in cards}
    )
    if cards and (asked := sum(guest.gpus for guest in guests)) > offered:
        shares = ", ".join(f"{guest.name} {guest.gpus}" for guest in guests if guest.gpus)
        yield Finding(
            "too-few-cards",
            f"the guests ask for {asked} cards ({shares}), and the host offers {offered}",
            "Add cards to gpu_pci_addresses, or lower a guest's gpus (windows_vm_gpus).",
        )
    needed = sum(map(launcher_memory, guests))
    if guests and state.memory_bytes and needed + _KEPT_FOR_THE_HOST > state.memory_bytes:
        yield Finding(
            "memory-short",
            f"the guests need {size_shown(needed)} with KubeVirt's overhead, and the host keeps "
            f"{size_shown(_KEPT_FOR_THE_HOST)} of its {size_shown(state.memory_bytes)}",
            "Lower a guest's memory (windows_vm_memory). With a card it cannot be overcommitted.",
        )
