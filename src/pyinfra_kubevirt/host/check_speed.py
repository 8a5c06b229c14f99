"""What may slow a card down: a narrow link, a small BAR, or a guest on far cores.

Only the doctor reports these, since a guest works with each of them.
"""

from collections.abc import Iterator, Sequence

from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.host.cards import Card
from pyinfra_kubevirt.host.pci import AMD, CLASSIC_BAR, INTEL, PciDevice
from pyinfra_kubevirt.host.state import HostState


def links_are_wide(state: HostState, cards: Sequence[Card]) -> Iterator[Finding]:
    for gpu in (card.gpu for card in cards):
        edge = _edge_of_card(state, gpu)
        slot = state.devices.get(edge.parents[-1]) if edge.parents else None
        if not (edge.link and slot and slot.link):
            continue
        # An idle link may drop lanes and speed, so its present width counts only at full speed.
        is_busy = edge.link.speed >= min(edge.link.top_speed, slot.link.top_speed) > 0
        if slot.link.top_width < edge.link.top_width:
            seen, remedy = f"its slot has {slot.link.top_width}", "Move the card to a wider slot."
        elif is_busy and gpu.power_state == "D0" and 0 < edge.link.width < edge.link.top_width:
            seen = f"its link runs at full speed on {edge.link.width}"
            remedy = "Reseat the card and any riser, and see which slots share their lanes."
        else:
            continue
        problem = f"{gpu} has {edge.link.top_width} PCIe lanes, and {seen}"
        yield Finding("link-narrow", problem, remedy, Severity.WARNING)


def _edge_of_card(state: HostState, gpu: PciDevice) -> PciDevice:
    """Return the function whose link is the card's connector.

    AMD's and Intel's cards have a switch of their own, behind which the GPU's link is internal.
    """
    switch = state.devices.get(gpu.parents[-2]) if len(gpu.parents) > 2 else None
    return switch if switch and gpu.vendor in (AMD, INTEL) and switch.vendor == gpu.vendor else gpu


def bars_are_large(state: HostState, cards: Sequence[Card]) -> Iterator[Finding]:
    for gpu in (card.gpu for card in cards):
        for bar in (each for each in gpu.bars if 0 < each.size <= CLASSIC_BAR < each.largest):
            caveat = " Some of AMD's guest drivers fail with it on." * (gpu.vendor == AMD)
            yield Finding(
                "bar-small",
                f"BAR {bar.index} of {gpu} has {bar.size >> 20} MiB and could have "
                f"{bar.largest >> 20} MiB, and a guest cannot resize it",
                f"Enable Resizable BAR and Above 4G Decoding in the firmware.{caveat}",
                Severity.WARNING,
            )


def cores_are_near(state: HostState, cards: Sequence[Card]) -> Iterator[Finding]:
    for gpu in (card.gpu for card in cards if card.gpu.numa_node is not None):
        node = state.numa_nodes.get(gpu.numa_node or 0)
        for holder in state.holders.get(gpu.address, ()) if node and node.cpus else ():
            if node and holder.guest and (far := holder.cpus - node.cpus):
                yield Finding(
                    "cores-far",
                    f"{gpu} is on NUMA node {gpu.numa_node}, and VM {holder.guest} may run on "
                    f"{len(far)} CPUs of other nodes",
                    "Give the guest dedicated_cpus and no more cpus than that node has free. Then "
                    "run deploys/site.py, and restart the guest.",
                    Severity.WARNING,
                )
                break
