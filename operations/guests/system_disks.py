"""Gives each guest a disk of its own, copied from its golden volume, and its further disks."""

from collections.abc import Iterator

from pyinfra_kubevirt.disks import volumes
from pyinfra_kubevirt.disks.guest_identity import UUID, firmware_uuid, identity_notes
from pyinfra_kubevirt.findings import Finding, Refusal, Severity
from pyinfra_kubevirt.guests.check_changes import (
    harmful_changes,
    ignored_class,
    ignored_installer,
)
from pyinfra_kubevirt.guests.check_first_boot import (
    efi_state_of,
)
from pyinfra_kubevirt.guests.check_further_disks import disks_are_unshared, dropped_disks
from pyinfra_kubevirt.guests.copies.definition import new_identity
from pyinfra_kubevirt.guests.copies.manifest import Identity
from pyinfra_kubevirt.guests.windows.check_install import unread_keys
from pyinfra_kubevirt.guests.windows.install_state import Install, owing_install
from pyinfra_kubevirt.kube.ownership import is_set_by_us
from pyinfra_kubevirt.objects import Object, Ref, dig, merged
from pyinfra_kubevirt.operations.common.converge import CDI, KUBEVIRT, require
from pyinfra_kubevirt.operations.disks import record
from pyinfra_kubevirt.operations.disks.golden import mismatches
from pyinfra_kubevirt.operations.disks.sizes import sized_disks
from pyinfra_kubevirt.operations.disks.volumes import (
    Holdings,
    bytes_of,
    discard,
    home_node,
    require_own_names,
    room,
    wait_complete,
    worker_name,
)
from pyinfra_kubevirt.operations.guests.grow_disks import plan_growth
from pyinfra_kubevirt.operations.guests.placement import guests_here
from pyinfra_kubevirt.runtime import Change, Session, Steps, step
from pyinfra_kubevirt.settings.guests import Guest, ImageTarget

_TPM = ("spec", "template", "spec", "domain", "devices", "tpm")
_SETTLED = ("Succeeded", "WaitForFirstConsumer")


@step
def disks(session: Session) -> Steps:
    """Give each guest the disks that it lacks, on this host."""
    for part in (KUBEVIRT, CDI):
        if not session.is_planned(part.absent.code):
            require(session, part)
    held = Holdings(session, guests_here(session))
    require_own_names(session, held)
    session.judge(refused_changes(held))
    # A later step grows the disks. Planning it here refuses before the stage changes anything.
    growth = sum(plan.added for plan in plan_growth(session, held, sized_disks(session, held)))
    new: list[Object] = []
    unfinished: list[Object] = []
    ours: list[Ref] = []
    notes: dict[Ref, dict[str, str]] = {}
    for guest in held.guests:
        disk = held.ref(held.disk(guest))
        session.judge(_ignored_settings(session, held, guest))
        note = identity_notes(held.machines.get(guest.name), held.volumes.get(disk.name))
        if note and not held.foreign(disk.name):
            notes[disk] = note
        for name in held.volumes_for(guest):
            ours += [] if held.foreign(name) else [held.ref(name)]
            if held.is_to_be_made(guest, name):
                new.append(_new_volume(session, held, guest, name))
            elif dig(held.volumes[name], "status", "phase") not in _SETTLED:
                unfinished.append(held.volumes[name])
    changes = [f"note its guest's serial number, UUID and MAC address on {disk}" for disk in notes]
    if new or growth:
        session.judge(room(session, {"disks": bytes_of(new), "growth": growth}))
    if new:
        listed = (
            f"{Ref.of(each)} ({volumes.size_of(each)}){_in_place_of(held, each)}" for each in new
        )
        changes.insert(0, f"create {', '.join(listed)}")
    elif unnoted := record.lacking(session, ours):
        names = ", ".join(ref.name for ref in unnoted)
        changes.append(f"note in the host's record that this library made these volumes: {names}")
    elif record.is_outdated(session):
        changes.append("bring the host's record of our guests' volumes up to date")
    if changes:
        yield Change("\n    and ".join(changes))
        # Refresh first, or a recreated disk would stay tied to its predecessor's volume.
        record.refresh(session)
        record.add(session, ours)
        for volume in new:
            ref = Ref.of(volume)
            if ref.name in held.volumes:
                discard(session, ref)
            elif held.has_bare_claim(ref.name):
                # The claim already holds a disk, so mark it as filled or CDI would write over it.
                filled = {"annotations": {volumes.POPULATED_FOR: ref.name}}
                session.cluster.patch(volumes.claim_of(ref), {"metadata": filled})
            session.cluster.apply(volume)
        for disk, note in notes.items():
            session.cluster.patch(disk, {"metadata": {"annotations": note}})
    if not session.previewing:
        wait_complete(session, new + unfinished)
        record.refresh(session)


