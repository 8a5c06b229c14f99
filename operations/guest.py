"""Everyday actions on guests."""

from collections.abc import Sequence

from pyinfra_kubevirt.guests.copies.names import (
    checked_backup_id,
    checked_guest_name,
    checked_label,
    require_confirmed,
)
from pyinfra_kubevirt.operations.guests.copies import repository, snapshots
from pyinfra_kubevirt.operations.guests.copies.backup import back_up, guests_on_host
from pyinfra_kubevirt.operations.guests.copies.clone import clone_guest
from pyinfra_kubevirt.operations.guests.copies.lookup import acts_on
from pyinfra_kubevirt.operations.guests.copies.remove import remove_guest
from pyinfra_kubevirt.operations.guests.copies.rename import rename_guest
from pyinfra_kubevirt.operations.guests.copies.restore import restore_guest
from pyinfra_kubevirt.operations.guests.named import machine_to_act_on, warn_if_site_undoes
from pyinfra_kubevirt.operations.guests.switch import (
    record_first_start,
    restart_guest,
    start_guest,
    stop_guest,
)
from pyinfra_kubevirt.operations.guests.unused_images import delete_golden_volumes
from pyinfra_kubevirt.operations.guests.windows.template import make_template
from pyinfra_kubevirt.runtime import Session, Steps, step
from pyinfra_kubevirt.runtime.step import cluster_wide

__all__ = [
    "backup",
    "clone",
    "delete_backup",
    "delete_images",
    "delete_snapshot",
    "remove",
    "rename",
    "restart",
    "restore",
    "rollback",
    "snapshot",
    "start",
    "stop",
    "template",
]


@step
def start(session: Session, guest_name: str) -> Steps:
    """Start a guest unless it runs, and wait until it does.

    + guest_name: the guest's name in the inventory

    **Example:**

    .. code:: python

        guest.start(name="Start the CAD workstation", guest_name="cad")
    """
    if vm := machine_to_act_on(session, guest_name):
        warn_if_site_undoes(session, guest_name, "running")
        yield from start_guest(session, vm)
        record_first_start(session)


@step
def stop(session: Session, guest_name: str) -> Steps:
    """Shut a guest down unless it is off, and wait until it has let go of its cards.

    + guest_name: the guest's name in the inventory
    """
    if vm := machine_to_act_on(session, guest_name):
        warn_if_site_undoes(session, guest_name, "stopped")
        yield from stop_guest(session, vm)


@step
def restart(session: Session, guest_name: str) -> Steps:
    """Shut a running guest down and start it again, so that it gets its newest definition.

    + guest_name: the guest's name in the inventory
    """
    if vm := machine_to_act_on(session, guest_name):
        yield from restart_guest(session, vm)


@step
def snapshot(session: Session, guest_name: str, label: str) -> Steps:
    """Keep a consistent copy of the whole guest on its host.

    + guest_name: the guest's name in the inventory
    + label: a name for the snapshot, which the guest's other snapshots do not have

    **Example:**

    .. code:: python

        guest.snapshot(name="Before the new driver", guest_name="cad", label="driver-570")
    """
    name, label = checked_guest_name(guest_name), checked_label(label)
    if acts_on(session, name):
        yield from snapshots.take_snapshot(session, name, label)


@step
def rollback(session: Session, guest_name: str, label: str, *, confirm: str) -> Steps:
    """Replace the guest's disks, TPM and EFI state and identity with a snapshot's.

    + guest_name: the guest's name in the inventory
    + label: the snapshot, which is kept
    + confirm: the guest's name again
    """
    name, label = checked_guest_name(guest_name), checked_label(label)
    require_confirmed(name, confirm, f"replace the disks of guest {name}")
    if acts_on(session, name):
        yield from snapshots.roll_back(session, name, label)


@step
def delete_snapshot(session: Session, guest_name: str, label: str, *, confirm: str) -> Steps:
    """Delete one of the guest's snapshots.

    + guest_name: the guest's name in the inventory
    + label: the snapshot
    + confirm: the guest's name again
    """
    name, label = checked_guest_name(guest_name), checked_label(label)
    require_confirmed(name, confirm, f"delete snapshot {label}")
    if acts_on(session, name):
        yield from snapshots.delete_snapshot(session, name, label)


