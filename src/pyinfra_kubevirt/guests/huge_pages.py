"""How many huge pages the guests need, and on which NUMA nodes."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.gpu.providers import View
from pyinfra_kubevirt.gpu.providers.choice import offer_for
from pyinfra_kubevirt.host.huge_pages import Pool
from pyinfra_kubevirt.host.state import HostState
from pyinfra_kubevirt.objects import quantity
from pyinfra_kubevirt.settings import Settings
from pyinfra_kubevirt.settings.guest_values import GIB
from pyinfra_kubevirt.settings.guests import Guest

# The kernel and the launchers need ordinary memory on every node.
_LEFT_ON_A_NODE = GIB


def page_size(guest: Guest) -> str:
    return "2Mi" if quantity(guest.memory) % GIB else "1Gi"


def pages_needed(state: HostState, settings: Settings) -> Counter[Pool]:
    """Return the pages to reserve. A guest's go on its card's node, as far as they fit there."""
    guests = [guest for guest in settings.declared_guests if not guest.is_kept_off]
    needed: Counter[Pool] = Counter()
    if not any(guest.hugepages for guest in guests):
        return needed
    homes = card_nodes(state, settings, guests)
    room = {n: node.memory_bytes - _LEFT_ON_A_NODE for n, node in state.numa_nodes.items()}
    for guest in sorted((g for g in guests if g.hugepages), key=lambda g: not g.dedicated_cpus):
        size = quantity(page_size(guest))
        left = quantity(guest.memory) // size
        for node in sorted(room, key=lambda n: (n != homes.get(guest.name), -room[n])):
            taken = min(left, max(room[node], 0) // size)
            needed[Pool(node, size)] += taken
            room[node] -= taken * size
            left -= taken
    return +needed


def card_nodes(state: HostState, settings: Settings, guests: Sequence[Guest]) -> dict[str, int]:
    """Return the NUMA node of each guest's first card, if the guests take cards in their order."""
    view, homes = View(settings, state), {}
    free = [card.gpu for card in view.cards]
    for guest in (each for each in guests if each.gpus):
        # `guests_fit` reports a guest whose card is unclear.
        with suppress(Refusal):
            model = offer_for(view, guest).pci_id
            cards = [gpu for gpu in free if gpu.pci_id == model][: guest.gpus]
            if settings.gpu_mode == "passthrough":
                free = [gpu for gpu in free if gpu not in cards]
            if cards and cards[0].numa_node is not None:
                homes[guest.name] = cards[0].numa_node
    return homes
