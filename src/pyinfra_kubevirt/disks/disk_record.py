"""What the host's record should say of our guests' disks, given what the cluster says now."""

from collections.abc import Iterable

from pyinfra_kubevirt.disks import guest_identity
from pyinfra_kubevirt.disks.kept import guest_of_state
from pyinfra_kubevirt.disks.volumes import INSTALL, guest_of_disk, is_our_volume, note
from pyinfra_kubevirt.host.record import ClusterEntry
from pyinfra_kubevirt.objects import Object, dig
from pyinfra_kubevirt.objects.cluster import full_name
from pyinfra_kubevirt.objects.labels import is_ours


def brought_up_to_date(
    entry: ClusterEntry,
    data_volumes: Iterable[Object],
    claims: Iterable[Object],
    machines: Iterable[Object],
) -> ClusterEntry:
    """Return `entry` with its disks' volumes and notes, without disks that are gone or not ours."""
    dvs, pvcs, vms = ({full_name(o): o for o in each} for each in (data_volumes, claims, machines))
    disks = [
        name
        for name in entry.disks or ()
        if (name in dvs or name in pvcs) and is_our_volume(dvs.get(name), pvcs.get(name))
    ]
    guests = {guest for guest in map(guest_of_disk, disks) if guest}
    guests -= {name for name, vm in vms.items() if not is_ours(vm)}
    volumes = {
        name: volume
        for name, claim in sorted(pvcs.items())
        if name in disks or _guest_of(claim) in guests
        if (volume := dig(claim, "spec", "volumeName"))
    }
    notes = {
        name: found
        for name in disks
        if (found := _identity(dvs.get(name), vms.get(guest_of_disk(name) or "")))
    }
    return entry.model_copy(update={"disks": disks, "volumes": volumes, "notes": notes})


def _identity(disk: Object | None, vm: Object | None) -> dict[str, str]:
    """The notes that a reset would keep with this disk if it could ask the cluster."""
    keys = (
        guest_identity.SERIAL,
        guest_identity.UUID,
        guest_identity.MAC,
        guest_identity.LAN_MAC,
        guest_identity.SECURE_BOOT,
        INSTALL,
    )
    on_disk = {key: value for key in keys if (value := note(disk, key))}
    return on_disk | (guest_identity.parting_notes(vm) if vm and is_ours(vm) else {})


def _guest_of(claim: Object) -> str | None:
    return guest_of_state(claim["metadata"]["namespace"], claim["metadata"].get("labels", {}))