@step
def backup(
    session: Session, guest_names: Sequence[str] | None = None, *, verify: bool = False
) -> Steps:
    """Store a consistent copy of each whole guest in `backup_repository`, and apply `backup_keep`.

    + guest_names: the guests, or None for every guest of this library on the host
    + verify: read each backup from the repository again, and compare it

    **Example:**

    .. code:: python

        guest.backup(name="Nightly backup", guest_names=["cad", "train"])
    """
    if guest_names is None:
        names = guests_on_host(session)
    else:
        named = dict.fromkeys(map(checked_guest_name, _several(guest_names)))
        names = [name for name in named if acts_on(session, name)]
    if names:
        yield from back_up(session, names, verify=verify)


@step
def restore(
    session: Session, guest_name: str, backup_id: str | None = None, *, confirm: str | None = None
) -> Steps:
    """Bring a guest's disks, TPM and EFI state and identity back from a backup.

    + guest_name: the guest's name in the inventory
    + backup_id: the backup, or None for the guest's newest
    + confirm: the guest's name again, which is needed if the guest has a VM or a disk
    """
    name = checked_guest_name(guest_name)
    backup_id = None if backup_id is None else checked_backup_id(backup_id)
    if acts_on(session, name):
        yield from restore_guest(session, name, backup_id, confirm)


@step
def delete_backup(session: Session, guest_name: str, backup_id: str, *, confirm: str) -> Steps:
    """Delete one of the guest's backups, and the data that only that backup holds.

    + guest_name: the name that the guest had when it was backed up
    + backup_id: the backup
    + confirm: the guest's name again
    """
    name, backup_id = checked_guest_name(guest_name), checked_backup_id(backup_id)
    require_confirmed(name, confirm, f"delete backup {backup_id}")
    if acts_on(session, name):
        yield from repository.delete_backup(session, name, backup_id)


@step
def clone(session: Session, guest_name: str, new_name: str) -> Steps:
    """Make a stopped copy of a guest, with its own MAC address, UUID, serial number and TPM.

    + guest_name: the guest's name in the inventory
    + new_name: the clone's name
    """
    name, new_name = checked_guest_name(guest_name), checked_guest_name(new_name)
    if acts_on(session, name):
        yield from clone_guest(session, name, new_name)


@step
def template(session: Session, guest_name: str, path: str | None = None) -> Steps:
    """Generalize a copy of a Windows guest's system disk into an image for other guests.

    + guest_name: the guest's name in the inventory
    + path: where on its host the image goes, by default /srv/templates/NAME.qcow2
    """
    name = checked_guest_name(guest_name)
    if acts_on(session, name):
        yield from make_template(session, name, None if path is None else str(path))


@step
def rename(session: Session, guest_name: str, new_name: str) -> Steps:
    """Give a guest another name. It keeps its disks, snapshots, TPM and identity.

    + guest_name: the guest's present name
    + new_name: the name that it gets
    """
    name, new_name = checked_guest_name(guest_name), checked_guest_name(new_name)
    if acts_on(session, name, new_name):
        yield from rename_guest(session, name, new_name)


@step
def remove(session: Session, guest_name: str, *, confirm: str, delete_disks: bool = False) -> Steps:
    """Shut a guest down, and delete its VM, Service and Secrets.

    + guest_name: the guest's name
    + confirm: the guest's name again
    + delete_disks: also delete its disks, its TPM and EFI state and its snapshots
    """
    name = checked_guest_name(guest_name)
    require_confirmed(name, confirm, f"remove guest {name}")
    if acts_on(session, name):
        yield from remove_guest(session, name, delete_disks=delete_disks is True)


@step
@cluster_wide
def delete_images(session: Session, volume_names: Sequence[str]) -> Steps:
    """Delete golden volumes. Refuses if a declared guest, a VM or a running copy uses one.

    + volume_names: the golden volumes, as `pyinfra-kubevirt guest images` lists them
    """
    yield from delete_golden_volumes(session, _several(volume_names))


def _several(names: Sequence[str]) -> Sequence[str]:
    """pyinfra's command line gives a single name as a string."""
    return [names] if isinstance(names, str) else names
