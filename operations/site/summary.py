"""The summary's lines about a host: its cards, their proofs, and where its guests answer."""

from collections.abc import Iterator

from pyinfra_kubevirt.gpu.providers import Offer, View, provider_of
from pyinfra_kubevirt.gpu.providers.availability import (
    CardAvailability,
    card_availability,
    permitted_offers,
    places,
)
from pyinfra_kubevirt.gpu.providers.choice import functions_with
from pyinfra_kubevirt.objects.cluster import ClusterState
from pyinfra_kubevirt.operations.guests.endpoints import summary_rows
from pyinfra_kubevirt.runtime import Session


def cards_and_guests(session: Session, cluster: ClusterState) -> list[tuple[str, str]]:
    view = View.of(cluster, session.host_state, session.settings)
    rows = [
        row
        for offer in permitted_offers(view)
        for here in places(view, offer)
        for card in card_availability(here, offer)
        for row in _card_rows(here, offer, card)
    ]
    return rows + summary_rows(session, cluster.vms)


def _card_rows(view: View, offer: Offer, card: CardAvailability) -> Iterator[tuple[str, str]]:
    provider = provider_of(view.settings)
    if card.device:
        seen = f"{card.device} on {card.device.driver}"
    else:
        address = "" if provider.divides_cards else f"{card.key or 'address not seen'} "
        seen = f"{address}[{offer.pci_id}], driver not checked"
    share = f"{offer.mdev_name or 'a vGPU'} of " if provider.divides_cards else ""
    yield "Card", f"{share}{seen}" + (f", held by {card.holder}" if card.holder else "")
    for each in (offer, *functions_with(view, offer)):
        yield "Resource", f"{each.resource} ({provider.advertised(view, each)} on {view.node})"
    if card.proof is None:
        yield "Proof", "none: no proof guest has reported this card"
    else:
        seen = f"a guest reported {card.proof.pci_id} with its BARs assigned, at {card.proof.time}"
        yield "Proof", f"outdated, as {card.outdated}; {seen}" if card.outdated else seen
