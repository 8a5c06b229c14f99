"""Further disks that the settings have dropped, or that something else is using."""

from collections.abc import Iterator, Mapping

from pyinfra_kubevirt.disks import volumes
from pyinfra_kubevirt.disks.vm_volumes import further_entry, volume_name
from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.objects import Object, Ref, dig
from pyinfra_kubevirt.objects.labels import is_ours
from pyinfra_kubevirt.settings.guests import Guest


def dropped_disks(
    guest: Guest, data_volumes: Mapping[str, Object], machines: Mapping[str, Object]
) -> Iterator[Finding]:
    """Warn of each further disk that the guest once had, unless someone has attached it by hand."""
    declared = {disk.name for disk in guest.disks}
    for name, volume in data_volumes.items():
        owner, disk = volumes.further_disk_of(name) or ("", "")
        if owner != guest.name or disk in declared or not is_ours(volume):
            continue
        if _other_uses(guest, disk, machines):
            continue
        ref = Ref.of(volume)
        yield Finding(
            "disk-detached",
            f"the disks of guest {guest.name} no longer list {disk}, so the guest starts without "
            f"it; its data is kept in {ref} ({volumes.present_size(volume)})",
            f"To attach it again, list a disk named {disk}. To erase it, once the guest has been "
            f"restarted or stopped: kubectl -n {ref.namespace} delete dv {ref.name}",
            Severity.WARNING,
        )


def disks_are_unshared(guest: Guest, machines: Mapping[str, Object]) -> Iterator[Finding]:
    """Refuse to attach a disk a second time, since two writers would ruin its filesystem."""
    for disk in guest.disks:
        name = volumes.further_name(guest.name, disk.name)
        for vm, entry in _other_uses(guest, disk.name, machines):
            yield Finding(
                "disk-shared",
                f"{name} is disk {disk.name} of guest {guest.name}, but someone has attached it to "
                f"VM {vm} as {entry}",
                f"Detach it there, or take {disk.name} out of the guest's disks.",
            )


def _other_uses(guest: Guest, disk: str, machines: Mapping[str, Object]) -> list[tuple[str, str]]:
    """Return each VM and entry that has this disk's volume, apart from the entry that we write."""
    return [
        (name, entry["name"])
        for name, vm in machines.items()
        for entry in dig(vm, "spec", "template", "spec", "volumes", default=[])
        if volume_name(entry) == volumes.further_name(guest.name, disk)
        if (name, entry["name"]) != (guest.name, further_entry(disk))
    ]
