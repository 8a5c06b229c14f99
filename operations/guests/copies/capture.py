"""Makes a consistent copy of a whole guest in the host's store, or refuses."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from enum import Enum, auto
from shlex import join, quote

from pyinfra_kubevirt.disks import volumes
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.guests.check_devices import drives_left_out
from pyinfra_kubevirt.guests.copies import manifest as layout
from pyinfra_kubevirt.guests.copies.definition import entry_of
from pyinfra_kubevirt.guests.copies.manifest import (
    Firmware,
    Identity,
    ImageFile,
    Manifest,
    SavedDisk,
)
from pyinfra_kubevirt.guests.copies.storage import GuestStorage, Volume
from pyinfra_kubevirt.objects import Object, dig, is_true
from pyinfra_kubevirt.operations.guests import power
from pyinfra_kubevirt.operations.guests.copies import downtime
from pyinfra_kubevirt.operations.guests.copies.lookup import declared, read_storage, whole_machine
from pyinfra_kubevirt.operations.guests.copies.store import Store
from pyinfra_kubevirt.operations.guests.switch import require_unpaused
from pyinfra_kubevirt.runtime import Session
from pyinfra_kubevirt.settings.guest_values import size_shown

INCOMING = ".incoming"
"""Within a volume's folder: what is about to replace its content."""
STAMP = "-type f -printf '%p %s %T@\\n'"
"""Arguments for `find` whose output changes when a file is written to."""
# With --sparse=auto, cp keeps the holes and lets the kernel move the data.
COPY = "cp -a --reflink=auto"


class Method(Enum):
    ALREADY_OFF = auto()
    FREEZE = auto()
    SHUTDOWN = auto()


@dataclass(frozen=True)
class Capture:
    """How a guest is to be copied."""

    storage: GuestStorage
    vm: Object
    node: str
    store: Store
    disks: Mapping[str, Volume]
    state: Volume | None
    files: Mapping[str, ImageFile]
    method: Method
    links: bool = False
    """Whether the copy's disks are hard links, which hold still only while the guest is off."""

    @property
    def size(self) -> int:
        return sum(file.allocated for file in self.files.values())

    def __str__(self) -> str:
        parts = [f"{v.name} ({size_shown(self.files[n].allocated)})" for n, v in self.disks.items()]
        parts += ["its TPM and EFI state"] * bool(self.state)
        how = {
            Method.ALREADY_OFF: "while the guest is off",
            Method.FREEZE: f"while the guest is frozen for at most {downtime.THAW_SECONDS} s",
            Method.SHUTDOWN: "with the guest shut down for the local copy and started again",
        }
        return f"{', '.join(parts)}, {how[self.method]}"


def plan_capture(
    session: Session,
    storage: GuestStorage,
    *,
    may_link: bool = False,
    only_system_disk: bool = False,
) -> Capture:
    """Choose how to copy a guest, and refuse now if that cannot work.

    With `may_link`, the caller uses the copy at once and checks that it did not change meanwhile.
    """
    vm, store = whole_machine(session, storage), Store.of(session, storage)
    disks, state = storage.disks(session.node_name), storage.state(session.node_name)
    if only_system_disk:
        disks = {name: each for name, each in disks.items() if each.name == storage.system_claim}
    files = image_files(session, storage, disks)
    require_unpaused(session, storage.ref, storage.vmi)
    if (guest := declared(session, storage.name)) and guest.uses_host_hardware:
        session.judge(drives_left_out(session.host_state, guest))
    store.clear()
    folders = [volume.folder for volume in disks.values()]
    has_reflinks = store.has_reflinks_from(folders)
    if downtime.is_off(storage) and not power.is_owed_a_start(vm):
        method = Method.ALREADY_OFF
    elif has_reflinks and downtime.is_meant_to_run(storage) and _has_agent(storage):
        method = Method.FREEZE
    else:
        lack = "its guest agent does not answer" if has_reflinks else "its disks have no reflinks"
        downtime.require_consent(session, storage, f"cannot be copied while it runs: {lack}")
        method = Method.SHUTDOWN
    links = may_link and method is Method.ALREADY_OFF and not has_reflinks
    plan = Capture(storage, vm, session.node_name, store, disks, state, files, method, links)
    if not has_reflinks and not (links and share_a_filesystem(session, [store.parent, *folders])):
        store.require_room(plan.size)
    return plan


def _has_agent(storage: GuestStorage) -> bool:
    return is_true(storage.vmi, "AgentConnected") and not is_true(storage.vmi, "Paused")


def share_a_filesystem(session: Session, folders: Iterable[str]) -> bool:
    script = f"stat -c %d {join(f'{folder}/' for folder in folders)}"
    return len(set(session.shell.read(script, doing="looking at the volumes").split())) == 1


def image_files(
    session: Session, storage: GuestStorage, disks: Mapping[str, Volume]
) -> dict[str, ImageFile]:
    """Describe each disk's file. Refuse a volume that has none, such as a shared folder."""
    script = (
        f"for file in {join(volume.image for volume in disks.values())}; do\n"
        '  if [ -f "$file" ] && [ ! -L "$file" ]; then stat -c "%s %b %B %u:%g %a" "$file"\n'
        "  else echo none; fi\ndone"
    )
    lines = session.shell.read(script, doing="looking at the disks").splitlines()
    files, faults = {}, []
    for (name, volume), line in zip(disks.items(), lines, strict=True):
        if line == "none":
            faults.append(storage.unsupported(volume.name, f"has no file {volume.image}"))
            continue
        size, blocks, block_size, owner, mode = line.split()
        allocated = int(blocks) * int(block_size)
        files[name] = ImageFile(bytes=int(size), allocated=allocated, owner=owner, mode=mode)
    if faults:
        raise Refusal(*faults)
    return files


