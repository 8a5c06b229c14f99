"""Diagnoses the whole chain from a live host and its cluster, rather than from a listing."""

from collections.abc import Sequence
from dataclasses import replace

from pyinfra_kubevirt.checks import host
from pyinfra_kubevirt.checks.cards import DRIVERS, FIRMWARE, GROUP, PERSISTENCE, SPEED, examine
from pyinfra_kubevirt.checks.chain import (
    CLUSTER_LINKS,
    HOST_LINKS,
    Diagnosis,
    Link,
    card_links,
    unseen,
)
from pyinfra_kubevirt.checks.cluster import LINKS
from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.gpu.check_offered import node_name
from pyinfra_kubevirt.gpu.providers import Drivers, Provider, View, provider_of
from pyinfra_kubevirt.gpu.providers.availability import card_availability, permitted_offers, places
from pyinfra_kubevirt.guests.check_card_drivers import DriverReport, drivers_work
from pyinfra_kubevirt.guests.check_presence import declared_guests_exist
from pyinfra_kubevirt.guests.check_vm import GUESTS
from pyinfra_kubevirt.guests.network import lan_address
from pyinfra_kubevirt.host import check_machine
from pyinfra_kubevirt.host.binding import is_bound_at_boot
from pyinfra_kubevirt.host.cards import Card, Selection, candidates, functions_of, select
from pyinfra_kubevirt.host.check_speed import cores_are_near
from pyinfra_kubevirt.host.pci import PciDevice
from pyinfra_kubevirt.host.state import HostState
from pyinfra_kubevirt.objects import Ref, dig
from pyinfra_kubevirt.objects.cluster import ClusterState
from pyinfra_kubevirt.settings import Settings


def diagnose_host(
    name: str,
    state: HostState,
    settings: Settings,
    cluster: ClusterState | Link,
    reports: Sequence[DriverReport] = (),
) -> Diagnosis:
    """Diagnose each link for a host.

    If the cluster was unreadable, `cluster` is a Link saying why.
    """
    state = replace(state, inventory_name=name)
    settings, selection = _cards_to_examine(state, settings)
    links = _host_links(state, settings, selection) if state.is_seen else _unseen_host()
    guests = {}
    if isinstance(cluster, Link):
        links |= unseen(CLUSTER_LINKS, "the cluster was not read") | {"cluster": cluster}
    else:
        links |= _cluster_links(cluster, state, settings) | {"driver": _driver_link(reports)}
        guests = cluster.card_holders(node_name(state, settings))
    # Obstacles to our own install are only warnings: they do not break a chain that others built.
    obstacles = host.run(host.INSTALLABLE, state, settings)
    of_the_node = [
        *host.run((*host.NODE, *host.SURROUNDINGS, host.root_was_available), state, settings),
        *(replace(finding, severity=Severity.WARNING) for finding in obstacles),
    ]
    if state.is_seen:
        links["cluster"] = links["cluster"].adding(of_the_node)
        for link, findings in _of_workstations(state, settings, selection.cards).items():
            links[link] = links[link].adding(findings)
    waived = {key: _waiving(link, settings.waived_findings) for key, link in links.items()}
    return Diagnosis(name, waived, state, selection.cards, guests)


def _of_workstations(
    state: HostState, settings: Settings, cards: Sequence[Card]
) -> dict[str, Sequence[Finding]]:
    """Return, by link, what is wrong with the guests' other hardware or slows their cards."""
    return {
        "firmware": [
            *host.examine_devices(FIRMWARE, state, settings),
            *examine(SPEED, state, cards),
        ],
        "group": host.examine_devices(GROUP, state, settings),
        "drivers": [
            *host.examine_devices(DRIVERS, state, settings),
            *host.run(host.DEVICES, state, settings),
        ],
        "persistence": host.examine_devices(PERSISTENCE, state, settings),
        "advertised": host.run(host.CPUS_AND_PAGES, state, settings),
        "allocated": list(cores_are_near(state, cards)),
        "network": host.run(host.LAN, state, settings),
    }


def _unseen_host() -> dict[str, Link]:
    links = unseen(HOST_LINKS, "there is no SSH to a node")
    return links | {HOST_LINKS[0]: links[HOST_LINKS[0]].adding([host.HOST_UNSEEN])}


def _cards_to_examine(state: HostState, settings: Settings) -> tuple[Settings, Selection]:
    """Return the settings and the cards to examine, guessing if the settings choose no card.

    The guess is the cards that are already set aside for guests, or else all cards.
    """
    selection = select(state, settings)
    if all(finding.code != "gpu-not-chosen" for finding in selection.findings):
        return settings, selection
    gpus = candidates(state, settings.gpu_pci_id)
    gpus = [gpu for gpu in gpus if settings.binds_cards and _is_set_aside(state, gpu)] or gpus
    settings = settings.model_copy(update={"gpu_pci_addresses": tuple(g.address for g in gpus)})
    selection = select(state, settings)
    guessed = tuple(replace(card, is_guessed=True) for card in selection.cards)
    return settings, replace(selection, cards=guessed)


