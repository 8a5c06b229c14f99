"""Removes a guest's VM, Services and Secrets. Its disks stay unless they are to be deleted too."""

from pyinfra_kubevirt.disks import guest_identity, volumes
from pyinfra_kubevirt.disks.vm_volumes import volumes_of
from pyinfra_kubevirt.findings import Finding, Refusal, Severity
from pyinfra_kubevirt.guests.copies.storage import GuestStorage
from pyinfra_kubevirt.guests.copies.unfinished import require_finished
from pyinfra_kubevirt.guests.vm import GUEST_LABEL, instance_of
from pyinfra_kubevirt.kube.wait import wait_gone
from pyinfra_kubevirt.objects import Object, Ref, dig
from pyinfra_kubevirt.objects.labels import is_ours
from pyinfra_kubevirt.operations.disks import record
from pyinfra_kubevirt.operations.disks.kept import listing
from pyinfra_kubevirt.operations.disks.volumes import discard
from pyinfra_kubevirt.operations.guests import power
from pyinfra_kubevirt.operations.guests.copies import downtime
from pyinfra_kubevirt.operations.guests.copies.lookup import read_storage
from pyinfra_kubevirt.operations.guests.copies.put_back import attach_what_waits
from pyinfra_kubevirt.operations.guests.copies.snapshots import manifest_texts
from pyinfra_kubevirt.operations.guests.copies.store import Store
from pyinfra_kubevirt.operations.guests.switch import report_shutdown, require_unpaused
from pyinfra_kubevirt.operations.guests.undeclared import declared_in_cluster
from pyinfra_kubevirt.runtime import Change, Session, Steps


def remove_guest(session: Session, name: str, *, delete_disks: bool) -> Steps:
    storage = read_storage(session, name)
    # The note that keeps half-changed disks from booting would go with the VM.
    require_finished(storage.vm, unless=("rollback", "restore") if delete_disks else ())
    if delete_disks and session.sees_host:
        yield from attach_what_waits(session, storage)
        storage = read_storage(session, name)
    objects = [*[storage.ref] * bool(storage.vm), *_services_and_secrets(session, storage)]
    data = [*storage.own_claims, *(Ref.of(claim).name for claim in storage.state_claims)]
    has_store = session.sees_host and (storage.parent_folder is not None or not data)
    labels = manifest_texts(session, storage) if delete_disks and has_store else {}
    data += [f"snapshot {label}" for label in labels]
    theirs = [c for c in volumes_of(storage.vm or {}) if c and c not in storage.own_claims]
    if not (objects or (delete_disks and data)):
        kept = f"; --delete-disks would delete {', '.join(data)}" if data else ", and no disk"
        session.log(f"Guest {name} has no VM{kept}")
        return
    if delete_disks and (users := storage.other_users(storage.system_claim)):
        raise Refusal.of(
            "disk-shared",
            f"{storage.system_claim} is attached to {', '.join(users)}, so it would stay while "
            "the TPM that may unlock it is deleted",
            "Detach it from that VM first, or leave out --delete-disks.",
        )
    require_unpaused(session, storage.ref, storage.vmi)
    _warn_if_declared(session, storage)
    parts = {
        f"shut down guest {name}": not downtime.is_off(storage),
        f"delete:{listing(objects)}": objects,
        f"{'DELETE for good' if delete_disks else 'keep'}:{listing(data)}": data,
        f"leave these volumes, which are not the guest's own:{listing(theirs)}": theirs,
    }
    yield Change("\nand ".join(text for text, subjects in parts.items() if subjects))
    if storage.vm:
        report_shutdown(session, power.stop_for_good(session.cluster_handle, storage.ref))
    if delete_disks and has_store:
        # A killed backup or snapshot may have left a copy of the disks there.
        Store.of(session, storage).clear()
    if labels:
        store = Store.of(session, storage)
        store.discard(store.snapshots_of(storage.ref))
    dismantle(session, read_storage(session, name), delete_disks=delete_disks)
    record.refresh(session)


def dismantle(session: Session, storage: GuestStorage, *, delete_disks: bool) -> None:
    """Delete the objects of a guest that is off. The VM goes last, so a rerun still finds it."""
    client, timeout = session.cluster, session.settings.wait_timeout
    if storage.vm:
        _release_volumes(session, storage, storage.vm)
    for ref in _services_and_secrets(session, storage):
        client.delete(ref)
    if delete_disks:
        if storage.vmi:
            # An instance that has ended keeps its pod, and the pod keeps the claims.
            client.delete(instance_of(storage.ref))
        states = list(map(Ref.of, storage.state_claims))
        for claim in storage.own_claims:
            discard(session, volumes.volume_ref(storage.namespace, claim))
        for state in states:
            client.delete(state)
        wait_gone(client, states, timeout=timeout)
    client.delete(storage.ref)
    wait_gone(client, [storage.ref], timeout=timeout)


def _release_volumes(session: Session, storage: GuestStorage, vm: Object) -> None:
    """Cut the ties by which volumes would be deleted with the VM, and note its identity."""
    client = session.cluster
    if vm["spec"].get("dataVolumeTemplates"):
        # Or KubeVirt would take these volumes back at once.
        client.patch(storage.ref, {"spec": {"dataVolumeTemplates": None}})
    for volume in (*storage.data_volumes.values(), *storage.claims.values()):
        owners = dig(volume, "metadata", "ownerReferences", default=[])
        others = [each for each in owners if each["uid"] != vm["metadata"]["uid"]]
        if others != owners:
            client.patch(Ref.of(volume), {"metadata": {"ownerReferences": others or None}})
    if (disk := storage.system_claim) in storage.data_volumes and storage.is_own(disk):
        notes = guest_identity.parting_notes(vm) | {guest_identity.SYSTEM_DISK: disk}
        client.patch(Ref.of(storage.data_volumes[disk]), {"metadata": {"annotations": notes}})


def _services_and_secrets(session: Session, storage: GuestStorage) -> list[Ref]:
    client, name = session.cluster, storage.name
    services = [
        each
        for each in client.list("v1", "Service", storage.namespace)
        if dig(each, "spec", "selector", GUEST_LABEL) == name
    ]
    secrets = (
        client.get(Ref("v1", "Secret", f"{name}-{suffix}", storage.namespace))
        for suffix in ("cloud-init", "sysprep")
    )
    return [Ref.of(each) for each in (*services, *secrets) if each and is_ours(each)]


def _warn_if_declared(session: Session, storage: GuestStorage) -> None:
    if f"{storage.namespace}/{storage.name}" in declared_in_cluster(session):
        finding = Finding(
            "guest-still-declared",
            f"the inventory declares guest {storage.name}, so the next run of site makes it again",
            "Take the guest out of the inventory.",
            Severity.WARNING,
        )
        session.judge([finding])
