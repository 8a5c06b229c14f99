"""Turns the parts of a copy into new volumes.

They are listed among the host's kept disks until they are attached, so that a rerun or stage 05
finishes the work after an interruption.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from shlex import join, quote

from pyinfra_kubevirt.addons.required import storage_part
from pyinfra_kubevirt.disks import kept
from pyinfra_kubevirt.disks.kept import Disk
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.guests.copies.manifest import STATE
from pyinfra_kubevirt.guests.copies.new_volumes import MADE_FOR, Place, mark
from pyinfra_kubevirt.guests.copies.storage import GuestStorage
from pyinfra_kubevirt.host import paths
from pyinfra_kubevirt.kube.client import concurrently
from pyinfra_kubevirt.objects import Ref
from pyinfra_kubevirt.objects.labels import namespace
from pyinfra_kubevirt.operations.common import files
from pyinfra_kubevirt.operations.common.converge import CDI, require
from pyinfra_kubevirt.operations.disks import kept as kept_steps
from pyinfra_kubevirt.operations.disks import record
from pyinfra_kubevirt.operations.guests.copies.store import Store
from pyinfra_kubevirt.runtime import Session


def place_for(session: Session, storage: GuestStorage) -> Place:
    """Return where the guest's new volumes would go. Refuses storage that is not local-path."""
    require(session, CDI)
    part = storage_part(session.settings)
    classes = list(filter(part.matches, session.cluster.list(part.api_version, part.kind)))
    if not classes:
        raise Refusal(part.absent)
    return Place.on(session.node_name, classes[0], storage)


def waiting_for(session: Session, guest: Ref, origin: str = "") -> list[Disk]:
    """Return the volumes that an interrupted action filled for a guest, and did not attach."""
    wanted, is_meant = mark(guest, origin), str.__eq__ if origin else str.startswith
    return [disk for disk in _listed(session) if is_meant(disk.notes.get(MADE_FOR, ""), wanted)]


def require_no_kept_disk(session: Session, storage: GuestStorage) -> None:
    """Refuse to give a guest new disks while a reset's kept disks wait to be attached to it."""
    name = f"{storage.namespace}/{storage.name}"
    waiting = [d for d in _listed(session) if d.guest == name and MADE_FOR not in d.notes]
    if found := kept.attachable(waiting, list(storage.claims.values())):
        raise Refusal.of(
            "disk-not-ready",
            f"a reset kept a disk of guest {storage.name}, which is not attached yet: {found[0]}",
            "Run deploys/s05_minio_cdi.py first.",
        )


def move_into_folders(session: Session, store: Store, made: Mapping[str, Disk]) -> list[Disk]:
    """Move parts of the store's copy into their volumes' folders, and list those volumes."""
    if not made:
        return []
    lines = [f"cd {quote(store.copy)}"]
    for path, disk in made.items():
        folder = str(disk.folder)
        if path == STATE:
            lines.append(join(["mv", "-T", path, folder]))
        else:
            # As local-path makes it: QEMU runs as a user that the host does not know.
            lines.append(join(["mkdir", "-p", "-m", "0777", folder]))
            lines.append(join(["mv", path, f"{folder}/disk.img"]))
        lines.append(f"find {quote(folder)} \\( -type f -o -type d \\) -exec sync {{}} +")
        lines.append(f"sync {quote(folder)}/..")
    listed = kept.dump([*_listed(session), *made.values()])
    files.store(session, paths.KEPT_DISKS, listed, after="\n".join(lines))
    return list(made.values())


@contextmanager
def attaching(session: Session, disks: Sequence[Disk]) -> Iterator[None]:
    """Attach the volumes, and strike them from the host's list once the block has succeeded."""
    if disks:
        home = namespace(disks[0].namespace)
        if session.cluster.get(Ref.of(home)) is None:
            session.cluster.apply(home)
        _require_free_names(session, disks)
        record.add(session, (disk.claim_ref for disk in disks if disk.size))
        concurrently(lambda disk: kept_steps.attach(session, disk), disks)
        record.refresh(session)
    yield
    if disks:
        done = {disk.volume_name for disk in disks}
        kept_steps.save(session, (d for d in _listed(session) if d.volume_name not in done))


def attach(session: Session, disks: Sequence[Disk]) -> None:
    with attaching(session, disks):
        session.progress("the new volumes are attached")


def _require_free_names(session: Session, disks: Sequence[Disk]) -> None:
    for disk in disks:
        claim = session.cluster.get(disk.claim_ref)
        if claim and claim["spec"].get("volumeName") != disk.volume_name:
            raise Refusal.of(
                "disk-left-detached",
                f"another volume has taken the name of {disk}",
                f"Neither disk is touched. Take that entry out of {paths.KEPT_DISKS}.",
            )


def _listed(session: Session) -> list[Disk]:
    return kept.parse(files.current(session, paths.KEPT_DISKS))
