"""Reads how large the guests' disks really are, and makes a disk's file larger."""

from dataclasses import replace
from shlex import quote

from pyinfra_kubevirt.disks import volumes
from pyinfra_kubevirt.disks.growth import SizedDisk
from pyinfra_kubevirt.disks.kept import path_of, whereabouts
from pyinfra_kubevirt.facts.images import ImageFiles
from pyinfra_kubevirt.guests.on_node import pinned_to
from pyinfra_kubevirt.objects import Object, Ref, dig, quantity
from pyinfra_kubevirt.operations.disks import kept
from pyinfra_kubevirt.operations.disks.volumes import Holdings
from pyinfra_kubevirt.runtime import Session
from pyinfra_kubevirt.settings.guest_values import size_text


def sized_disks(session: Session, held: Holdings) -> list[SizedDisk]:
    """Return the complete disks that have a size in the settings, or that have grown before."""
    disks = []
    for guest in held.guests:
        sizes = {held.disk(guest): ("disk_size", guest.disk_size)}
        for each in guest.disks:
            setting = f"the size of disk {each.name}"
            sizes[volumes.further_name(guest.name, each.name)] = setting, each.size
        for name, (setting, wanted) in sizes.items():
            volume = held.volumes.get(name, {})
            if volumes.is_complete(volume) and (wanted or volumes.note(volume, volumes.SIZE)):
                disk = SizedDisk(guest=guest.name, setting=setting, wanted=wanted, volume=volume)
                capacity = dig(held.claims.get(name), "status", "capacity", "storage", default="0")
                disks.append(_located(session, held, replace(disk, capacity=quantity(capacity))))
    paths = tuple(disk.file for disk in disks if disk.file)
    files = dict(zip(paths, session.fact(ImageFiles, paths), strict=True)) if paths else {}

    def measured(disk: SizedDisk) -> SizedDisk:
        if disk.file is None:
            return disk
        if found := files[disk.file]:
            return replace(disk, file_size=found.size)
        return replace(disk, file=None, obstacle=f"has no file at {disk.file}")

    return list(map(measured, disks))


def grow(session: Session, disk: SizedDisk) -> None:
    """Add a hole to the end of a disk's raw file, and note the new size on its DataVolume."""
    size, file = disk.present + disk.growth, quote(str(disk.file))
    # With `>`, truncate never makes a file shorter, whatever has happened since it was measured.
    session.shell.run(
        f"truncate --no-create --size '>{size}' {file}\nsync {file}", doing=f"growing {disk.ref}"
    )
    note_size(session, disk.ref, size)


def note_size(session: Session, volume: Ref, size: int) -> None:
    session.cluster.patch(volume, {"metadata": {"annotations": {volumes.SIZE: size_text(size)}}})


def _located(session: Session, held: Holdings, disk: SizedDisk) -> SizedDisk:
    if held.foreign(disk.ref.name):
        return replace(disk, obstacle="is not ours: this library did not create it")
    if not session.sees_host:
        return replace(disk, obstacle="is on a cluster that the run reaches without SSH")
    if (volume := _persistent_volume(session, held, disk.ref)) is None:
        return replace(disk, obstacle="has no bound claim")
    spec = volume["spec"]
    if (folder := path_of(spec)) and session.node_name in pinned_to(volume):
        return replace(disk, file=f"{folder}/disk.img")
    storage = spec.get("storageClassName") or "(none)"
    node = f" on {', '.join(sorted(nodes))}" if (nodes := pinned_to(volume)) else ""
    return replace(disk, obstacle=f"is on the StorageClass {storage}: {whereabouts(spec)}{node}")


def _persistent_volume(session: Session, held: Holdings, disk: Ref) -> Object | None:
    if name := dig(held.claims.get(disk.name), "spec", "volumeName"):
        return session.cluster.get(Ref("v1", "PersistentVolume", name))
    # In a preview, a disk that a reset kept has no claim yet.
    planned = [each for each in kept.on_host(session) if each.claim_ref == volumes.claim_of(disk)]
    return planned[-1].volume(session.node_name) if planned else None
