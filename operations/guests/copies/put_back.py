"""Makes a guest what a snapshot or a backup says it was. Rollback and restore share this."""

from dataclasses import dataclass, replace
from posixpath import dirname
from shlex import join, quote

from pyinfra_kubevirt.disks import guest_identity, volumes
from pyinfra_kubevirt.findings import Refusal, Severity
from pyinfra_kubevirt.guests.copies.definition import entry_shown, with_identity
from pyinfra_kubevirt.guests.copies.destinations import Destinations, misfits
from pyinfra_kubevirt.guests.copies.manifest import STATE, Manifest, nvram_path, time_shown
from pyinfra_kubevirt.guests.copies.new_volumes import Place, new_volumes
from pyinfra_kubevirt.guests.copies.storage import GuestStorage
from pyinfra_kubevirt.guests.copies.unfinished import (
    UNFINISHED,
    note,
    require_finished,
    require_installed,
)
from pyinfra_kubevirt.kube.wait import wait_gone
from pyinfra_kubevirt.objects import Ref, dig
from pyinfra_kubevirt.operations.disks import record
from pyinfra_kubevirt.operations.disks.kept import listing
from pyinfra_kubevirt.operations.disks.sizes import note_size
from pyinfra_kubevirt.operations.guests.copies import attach, downtime
from pyinfra_kubevirt.operations.guests.copies.capture import INCOMING
from pyinfra_kubevirt.operations.guests.copies.lookup import declared, read_storage
from pyinfra_kubevirt.operations.guests.copies.store import Store
from pyinfra_kubevirt.operations.guests.switch import require_unpaused
from pyinfra_kubevirt.runtime import Change, Session, Steps

_IDENTITY_NOTES = (
    guest_identity.UUID,
    guest_identity.SERIAL,
    guest_identity.MAC,
    guest_identity.LAN_MAC,
    guest_identity.SECURE_BOOT,
)


@dataclass(frozen=True)
class PutBack:
    storage: GuestStorage
    manifest: Manifest
    source: str
    """The copy's name in messages, such as `snapshot before-update`."""
    destinations: Destinations
    place: Place | None
    store: Store

    def __str__(self) -> str:
        name, when = self.storage.name, time_shown(self.manifest.taken)
        lines = [f"put guest {name} back as in {self.source}, of {when}"]
        if doomed := [volume.name for volume in self.destinations.overwritten]:
            lines.append(f"REPLACE the data of {', '.join(doomed)}")
        new = [claim for claim, _ in self.destinations.created]
        new += ["its TPM and EFI state"] * _needs_new_state(self.manifest, self.destinations)
        lines += [f"create {', '.join(new)}"] * bool(new)
        lines += ["shut it down and start it again"] * downtime.is_meant_to_run(self.storage)
        return "\n    and ".join(lines)


def attach_what_waits(session: Session, storage: GuestStorage) -> Steps:
    """Attach the volumes that an interrupted action left for this guest."""
    if disks := attach.waiting_for(session, storage.ref):
        yield Change(f"attach the volumes that an interrupted run has filled:{listing(disks)}")
        Store(session, dirname(str(disks[0].folder))).clear()
        attach.attach(session, disks)


def plan_put_back(
    session: Session, storage: GuestStorage, manifest: Manifest, source: str
) -> PutBack:
    require_finished(storage.vm, unless=("rollback", "restore"))
    require_installed(storage.vm)
    attach.require_no_kept_disk(session, storage)
    destinations = Destinations.of(manifest, storage, session.node_name)
    session.judge(misfits(manifest, storage, destinations, source))
    require_unpaused(session, storage.ref, storage.vmi)
    place, store = None, Store.of(session, storage)
    if destinations.created or _needs_new_state(manifest, destinations):
        place = attach.place_for(session, storage)
        store = Store(session, place.parent) if storage.parent_folder is None else store
    store.clear()
    _drop_incoming(session, destinations)
    return PutBack(storage, manifest, source, destinations, place, store)


def _needs_new_state(manifest: Manifest, destinations: Destinations) -> bool:
    return manifest.has_state and destinations.state is None


def put_back(session: Session, plan: PutBack, action: str, arguments: str) -> None:
    """Give the guest the copy in the store's workspace, which must be whole by now.

    `action` and `arguments` are the command that finishes the work if this run dies.
    """
    guest, client = plan.storage.ref, session.cluster
    _require_whole(session, plan)
    rename_nvram(session, plan.store, plan.manifest.guest, guest.name)
    plan.store.flush()
    with downtime.stopped(session, plan.storage) as shutdown:
        # Its disks are about to be replaced, so it does not matter how the guest ended.
        session.judge(replace(each, severity=Severity.WARNING) for each in shutdown.findings)
        storage = read_storage(session, guest.name)
        destinations = Destinations.of(plan.manifest, storage, session.node_name)
        _bring_beside(session, plan, destinations)
        if storage.vm:
            client.patch(guest, {"metadata": {"annotations": note(action, arguments)}})
        _swap(session, destinations)
        _note_sizes(session, destinations)
        _set_identity(session, storage, plan.manifest)
        _create_volumes(session, plan, storage, destinations)
        if storage.vm:
            client.patch(guest, {"metadata": {"annotations": {UNFINISHED: None}}})
    record.refresh(session)


def say_what_is_next(session: Session, storage: GuestStorage, manifest: Manifest) -> None:
    if storage.vm:
        downtime.wait_until_as_before(session, storage)
        return
    advice = "Run deploys/site.py to make its VM"
    if declared(session, storage.name) is None:
        advice += f", after you add this to guests: {entry_shown(manifest.entry, storage.name)}"
    session.log(f"Guest {storage.name} has its disks and its identity. {advice}")


