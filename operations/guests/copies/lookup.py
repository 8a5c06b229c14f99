"""Finds a guest's volumes, and the one host of a run that is to act on them."""

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.guests.check_name_conflicts import foreign_machine
from pyinfra_kubevirt.guests.copies.storage import ByName, GuestStorage
from pyinfra_kubevirt.guests.copies.unfinished import require_finished, require_installed
from pyinfra_kubevirt.kube.client import concurrently
from pyinfra_kubevirt.objects import Object, Ref
from pyinfra_kubevirt.objects.labels import CDI_API, KUBEVIRT_API, is_ours
from pyinfra_kubevirt.operations.guests.named import require_machine
from pyinfra_kubevirt.operations.guests.placement import guests_here
from pyinfra_kubevirt.runtime import Session
from pyinfra_kubevirt.runtime.pyinfra_internals.hosts import current_operation
from pyinfra_kubevirt.settings.guests import Guest

_KINDS = {
    "nodes": ("v1", "Node"),
    "machines": (KUBEVIRT_API, "VirtualMachine"),
    "instances": (KUBEVIRT_API, "VirtualMachineInstance"),
    "data_volumes": (CDI_API, "DataVolume"),
    "claims": ("v1", "PersistentVolumeClaim"),
    "persistent_volumes": ("v1", "PersistentVolume"),
}


def read_storage(session: Session, name: str) -> GuestStorage:
    """Read what the cluster has of a guest now. Refuses someone else's VM of that name."""
    client, namespace = session.cluster, session.settings.vm_namespace

    def by_name(kind: tuple[str, str]) -> ByName:
        return {Ref.of(each).name: each for each in client.list(*kind, namespace)}

    found = dict(zip(_KINDS, concurrently(by_name, _KINDS.values()), strict=True))
    storage = GuestStorage(name=name, namespace=namespace, **found)
    if storage.vm and not is_ours(storage.vm):
        raise Refusal(foreign_machine(storage.vm))
    return storage


def whole_machine(session: Session, storage: GuestStorage) -> Object:
    """Return the guest's VM. Refuses if there is none, or an action left it half changed."""
    if storage.vm is None:
        require_machine(session.cluster, storage.ref)
        return whole_machine(session, read_storage(session, storage.name))
    require_finished(storage.vm)
    require_installed(storage.vm)
    return storage.vm


def declared(session: Session, name: str) -> Guest | None:
    return next((guest for guest in session.settings.declared_guests if guest.name == name), None)


def acts_on(session: Session, *names: str) -> bool:
    """Tell whether this host acts on a guest, which may have any of these names.

    The choice is made once, since the action itself changes what it rests on.
    """
    roster = session.roster
    if len(roster.hosts) == 1:
        return True
    with roster.placing:
        turn = roster.turn(f"{current_operation(session.host)} {names}")
        turn.doer = turn.doer or _home(session, names).host
    return turn.doer is session.host


def _home(session: Session, names: tuple[str, ...]) -> Session:
    """Return the host that has the guest's disk, or else the one that site would give it."""
    peers = session.peers
    if nodes := [node for name in names if (node := read_storage(session, name).node)]:
        return next((peer for peer in peers if nodes[0] in peer.node_names), peers[0])
    declaring = [peer for peer in peers if declared(peer, names[0])]
    placed = [p for p in declaring if any(guest.name == names[0] for guest in guests_here(p))]
    return [*placed, *declaring, *peers][0]