def _is_set_aside(state: HostState, gpu: PciDevice) -> bool:
    recorded = state.recorded.get(gpu.address)
    is_recorded = recorded is not None and recorded.pci_id == gpu.pci_id
    return gpu.on_vfio or is_recorded or is_bound_at_boot(state, gpu)


def _host_links(state: HostState, settings: Settings, selection: Selection) -> dict[str, Link]:
    if selection.is_spared:
        return {name: Link(seen="not needed: this host has no card") for name in HOST_LINKS}
    tables = " and ".join(state.iommu_tables or ())
    return {
        "firmware": Link(
            examine(FIRMWARE, state, selection.cards),
            seen=f"offers an IOMMU ({tables})" if tables else "offers an IOMMU",
            unseen="" if tables or state.iommu_is_on else "its ACPI tables cannot be read",
        ),
        **_in_the_providers_words(card_links(state, selection, settings), provider_of(settings)),
        "persistence": _persistence(state, selection.cards, settings),
        "KVM": Link(
            tuple(check_machine.kvm_is_available(state, settings)), seen="/dev/kvm is there"
        ),
    }


def _in_the_providers_words(links: dict[str, Link], provider: Provider) -> dict[str, Link]:
    seen = {"group": "each vGPU has a group of its own"} if provider.divides_cards else {}
    if provider.drivers != Drivers():
        seen["drivers"] = f"every card is {provider.drivers}"
    return {name: replace(link, seen=seen.get(name, link.seen)) for name, link in links.items()}


def _cluster_links(cluster: ClusterState, state: HostState, settings: Settings) -> dict[str, Link]:
    node = node_name(state, settings)
    view, provider = View.of(cluster, state, settings), provider_of(settings)
    offers = permitted_offers(view)
    names = [offer.resource for offer in offers]
    offered = [f"{provider.advertised(view, offer)} of {offer.resource}" for offer in offers]
    holders = sorted({guest for offer in offers for guest in provider.holders(view, offer)})
    running = sum(dig(vmi, "status", "phase") == "Running" for vmi in cluster.vmis)
    version = dig(cluster.kubevirt, "status", "observedKubeVirtVersion", default="it")
    no_kubevirt = "" if cluster.kubevirt else "there is no KubeVirt"
    no_card = no_kubevirt or ("" if names else "no card is permitted")
    no_node = "" if cluster.node(node) else "the node was not found"
    no_pool = "" if cluster.pools else "no address pool; stage 10 connects to a guest"
    # The proof is checked only for the cards that are on offer.
    is_provable = all(
        any(card_availability(at, each) for at in places(view, each)) for each in offers
    )
    no_proof = "" if holders or is_provable else "no guest holds a card, and none was proven"
    described = {
        "cluster": (f"node {node} is ready", ""),
        "KubeVirt": (f"{version} is deployed", ""),
        "permitted": (f"as {', '.join(names)}", no_card),
        "advertised": (", ".join(offered), no_card or no_node),
        "allocated": (
            f"to {', '.join(holders)}" if holders else "free, and proven in a guest on this boot",
            no_card or no_node or no_proof,
        ),
        "VM": (f"{running} running", no_kubevirt or ("" if running else "no VM is running")),
        "disk": (f"CDI is ready; DataVolumes: {len(cluster.data_volumes)}", ""),
        "network": ("the address pool has an announcer; stage 10 connects to a guest", no_pool),
    }
    if on_lan := [
        f"{Ref.of(vmi).name} at {at}" for vmi in cluster.vmis if (at := lan_address(vmi))
    ]:
        described["network"] = (f"on the LAN: {', '.join(on_lan)}; stage 10 connects", "")
    checks = LINKS | {"VM": (*LINKS["VM"], *GUESTS)}
    links = {
        link: Link((), *described[link]).adding(
            finding for check in checks[link] for finding in check(cluster, state, settings)
        )
        for link in described
    }
    # The doctor does not place guests, so each host is checked for every guest that it declares.
    missing = declared_guests_exist(cluster, settings, settings.declared_guests)
    return links | {"VM": links["VM"].adding(missing)}


def _driver_link(reports: Sequence[DriverReport]) -> Link:
    findings = (finding for report in reports for finding in drivers_work(report))
    no_guest = "" if reports else "no running guest has a card"
    return Link(tuple(findings), "; ".join(map(str, reports)), no_guest)


def _persistence(state: HostState, cards: Sequence[Card], settings: Settings) -> Link:
    findings = examine(PERSISTENCE, state, cards, settings)
    if not settings.binds_cards:
        return Link(findings, seen="the cards need no binding at boot")
    if not cards or not all(function.on_vfio for function in functions_of(cards).values()):
        return Link(findings, unseen="there is no binding to keep yet")
    if not state.is_root:
        return Link(findings, unseen="the boot configuration needs root")
    return Link(findings, seen="the boot configuration names every function")


def _waiving(link: Link, codes: Sequence[str]) -> Link:
    findings = (finding.under(codes) for finding in link.findings)
    return replace(link, findings=tuple(findings))