def capture(session: Session, plan: Capture) -> Manifest:
    """Fill the store's workspace. A guest that was on has been asked to start again by the end."""
    if plan.method is Method.ALREADY_OFF:
        return copy_while_off(session, plan)
    if plan.method is Method.FREEZE:
        try:
            return _copy_while_frozen(session, plan)
        except downtime.FreezeFailed as failure:
            if not session.settings.allow_guest_shutdown:
                raise
            session.log(f"Shutting down instead, since {failure.findings[0].problem}")
    with downtime.stopped(session, plan.storage) as shutdown:
        # A guest whose power was cut has not written everything to its disks.
        session.judge(shutdown.findings)
        return copy_while_off(session, plan)


def copy_while_off(session: Session, plan: Capture) -> Manifest:
    # A guest that was only just starting may have got its TPM and EFI state by now.
    state = read_storage(session, plan.storage.name).state(plan.node)
    plan = replace(plan, state=state)
    copy_disk = f'ln "$1" "$2" 2>/dev/null || {COPY} "$1" "$2"' if plan.links else f'{COPY} "$@"'
    with plan.store.filling(f"copying guest {plan.storage.name}", plan.size):
        output = session.shell.run(_script(plan, copy_disk), doing="copying the guest")
    if output.strip() != "unchanged":
        raise changed_meanwhile(plan.storage.name)
    return _described(session, plan, "off")


def changed_meanwhile(name: str) -> Refusal:
    return Refusal.of(
        "copy-inconsistent",
        f"the disks of guest {name} were written to while they were being copied",
        "Leave the guest off until the command ends, and run it again.",
    )


def _copy_while_frozen(session: Session, plan: Capture) -> Manifest:
    guest = plan.storage.ref
    script = _script(plan, f'timeout {downtime.COPY_SECONDS} cp -a --reflink=always "$@"')
    with downtime.frozen(session, guest):
        result = session.shell.attempt(f"set -e\n{script}")
    if not result.ok:
        reason = result.tail or f"the copy took more than {downtime.COPY_SECONDS} s"
        raise downtime.FreezeFailed.because(guest, reason)
    if result.stdout.strip() != "unchanged":
        raise downtime.FreezeFailed.because(guest, "it wrote to a disk or its TPM while frozen")
    # A run that died just before its shutdown has left its promise on the running guest.
    downtime.start_if_owed(session, guest)
    return _described(session, plan, "frozen")


def _script(plan: Capture, copy_disk: str) -> str:
    """Return a script that copies the guest, and prints `unchanged` if nothing wrote to it."""
    states = [f"{plan.state.folder}/."] if plan.state else []
    stamp = f"find {join([*(volume.image for volume in plan.disks.values()), *states])} {STAMP}"
    return "\n".join(
        [
            f"cd {quote(plan.store.copy)}",
            f"rm -rf {layout.DISKS} {layout.STATE}; mkdir {layout.DISKS}",
            f"copy_disk() {{ {copy_disk}; }}",
            f"before=$({stamp})",
            *(join(["copy_disk", v.image, layout.image_path(n)]) for n, v in plan.disks.items()),
            *(f"cp -a {quote(folder)} {layout.STATE}" for folder in states),
            f'[ "$before" != "$({stamp})" ] || echo unchanged',
            f"rm -rf {layout.STATE}/{INCOMING}",
        ]
    )


def _described(session: Session, plan: Capture, consistency: layout.Consistency) -> Manifest:
    """Write the copy's manifest beside it, and return it."""
    storage = plan.storage
    manifest = Manifest(
        format=1,
        guest=storage.name,
        namespace=storage.namespace,
        taken=datetime.now(UTC),
        consistency=consistency,
        identity=Identity.of(plan.vm),
        firmware=Firmware.of(plan.vm),
        disks=tuple(_saved(plan, name) for name in plan.disks),
        has_state=plan.state is not None,
        entry=entry_of(declared(session, storage.name)),
    )
    path = quote(f"{plan.store.copy}/{layout.FILE}")
    session.shell.run(f"printf %s {quote(manifest.dump())} >{path}", doing=f"writing {path}")
    return manifest


def _saved(plan: Capture, name: str) -> SavedDisk:
    volume = plan.disks[name]
    notes = dig(volume.data_volume, "metadata", "annotations", default={})
    return SavedDisk(
        name=name,
        claim=volume.name,
        is_system=volume.name == plan.storage.system_claim,
        file=plan.files[name],
        size=volumes.size_of(volume.data_volume) if volume.data_volume else None,
        capacity=volumes.size_of(volume.claim),
        labels=dig(volume.data_volume or volume.claim, "metadata", "labels", default={}),
        notes={key: text for key, text in notes.items() if key.startswith("pyinfra-kubevirt/")},
    )