def _in_place_of(held: Holdings, volume: Object) -> str:
    if (name := Ref.of(volume).name) in held.volumes:
        return " after deleting the failed copy of that name"
    return " on the claim of that name" if held.has_bare_claim(name) else ""


def refused_changes(held: Holdings) -> Iterator[Finding]:
    for guest in held.guests:
        vm, disk = held.machines.get(guest.name), held.volumes.get(held.disk(guest))
        state = efi_state_of(guest, held.claims.values())
        # A TPM that someone else has added stays, so it does not count as dropped.
        keeps_tpm = vm and dig(vm, *_TPM, "persistent") and not is_set_by_us(vm, *_TPM)
        judged = guest.model_copy(update={"tpm": True}) if keeps_tpm else guest
        yield from harmful_changes(judged, vm, disk, state)
        yield from disks_are_unshared(guest, held.machines)


def _ignored_settings(session: Session, held: Holdings, guest: Guest) -> Iterator[Finding]:
    name, golden = held.disk(guest), held.golden_of_any_size(guest)
    disk, cd = held.volumes.get(name), held.volumes.get(volumes.cd_name(guest))
    yield from _drift(guest, disk, golden, worker_name(session))
    yield from ignored_installer(guest, disk, cd, golden)
    yield from unread_keys(guest, disk)
    yield from dropped_disks(guest, held.volumes, held.machines)
    yield from ignored_class(guest, held.claims.get(name), session.settings.volume_class)


def _new_volume(session: Session, held: Holdings, guest: Guest, name: str) -> Object:
    node = home_node(session)
    further = {volumes.further_name(guest.name, each.name): each for each in guest.disks}
    if disk := further.get(name):
        golden = _imported(held, guest, disk) if disk.image else None
        volume = volumes.further_volume(held.ref(name), disk, golden, node)
    else:
        system = held.ref(held.disk(guest))
        wanted = volumes.guest_volumes(guest, system, _imported(held, guest, guest), node)
        volume = next(each for each in wanted if each["metadata"]["name"] == name)
        if name == system.name and _has_lost_its_identity(held, guest):
            volume = merged(volume, {"metadata": {"annotations": new_identity().notes}})
        if name == system.name and held.install(guest) is Install.OWED:
            volume = owing_install(volume)
    return volumes.in_class(volume, session.settings.volume_class)


def _has_lost_its_identity(held: Holdings, guest: Guest) -> bool:
    """Whether a guest that once had this name has kept the identity that the name gives."""
    taken = {Identity.of(vm).uuid for vm in held.machines.values()}
    taken |= {volumes.note(each, UUID) for each in held.volumes.values()}
    return guest.name not in held.machines and firmware_uuid(held.namespace, guest.name) in taken


def _imported(held: Holdings, guest: Guest, target: ImageTarget) -> Object:
    if (golden := held.golden(target)) is None:
        raise Refusal.of(
            "golden-image-absent",
            f"{target.image} has not been imported for guest {guest.name}",
            "Run deploys/s05_minio_cdi.py.",
        )
    return golden


def _drift(
    guest: Guest, disk: Object | None, golden: Object | None, worker: str
) -> Iterator[Finding]:
    origin = dig(disk, "spec", "source", "pvc", "name")
    if golden is None:
        return
    name = golden["metadata"]["name"]
    if origin in (None, name) or volumes.differs_only_in_size(guest, disk or {}, name, worker):
        yield from mismatches(guest, golden)
    else:
        yield Finding(
            "disk-from-other-image",
            f"the disk of guest {guest.name} was copied from {origin}, but its image now "
            f"leads to {golden['metadata']['name']}",
            "The disk is left as it is. Stage 14 rebuilds it, losing what is on it.",
            Severity.WARNING,
        )
