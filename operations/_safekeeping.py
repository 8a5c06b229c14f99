"""Before a reset: frees a node's disks from its cluster, so that they outlive it."""

from collections.abc import Iterator

from pyinfra_kubevirt.cluster_state import full_name, volume_node
from pyinfra_kubevirt.facts.images import VolumeFolders
from pyinfra_kubevirt.hostplan import kept, paths
from pyinfra_kubevirt.hostplan.kept import POLICY, STATE_OF, Disk
from pyinfra_kubevirt.manifests import volumes
from pyinfra_kubevirt.manifests.common import is_ours
from pyinfra_kubevirt.manifests.guest import API, volumes_of
from pyinfra_kubevirt.objects import Object, Ref, dig
from pyinfra_kubevirt.operations import _kept
from pyinfra_kubevirt.operations._retire import api_if_up, delete_all, has_our_cluster
from pyinfra_kubevirt.runtime import Change, Session, Steps, step


@step
def disks_secured(session: Session) -> Steps:
    """One step, so that no guest is ever deleted before its volumes are safe from that."""
    if not has_our_cluster(session):
        return
    earlier, node = _kept.on_host(session), session.node_name
    if (client := api_if_up(session)) is None:
        folders = session.fact(VolumeFolders, paths.LOCAL_PATH)
        if new := _not_among(earlier, list(kept.in_folders(folders, session.settings, node))):
            yield Change(f"{_fate(session)}, found with the cluster away:{_kept.listing(new)}")
            _kept.save(session, [*earlier, *new])
        return
    every = client.list("v1", "PersistentVolume")
    ours = _our_volumes(session)
    machines = [vm for vm in client.list(API, "VirtualMachine") if _uses_one_of(ours, vm)]
    disks = list(_our_disks(session, every, ours, machines))
    names = {disk.volume_name for disk in [*earlier, *disks]}
    theirs = [pv for pv in every if Ref.of(pv).name not in names and _is_on(session, pv)]
    exposed = [pv for pv in theirs if pv["spec"][POLICY] != "Retain"]
    released = [pv for pv in every if Ref.of(pv).name in names]
    if not (machines or released or exposed):
        return
    others = (f"{Ref.of(pv).name}: {kept.whereabouts(pv['spec'])}" for pv in theirs)
    parts = {
        f"delete these guests:{_kept.listing(map(full_name, machines))}": machines,
        f"{_fate(session)}:{_kept.listing(disks)}": disks or released,
        f"leave the data of these other volumes where it is:{_kept.listing(others)}": theirs,
    }
    yield Change("\nand ".join(text for text, subjects in parts.items() if subjects))
    disks = [*earlier, *_not_among(earlier, disks)]
    _kept.save(session, disks)
    for volume in [*released, *exposed]:
        client.patch(Ref.of(volume), {"spec": {POLICY: "Retain"}})
    delete_all(session, list(map(Ref.of, machines)))
    in_cluster = {Ref.of(pv).name for pv in released}
    for disk in (each for each in disks if each.volume_name in in_cluster):
        # A later guest may have taken the name, for a volume of its own.
        if dig(client.get(disk.claim_ref), "spec", "volumeName") == disk.volume_name:
            delete_all(session, [volumes.volume_ref(disk.namespace, disk.name), disk.claim_ref])
        delete_all(session, [disk.volume_ref])


def _fate(session: Session) -> str:
    is_asked = session.host.name in session.settings.confirm_delete_disks
    return "DELETE these disks at the end" if is_asked else "keep these disks"


def _not_among(earlier: list[Disk], disks: list[Disk]) -> list[Disk]:
    known = {disk.volume_name for disk in earlier}
    return [disk for disk in disks if disk.volume_name not in known]


def _our_volumes(session: Session) -> dict[str, Object]:
    """This node's DataVolumes. The control plane answers for those of nodes that are gone."""
    client, node = session.cluster, session.node_name
    nodes = {Ref.of(each).name for each in client.list("v1", "Node")}
    return {
        full_name(each): each
        for each in client.list(volumes.API, "DataVolume")
        if is_ours(each)
        if volume_node(each) == node or not (session.is_worker or volume_node(each) in nodes)
    }


def _uses_one_of(ours: dict[str, Object], vm: Object) -> bool:
    names = {f"{Ref.of(vm).namespace}/{name}" for name in volumes_of(vm)}
    return is_ours(vm) and bool(names & ours.keys())


def _our_disks(
    session: Session, every: list[Object], ours: dict[str, Object], machines: list[Object]
) -> Iterator[Disk]:
    guests = set(map(full_name, machines))
    by_name = {Ref.of(volume).name: volume for volume in every}
    for claim in session.cluster.list("v1", "PersistentVolumeClaim"):
        data_volume = ours.get(full_name(claim))
        guest = f"{Ref.of(claim).namespace}/{dig(claim, 'metadata', 'labels', STATE_OF)}"
        volume = by_name.get(dig(claim, "spec", "volumeName"))
        # Half an import must not come back as a whole one.
        if volume and (volumes.is_complete(data_volume) or guest in guests):
            yield Disk.of(volume, claim, data_volume, session.node_name)


def _is_on(session: Session, volume: Object) -> bool:
    terms = dig(volume, "spec", "nodeAffinity", "required", "nodeSelectorTerms", default=[])
    rules = [rule for term in terms for group in term.values() for rule in group]
    is_here = any(session.node_name in rule.get("values", ()) for rule in rules)
    return is_here or not (rules or session.is_worker)
