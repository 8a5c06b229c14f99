"""What a clone and a rename share: making a guest of a new name from a copy."""

from collections.abc import Mapping

from pyinfra_kubevirt.disks import guest_identity
from pyinfra_kubevirt.disks.kept import Disk
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.guests.copies.definition import (
    entry_of,
    entry_shown,
    secret_under_name,
    under_name,
)
from pyinfra_kubevirt.guests.copies.manifest import Manifest, SavedDisk
from pyinfra_kubevirt.guests.copies.new_volumes import Place, new_volumes
from pyinfra_kubevirt.guests.copies.storage import GuestStorage
from pyinfra_kubevirt.guests.vm import secrets_of
from pyinfra_kubevirt.objects import Object, Ref, merged
from pyinfra_kubevirt.objects.labels import MANAGED, is_ours
from pyinfra_kubevirt.operations.common.ownership import claimable
from pyinfra_kubevirt.operations.guests.copies import attach
from pyinfra_kubevirt.operations.guests.copies.lookup import declared
from pyinfra_kubevirt.operations.guests.copies.put_back import rename_nvram
from pyinfra_kubevirt.operations.guests.copies.snapshots import manifest_texts
from pyinfra_kubevirt.operations.guests.copies.store import Store
from pyinfra_kubevirt.runtime import Session


def require_free(
    session: Session, old: GuestStorage, new: GuestStorage, claims: Mapping[str, str]
) -> None:
    """Refuse a new name that anything has already, such as the kept disks of a removed guest."""
    attach.require_no_kept_disk(session, new)
    taken = ["a VM"] * bool(new.vm or new.vmi)
    taken += sorted({*new.own_claims, *({*new.claims, *new.data_volumes} & {*claims.values()})})
    taken += [Ref.of(claim).name for claim in new.state_claims]
    taken += [str(disk) for disk in attach.waiting_for(session, new.ref)]
    if not taken:
        taken += [f"snapshot {label}" for label in manifest_texts(session, new)]
    if taken:
        raise Refusal.of(
            "guest-name-taken",
            f"the name {new.name} is not free: it has {', '.join(taken)}",
            "Choose another name.",
        )
    claimable(session, list(_secrets(session, old, new.name).values()))


def make_volumes(
    session: Session,
    store: Store,
    place: Place,
    manifest: Manifest,
    new: Ref,
    claims: Mapping[str, str],
    origin: str,
) -> list[Disk]:
    """Turn the copy in the store into volumes for the new guest, ready to be attached."""
    rename_nvram(session, store, manifest.guest, new.name)
    disks = [(claims[disk.claim], _as_ours(disk)) for disk in manifest.disks]
    made = new_volumes(place, new, manifest, disks, with_state=manifest.has_state, origin=origin)
    session.progress("writing the new volumes to the disk")
    return attach.move_into_folders(session, store, made)


def _as_ours(disk: SavedDisk) -> SavedDisk:
    notes = {key: text for key, text in disk.notes.items() if key != guest_identity.SYSTEM_DISK}
    return disk.model_copy(
        update={"labels": disk.labels | MANAGED, "size": disk.size or disk.capacity, "notes": notes}
    )


def define(
    session: Session,
    old: GuestStorage,
    vm: Object,
    name: str,
    claims: Mapping[str, str],
    notes: Mapping[str, str],
) -> None:
    """Create a halted VM like `vm` under the new name, with copies of the old guest's Secrets."""
    client, secrets = session.cluster, _secrets(session, old, name)
    for secret in claimable(session, list(secrets.values())):
        client.apply(secret)
    names = {before: Ref.of(secret).name for before, secret in secrets.items()}
    wanted = merged(under_name(vm, name, claims, names), {"metadata": {"annotations": notes}})
    client.apply(wanted)


def copy_field_managers(session: Session, vm: Object, new: Ref) -> None:
    """Copy the VM's field managers, so that site keeps what others have added to the VM."""
    if managers := vm["metadata"].get("managedFields"):
        session.cluster.patch(new, {"metadata": {"managedFields": managers}})


def _secrets(session: Session, old: GuestStorage, name: str) -> dict[str, Object]:
    """Return a copy for the new guest of each of our Secrets that the old one boots with."""
    refs = [Ref("v1", "Secret", each, old.namespace) for each in sorted(secrets_of(old.vm))]
    return {
        Ref.of(secret).name: secret_under_name(secret, old.name, name)
        for secret in map(session.cluster.get, refs)
        if secret and is_ours(secret)
    }


def entry_for(session: Session, old: str, new: str, **changes: str | None) -> str:
    """Return the old guest's entry under the new name. A change to None drops that key."""
    entry = entry_of(declared(session, old))
    changed = {key: value for key, value in (entry | changes).items() if value is not None}
    return entry_shown(entry and changed, new)
