"""Brings a guest back from a backup, on its own host or on a new one."""

from collections.abc import Generator
from shlex import quote

from pyinfra_kubevirt.guests.copies.backups import Backup, newest, with_id
from pyinfra_kubevirt.guests.copies.manifest import DISKS, FILE, Manifest
from pyinfra_kubevirt.guests.copies.names import require_confirmed
from pyinfra_kubevirt.guests.copies.storage import GuestStorage
from pyinfra_kubevirt.operations.disks import placeholders
from pyinfra_kubevirt.operations.guests.copies import attach
from pyinfra_kubevirt.operations.guests.copies.lookup import read_storage
from pyinfra_kubevirt.operations.guests.copies.put_back import (
    attach_what_waits,
    plan_put_back,
    put_back,
    say_what_is_next,
)
from pyinfra_kubevirt.operations.guests.copies.repository import install_restic, repository_of
from pyinfra_kubevirt.operations.guests.copies.store import Store
from pyinfra_kubevirt.remote.restic import READ_ONLY, Repository
from pyinfra_kubevirt.runtime import Change, Session, Steps


def restore_guest(session: Session, name: str, backup_id: str | None, confirm: str | None) -> Steps:
    repository, storage = repository_of(session), read_storage(session, name)
    yield from install_restic(session, repository, f"restore guest {name} from {repository}")
    backups = repository.existing_backups()
    if backup_id:
        backup = with_id(backups, backup_id)
    else:
        backup = newest(backups, f"{storage.namespace}/{name}", session.node_name)
    manifest = yield from bring_back(session, repository, storage, backup, confirm)
    say_what_is_next(session, storage, manifest)


def bring_back(
    session: Session,
    repository: Repository,
    storage: GuestStorage,
    backup: Backup,
    confirm: str | None,
) -> Generator[Change, None, Manifest]:
    name, source = storage.name, f"backup {backup.short_id}"
    script = f"restic dump {READ_ONLY} {quote(backup.id)} /{FILE}"
    manifest = Manifest.parse(repository.run(script, doing=f"reading {source}"), source)
    only_attaches = storage.vm is None and attach.waiting_for(session, storage.ref, source)
    yield from attach_what_waits(session, storage)
    if not only_attaches:
        storage = read_storage(session, name)
        plan = plan_put_back(session, storage, manifest, source)
        if storage.vm or plan.destinations.overwritten:
            require_confirmed(name, confirm, f"replace the disks of guest {name} with {backup}")
        plan.store.require_room(manifest.allocated)
        yield Change(f"{plan}\n    This is {backup}")
        with plan.store.workspace():
            with plan.store.filling(f"reading and verifying {source}", manifest.allocated):
                _fetch(repository, backup, manifest, plan.store)
            folders = [volume.folder for volume in plan.destinations.overwritten]
            if blocked := placeholders.among(session, folders):
                # This can take minutes, and the placeholders are to stay for as long as they can.
                plan.store.flush()
                placeholders.remove(session, blocked)
            put_back(session, plan, "restore", arguments_of(name, backup))
    return manifest


def arguments_of(name: str, backup: Backup | None) -> str:
    """Return the arguments of the `guest restore` that gives the guest this backup."""
    return f"{name} {f'--from {backup.short_id} ' if backup else ''}--confirm {name}"


def _fetch(repository: Repository, backup: Backup, manifest: Manifest, store: Store) -> None:
    """Fill the workspace from a backup. restic checks each piece that it reads against its hash."""
    whole = quote(backup.id)
    # With no lock, a repository that is mounted read-only serves too.
    lines = [
        f"cd {quote(store.copy)}",
        f"restic restore {READ_ONLY} -q --verify --exclude /{DISKS} --target . {whole} >/dev/null",
        f"mkdir -p {DISKS}",
    ]
    # `restic restore --sparse` writes the zeros within its pieces, so it can need far more room.
    for disk in manifest.disks:
        lines += [
            f"{{ restic dump {READ_ONLY} {whole} /{disk.path} && : >../dumped; }} |",
            # Not cp, which finds holes within each read: a pipe's reads end in mid-block.
            f"  dd ibs=1M obs=4K conv=sparse status=none of={disk.path}",
            "[ -e ../dumped ]; rm ../dumped",
            f"chown {disk.file.owner} {disk.path}; chmod {disk.file.mode} {disk.path}",
        ]
    repository.run("\n".join(lines), doing=f"reading backup {backup.short_id}")
