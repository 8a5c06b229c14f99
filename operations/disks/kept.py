"""The disks that a reset has kept on a host: attaching them again, or deleting them."""

from collections.abc import Iterable
from shlex import quote

from pyinfra_kubevirt.disks import kept
from pyinfra_kubevirt.disks.kept import POLICY, Disk
from pyinfra_kubevirt.disks.volumes import GOLDEN_PREFIX
from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.host import paths
from pyinfra_kubevirt.kube.client import concurrently
from pyinfra_kubevirt.kube.wait import wait_ready
from pyinfra_kubevirt.objects import Object, Ref, dig
from pyinfra_kubevirt.objects.labels import namespace
from pyinfra_kubevirt.operations.common import files
from pyinfra_kubevirt.operations.disks import record
from pyinfra_kubevirt.runtime import Change, Session, Steps, step

DETACHED = "disks-detached"


def on_host(session: Session) -> list[Disk]:
    if not session.settings.builds_cluster:
        return []
    return kept.parse(files.current(session, paths.KEPT_DISKS))


def save(session: Session, disks: Iterable[Disk]) -> None:
    files.store(session, paths.KEPT_DISKS, kept.dump(disks))


def listing(disks: Iterable[object]) -> str:
    return "".join(f"\n    {disk}" for disk in disks)


def planned_volumes(session: Session) -> list[Object]:
    """Return the DataVolumes of the kept disks that this preview has said it would attach."""
    disks = _attachable(session) if session.is_planned(DETACHED) else []
    volumes = filter(None, (disk.data_volume(session.node_name) for disk in disks))
    return [volume | {"status": {"phase": "Succeeded"}} for volume in volumes]


@step
def attach_all(session: Session) -> Steps:
    disks, free = on_host(session), _attachable(session)
    left = [disk for disk in disks if disk not in free]
    if left:
        problem = (
            "these kept disks are gone, or their guest has another disk or TPM state by now:"
            f"{listing(left)}"
        )
        remedy = (
            "Neither disk is touched. To boot a kept one beside the present one, declare a guest "
            "of another name whose image_remote_path is the disk.img in that folder. "
            f"To forget one, take it out of {paths.KEPT_DISKS}."
        )
        session.judge([Finding("disk-left-detached", problem, remedy, Severity.WARNING)])
    if free:
        session.plan(DETACHED)
        yield Change(f"attach the disks that a reset kept:{listing(free)}")
        guests_own = (d for d in free if d.size and not d.name.startswith(GOLDEN_PREFIX))
        record.add(session, (disk.claim_ref for disk in guests_own))
        for home in map(namespace, dict.fromkeys(disk.namespace for disk in free)):
            if session.cluster.get(Ref.of(home)) is None:
                session.cluster.apply(home)
        concurrently(lambda disk: attach(session, disk), free)
        record.refresh(session)
        save(session, left)


@step
def delete_if_confirmed(session: Session) -> Steps:
    """Delete the kept disks if `confirm_delete_disks` names the host. Log where the rest are."""
    disks = on_host(session)
    is_asked = session.host.name in session.settings.confirm_delete_disks
    doomed = [disk for disk in disks if disk.folder and is_asked]
    if doomed:
        yield Change(f"DELETE for good:{listing(doomed)}")
        folders = " ".join(quote(str(disk.folder)) for disk in doomed)
        session.shell.run(f"rm -rf --one-file-system {folders}", doing="deleting the disks")
        save(session, (disk for disk in disks if disk not in doomed))
    if left := [disk for disk in disks if disk not in doomed]:
        session.log(f"Kept, for a later install to attach:{listing(left)}")


def _attachable(session: Session) -> list[Disk]:
    """Return the kept disks that can be attached again, leaving out any whose folder is gone."""
    disks = [
        disk
        for disk in on_host(session)
        if not disk.folder or session.shell.attempt(f"test -d {quote(disk.folder)}").ok
    ]
    claims = session.objects.list("v1", "PersistentVolumeClaim") if disks else []
    return kept.attachable(disks, claims)


def attach(session: Session, disk: Disk) -> None:
    """Make the volume, the claim and the DataVolume that lead to a disk's folder."""
    client, node = session.cluster, session.node_name
    timeout = session.settings.wait_timeout
    data_volume = disk.data_volume(node)
    _cut_old_ties(session, disk)
    # In this order, so that CDI finds the claim and makes none of its own.
    for wanted in filter(None, (disk.volume(node), disk.claim(), data_volume)):
        if client.get(Ref.of(wanted)) is None:
            client.apply(wanted)
        wait_ready(client, [Ref.of(wanted)], timeout=timeout)
    client.patch(disk.volume_ref, {"spec": {POLICY: disk.volume_spec[POLICY]}})


def _cut_old_ties(session: Session, disk: Disk) -> None:
    """Detach a kept disk's volume from its deleted claim, and its claim from its old owner.

    A worker's reset that was interrupted leaves these objects in the cluster.
    """
    client = session.cluster
    claim, bound_to = (
        client.get(disk.claim_ref),
        dig(client.get(disk.volume_ref), "spec", "claimRef"),
    )
    is_for_it = bound_to and (bound_to["namespace"], bound_to["name"]) == (
        disk.namespace,
        disk.name,
    )
    if is_for_it and bound_to.get("uid") not in (None, dig(claim, "metadata", "uid")):
        # A released volume waits for the very claim that was deleted.
        client.patch(
            disk.volume_ref, {"spec": {"claimRef": {"uid": None, "resourceVersion": None}}}
        )
    if disk.state_of and dig(claim, "metadata", "ownerReferences"):
        # The claim's owner may be a guest that is still being deleted.
        client.patch(disk.claim_ref, {"metadata": {"ownerReferences": None}})