def rename_nvram(session: Session, store: Store, old: str, new: str) -> None:
    if old != new:
        before, after = (quote(f"{store.copy}/{STATE}/{nvram_path(each)}") for each in (old, new))
        script = f"[ ! -e {before} ] || mv -f {before} {after}"
        session.shell.run(script, doing="renaming the EFI variables")


def _require_whole(session: Session, plan: PutBack) -> None:
    manifest = plan.manifest
    tests = [
        f'[ "$(stat -c %s {disk.path})" = {disk.file.bytes} ] || echo {disk.path}'
        for disk in manifest.disks
    ]
    tests += [f"[ -d {STATE} ] || echo {STATE}"] * manifest.has_state
    script = "\n".join([f"cd {quote(plan.store.copy)}", *tests])
    if faulty := session.shell.read(script, doing="checking the copy").split():
        raise Refusal.of(
            "copy-incomplete",
            f"{plan.source} lacks all or part of {', '.join(faulty)}; the guest was not touched",
            "Use another snapshot or backup.",
        )


def _bring_beside(session: Session, plan: PutBack, destinations: Destinations) -> None:
    """Move each new part into its volume's folder. On another filesystem that is a copy."""
    moves = [(disk.path, volume.folder) for volume, disk in destinations.replaced]
    lines = [f"cd {quote(plan.store.copy)}"]
    if destinations.state:
        # A guest that had never started had no state, so the present state must go too.
        lines.append(f"mkdir -p {STATE}")
        moves.append((STATE, destinations.state.folder))
    for path, folder in moves:
        incoming = f"{folder}/{INCOMING}"
        # The folder may be gone, which is a reason to restore. local-path gives it this mode.
        lines.append(join(["mkdir", "-p", "-m", "0777", folder]))
        lines.append(join(["mv", "-T", path, incoming]))
        lines.append(f"find {quote(incoming)} -type f -exec sync {{}} +")
    try:
        session.shell.run("\n".join(lines), doing="moving the new disks beside the present ones")
    except Refusal:
        _drop_incoming(session, destinations)
        raise


def _drop_incoming(session: Session, destinations: Destinations) -> None:
    if destinations.overwritten and not session.previewing:
        leftovers = join(f"{volume.folder}/{INCOMING}" for volume in destinations.overwritten)
        session.shell.run(f"rm -rf {leftovers}", doing="deleting unfinished copies")


def _swap(session: Session, destinations: Destinations) -> None:
    """Replace everything in one command of renames, which goes on even if this run dies."""
    lines = [
        join(["mv", "-fT", f"{volume.folder}/{INCOMING}", volume.image])
        for volume, _ in destinations.replaced
    ]
    if destinations.state:
        lines += [
            f"cd {quote(destinations.state.folder)}",
            f"find . -mindepth 1 -maxdepth 1 ! -name {INCOMING} -exec rm -rf {{}} +",
            f"find {INCOMING} -mindepth 1 -maxdepth 1 -exec mv -t . {{}} +",
            f"rmdir {INCOMING}",
        ]
    if lines:
        lines.append(join(["sync", *(volume.folder for volume in destinations.overwritten)]))
        session.shell.run("\n".join(lines), doing="putting the new disks in place")


def _note_sizes(session: Session, destinations: Destinations) -> None:
    """Correct the size of each disk that has grown, or whose copy is from another size."""
    for volume, saved in destinations.replaced:
        if (live := volume.data_volume) is None:
            continue
        has_grown = volumes.note(live, volumes.SIZE) or volumes.SIZE in saved.notes
        if has_grown or saved.size not in (None, volumes.size_of(live)):
            note_size(session, Ref.of(live), saved.file.bytes)


def _set_identity(session: Session, storage: GuestStorage, manifest: Manifest) -> None:
    client = session.cluster
    if vm := storage.vm:
        template = with_identity(vm, manifest.identity, manifest.firmware)["spec"]["template"]
        if template != vm["spec"]["template"]:
            client.patch(storage.ref, {"spec": {"template": template}})
    if storage.system_claim in storage.data_volumes:
        notes = dict.fromkeys(_IDENTITY_NOTES) | manifest.identity_notes
        # An install that was owed to the replaced disk is not owed to this one.
        saved = next(disk for disk in manifest.disks if disk.is_system)
        notes[volumes.INSTALL] = saved.notes.get(volumes.INSTALL)
        disk = volumes.volume_ref(storage.namespace, storage.system_claim)
        client.patch(disk, {"metadata": {"annotations": notes}})


def _create_volumes(
    session: Session, plan: PutBack, storage: GuestStorage, destinations: Destinations
) -> None:
    with_state = _needs_new_state(plan.manifest, destinations)
    if not (destinations.created or with_state):
        return
    if with_state:
        # A guest that never got to start has a claim for its state, with no volume behind it.
        empty = [Ref.of(c) for c in storage.state_claims if not dig(c, "spec", "volumeName")]
        for claim in empty:
            session.cluster.delete(claim)
        wait_gone(session.cluster, empty, timeout=session.settings.wait_timeout)
    made = new_volumes(
        plan.place or attach.place_for(session, storage),
        storage.ref,
        plan.manifest,
        destinations.created,
        with_state=with_state,
        origin=plan.source,
    )
    attach.attach(session, attach.move_into_folders(session, plan.store, made))
