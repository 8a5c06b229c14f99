"""Our guests that the settings no longer declare: renamed, dropped, or in an earlier namespace."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from pyinfra_kubevirt.disks.vm_volumes import volumes_of
from pyinfra_kubevirt.disks.volumes import further_disk_of, guest_of_disk
from pyinfra_kubevirt.findings import Finding, Refusal, Severity
from pyinfra_kubevirt.gpu.providers import Offer, View, provider_of
from pyinfra_kubevirt.gpu.providers.choice import card_offers, offer_for
from pyinfra_kubevirt.objects import Object, dig
from pyinfra_kubevirt.objects.cluster import ClusterState, devices_asked, full_name
from pyinfra_kubevirt.objects.labels import is_ours
from pyinfra_kubevirt.settings import Settings
from pyinfra_kubevirt.settings.guests import Guest


def declared_names(of_hosts: Iterable[Settings]) -> set[str]:
    """Return the guests that these hosts declare, each as `namespace/name`."""
    return {
        f"{settings.vm_namespace}/{guest.name}"
        for settings in of_hosts
        for guest in settings.declared_guests
    }


def undeclared_guests(cluster: ClusterState, declared: Collection[str]) -> Iterator[Finding]:
    """Warn of our guests that no host declares, with their disks and cards.

    A disk is reported even if its VM is gone.
    """
    lines = {full_name(vm): _described(vm) for vm in _undeclared_machines(cluster, declared)}
    known = {*declared, *map(full_name, cluster.vms)}
    in_use = {disk for vm in cluster.vms for disk in _disks(vm)}
    for disk in map(full_name, filter(is_ours, cluster.data_volumes)):
        guest, _ = further_disk_of(disk) or (guest_of_disk(disk), None)
        if guest and guest not in known and disk not in in_use:
            lines[guest] = f"{lines[guest]}, {disk}" if guest in lines else f"no VM; disks: {disk}"
    if lines:
        heading = f"no host declares {_counted(len(lines), 'guest')} that this library created"
        yield Finding(
            "guest-undeclared",
            "\n".join([heading, *(f"{name}: {text}" for name, text in sorted(lines.items()))]),
            "Nothing that belongs to these guests is removed. To manage a guest again, declare it "
            "under that name and vm_namespace. To free its cards and memory: "
            "`virtctl stop -n NAMESPACE NAME`. To remove a guest in the present vm_namespace: "
            "`pyinfra-kubevirt guest remove inventory.py NAME --confirm NAME`, which keeps its "
            "disks unless you add --delete-disks to erase them.",
            Severity.WARNING,
        )


def cards_are_left(
    view: View, guests: Sequence[Guest], declared: Collection[str]
) -> Iterator[Finding]:
    """Refuse a new guest whose card an undeclared guest holds, since it would wait for ever."""
    provider, settings = provider_of(view.settings), view.settings
    undeclared = set(map(full_name, _undeclared_machines(view.cluster, declared)))
    existing = set(map(full_name, view.cluster.vms))
    for offer in card_offers(view) if undeclared else ():
        in_cluster = provider.permitted(view, offer) or offer
        holders = [name for name in provider.holders(view, in_cluster) if name in undeclared]
        takers = [
            guest for guest in guests if not guest.is_kept_off and _asks_for(view, guest, offer)
        ]
        asked = sum(guest.gpus for guest in takers)
        offered = provider.advertised(view, in_cluster)
        if view.host.is_seen:
            offered = provider.capacity(view, offer)
        is_new = any(f"{settings.vm_namespace}/{guest.name}" not in existing for guest in takers)
        if holders and is_new and asked + len(holders) > offered:
            namespace, name = holders[0].split("/")
            yield Finding(
                "too-few-cards",
                f"the guests ask for {_counted(asked, 'card')} "
                f"({', '.join(guest.name for guest in takers)}), and {view.place} offers {offered} "
                f"of {offer.mdev_name or offer.pci_id}, with {len(holders)} held by "
                f"{', '.join(dict.fromkeys(holders))}, which no host declares",
                "A new name or vm_namespace makes a new guest on a new disk. To go on with the old "
                "guest, set its name and vm_namespace back. To free its card: "
                f"`virtctl stop -n {namespace} {name}`.",
            )


def _asks_for(view: View, guest: Guest, offer: Offer) -> bool:
    try:
        return bool(guest.gpus) and offer_for(view, guest) == offer
    except Refusal:
        return False  # `guests_fit` reports a guest whose model is unclear


def _undeclared_machines(cluster: ClusterState, declared: Collection[str]) -> list[Object]:
    return [vm for vm in cluster.vms if is_ours(vm) and full_name(vm) not in declared]


def _disks(vm: Object) -> list[str]:
    return [f"{vm['metadata']['namespace']}/{name}" for name in volumes_of(vm) if name]


def _described(vm: Object) -> str:
    cards = devices_asked(dig(vm, "spec", "template", "spec"), ["gpus"])
    kinds = f" ({', '.join(dict.fromkeys(cards))})" if cards else ""
    state = dig(vm, "status", "printableStatus", default="new")
    disks = ", ".join(_disks(vm)) or "none"
    return f"{state}; disks: {disks}; {_counted(len(cards), 'card')}{kinds}"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
