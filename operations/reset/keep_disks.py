"""Before a reset: frees a node's disks from its cluster, so that they outlive it."""

from collections.abc import Iterable
from posixpath import basename
from shlex import quote

from pyinfra_kubevirt.addons.patches import LOCAL_PATH_CLASS
from pyinfra_kubevirt.cluster.kubeadm import ETCD_DATA
from pyinfra_kubevirt.disks import kept, volume_folders, volumes
from pyinfra_kubevirt.disks.kept import POLICY, Disk
from pyinfra_kubevirt.facts.images import VolumeFolders
from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.guests.check_undeclared import declared_names
from pyinfra_kubevirt.guests.on_node import GuestsOnNode
from pyinfra_kubevirt.host import paths
from pyinfra_kubevirt.objects import Ref, dig
from pyinfra_kubevirt.objects.cluster import full_name
from pyinfra_kubevirt.objects.labels import CDI_API, KUBEVIRT_API
from pyinfra_kubevirt.operations.cluster.node import node_state
from pyinfra_kubevirt.operations.common import files
from pyinfra_kubevirt.operations.disks import kept as kept_steps
from pyinfra_kubevirt.operations.disks import record
from pyinfra_kubevirt.operations.disks.kept import listing
from pyinfra_kubevirt.operations.reset.leave_cluster import (
    api_if_up,
    delete_all,
    has_our_cluster,
    unless_broken,
)
from pyinfra_kubevirt.runtime import Change, Session, Steps, step


@step
def secure_disks(session: Session) -> Steps:
    """Record and retain the node's disks, then delete its guests and their claims.

    This is one step, so that no guest is ever deleted before its volumes are safe.
    """
    if not has_our_cluster(session):
        return
    earlier = kept_steps.on_host(session)
    if (client := api_if_up(session)) is None:
        yield from _by_folder(session, earlier)
        return
    found = _guests_on_node(session)
    machines, half_made = found.our_machines, found.half_made
    disks = [*earlier, *kept.unrecorded(earlier, kept.with_notes_of(machines, found.disks))]
    names = {disk.volume_name for disk in disks}
    theirs = [pv for pv in found.at_stake if Ref.of(pv).name not in names]
    exposed = [pv for pv in theirs if pv["spec"][POLICY] != "Retain"]
    released = [pv for pv in found.volumes if Ref.of(pv).name in names]
    others = [f"{Ref.of(pv).name}: {kept.whereabouts(pv['spec'])}" for pv in theirs]
    others += _other_folders(session, [*names, *(Ref.of(pv).name for pv in theirs)])
    if not (machines or released or exposed or half_made):
        _say_left_alone(session, others)
        return
    parts = {
        f"delete these guests:{listing(map(full_name, machines))}": machines,
        f"{_fate(session)}:{listing(found.disks)}": found.disks or released,
        f"delete these unfinished volumes:{listing(map(full_name, half_made))}": half_made,
        f"leave the data of these other volumes where it is:{listing(others)}": others,
    }
    yield Change("\nand ".join(text for text, subjects in parts.items() if subjects))
    kept_steps.save(session, disks)
    for volume in [*released, *exposed]:
        client.patch(Ref.of(volume), {"spec": {POLICY: "Retain"}})
    in_cluster = {Ref.of(pv).name for pv in released}
    with unless_broken(session, "deleting the guests and their claims"):
        delete_all(session, list(map(Ref.of, machines)))
        for ref in map(Ref.of, half_made):
            delete_all(session, [ref, volumes.claim_of(ref)])
        for disk in (each for each in disks if each.volume_name in in_cluster):
            # A later guest may have taken the name, for a volume of its own.
            if dig(client.get(disk.claim_ref), "spec", "volumeName") == disk.volume_name:
                delete_all(session, [volumes.volume_ref(disk.namespace, disk.name), disk.claim_ref])
            delete_all(session, [disk.volume_ref])


def _by_folder(session: Session, earlier: list[Disk]) -> Steps:
    if not node_state(session).cluster.present:
        # An interrupted reset has already recorded every complete disk. Do not replace that with a
        # guess from the folders.
        return
    settings, recorded = session.settings, record.recorded(session)
    if (settings.has_guests or recorded) and settings.volume_class not in (None, LOCAL_PATH_CLASS):
        unknown = Finding(
            "disks-unknown",
            f"the cluster is away, and only it knows which volume of {settings.volume_class} is "
            "which guest's disk or TPM state",
            "Bring the cluster back. Or add disks-unknown to waived_findings: the data then stays "
            "where it is, and no install attaches it.",
        )
        session.judge([unknown])
    folders = session.fact(VolumeFolders, paths.LOCAL_PATH)
    stored = _stored_serials(session)
    presumed = volume_folders.presumed_ours(folders, declared_names([settings]), stored)
    ours = presumed if recorded is None else recorded
    entry = files.read_record(session).cluster
    bound, notes = (entry.volumes, entry.notes) if entry else ({}, {})
    seen = list(volume_folders.disks_in(folders, ours, session.node_name, bound))
    _say_left_alone(session, _other_folders(session, (d.volume_name for d in [*earlier, *seen])))
    if new := kept.unrecorded(earlier, seen):
        unverified = Finding(
            "disks-unverified",
            "the cluster is away, so disks are known only by their folders; a disk may "
            "be half-made",
            "If a guest does not boot from its disk later, copy its folder before stage 14 "
            f"replaces it. {paths.KEPT_DISKS} lists them.",
            Severity.WARNING,
        )
        session.judge([unverified])
        yield Change(f"{_fate(session)}, found with the cluster away:{listing(new)}")
        noted = kept.with_recorded_notes(notes, kept.with_serials_from(stored, new))
        kept_steps.save(session, [*earlier, *noted])


def _other_folders(session: Session, listed: Iterable[str]) -> list[str]:
    """Return the provisioners' folders on the host, less those of the volumes `listed`."""
    parents = (paths.LOCAL_PATH, f"{session.settings.storage_hostpath_folder}/csi")
    found = (f"{each}/{name}" for each in parents for name in session.fact(VolumeFolders, each))
    volume_names = set(listed)
    return [path for path in found if basename(path).partition("_")[0] not in volume_names]


def _say_left_alone(session: Session, others: list[str]) -> None:
    if others:
        heading = "The data of these other volumes stays where it is, and no install attaches it"
        session.log(f"{heading}:{listing(others)}")


def _stored_serials(session: Session) -> str:
    """Reads the guests' serials out of etcd's file. A worker has no such file."""
    search = f"LC_ALL=C grep -aoE {quote(kept.STORED_SERIAL)} {ETCD_DATA}/snap/db | sort -u"
    return session.shell.attempt(search).stdout


def _fate(session: Session) -> str:
    is_asked = session.host.name in session.settings.confirm_delete_disks
    return "DELETE these disks at the end" if is_asked else "keep these disks"


def _guests_on_node(session: Session) -> GuestsOnNode:
    client = session.cluster
    return GuestsOnNode(
        node=session.node_name,
        is_worker=session.is_worker,
        nodes=client.list("v1", "Node"),
        volumes=client.list("v1", "PersistentVolume"),
        claims=client.list("v1", "PersistentVolumeClaim"),
        data_volumes=client.list(CDI_API, "DataVolume"),
        machines=client.list(KUBEVIRT_API, "VirtualMachine"),
    )
