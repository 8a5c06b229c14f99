"""Snapshots: copies of a whole guest that stay on its host."""

from base64 import b64decode
from collections.abc import Iterator
from shlex import quote

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.guests.copies.manifest import FILE, Manifest
from pyinfra_kubevirt.guests.copies.storage import GuestStorage
from pyinfra_kubevirt.operations.guests.copies import downtime
from pyinfra_kubevirt.operations.guests.copies.capture import COPY, capture, plan_capture
from pyinfra_kubevirt.operations.guests.copies.lookup import read_storage
from pyinfra_kubevirt.operations.guests.copies.put_back import (
    attach_what_waits,
    plan_put_back,
    put_back,
    say_what_is_next,
)
from pyinfra_kubevirt.operations.guests.copies.store import Store
from pyinfra_kubevirt.runtime import Change, Session, Steps


def take_snapshot(session: Session, name: str, label: str) -> Steps:
    storage = read_storage(session, name)
    if label in manifest_texts(session, storage):
        raise Refusal.of(
            "snapshot-exists",
            f"guest {name} already has a snapshot {label}",
            "Choose another label, or use `guest delete-snapshot` first.",
        )
    plan = plan_capture(session, storage)
    yield Change(f"take snapshot {label} of guest {name}: {plan}")
    with plan.store.workspace():
        capture(session, plan)
        # The guest boots while the copy is written out.
        plan.store.flush()
        plan.store.keep_as(f"{plan.store.snapshots_of(storage.ref)}/{label}")
    downtime.wait_until_as_before(session, storage)


def roll_back(session: Session, name: str, label: str) -> Steps:
    yield from attach_what_waits(session, read_storage(session, name))
    storage, source = read_storage(session, name), f"snapshot {label}"
    manifest = Manifest.parse(_manifest_text(session, storage, label), source)
    plan = plan_put_back(session, storage, manifest, source)
    store, folder = plan.store, f"{Store.of(session, storage).snapshots_of(storage.ref)}/{label}"
    if not store.has_reflinks_from([folder]):
        store.require_room(manifest.allocated)
    yield Change(str(plan))
    with store.workspace():
        with store.filling(f"copying {source}", manifest.allocated):
            script = f"{COPY} {quote(folder)}/. {quote(store.copy)}"
            session.shell.run(script, doing=f"copying {source}")
        put_back(session, plan, "rollback", f"{name} --to {label} --confirm {name}")
    say_what_is_next(session, storage, manifest)


def delete_snapshot(session: Session, name: str, label: str) -> Steps:
    storage = read_storage(session, name)
    store = Store.of(session, storage)
    store.clear()
    _manifest_text(session, storage, label)
    yield Change(f"DELETE snapshot {label} of guest {name}")
    store.discard(f"{store.snapshots_of(storage.ref)}/{label}")


def snapshots_of(session: Session, name: str) -> Iterator[tuple[str, Manifest | None]]:
    """Yield each snapshot's label, and its manifest unless that cannot be read."""
    for label, text in manifest_texts(session, read_storage(session, name)).items():
        try:
            yield label, Manifest.parse(text, label)
        except Refusal:
            yield label, None


def manifest_texts(session: Session, storage: GuestStorage) -> dict[str, bytes]:
    """Return the manifest file of each of the guest's snapshots, by label."""
    if storage.node not in (None, session.node_name):
        storage.volume(storage.system_claim, session.node_name)
    folder = Store.of(session, storage).snapshots_of(storage.ref)
    output = session.shell.read(
        f"cd {quote(folder)} 2>/dev/null || exit 0\n"
        'for label in *; do [ -d "$label" ] || continue\n'
        f'  echo "$label/$(base64 -w0 "./$label/{FILE}" 2>/dev/null)"\ndone',
        doing="listing the snapshots",
    )
    rows = (line.partition("/") for line in output.splitlines())
    return {label: b64decode(text) for label, _, text in rows}


def _manifest_text(session: Session, storage: GuestStorage, label: str) -> bytes:
    if label not in (texts := manifest_texts(session, storage)):
        raise Refusal.of(
            "snapshot-absent",
            f"guest {storage.name} has no snapshot {label}; it has: {', '.join(texts) or 'none'}",
            "Correct the guest's name or the label.",
        )
    return texts[label]
