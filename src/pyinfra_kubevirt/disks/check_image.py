"""Is this image fit for this guest, and is there room for it? Asked before any transfer."""

from collections.abc import Iterator

from pyinfra_kubevirt.disks.image import DiskImage
from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.host.check_disk_space import make_room
from pyinfra_kubevirt.host.state import Filesystem
from pyinfra_kubevirt.objects import quantity
from pyinfra_kubevirt.settings import Settings
from pyinfra_kubevirt.settings.further_disks import FurtherDisk
from pyinfra_kubevirt.settings.guest_values import size_shown, size_text
from pyinfra_kubevirt.settings.guests import Guest

_CONVERT = "qemu-img convert -O qcow2 OLD NEW"
_WITHDRAWN = ("minio/minio", "docker.io/minio/minio", "quay.io/minio/minio")


def image_is_whole(location: str, image: DiskImage) -> Iterator[Finding]:
    if image.format not in ("qcow2", "raw", "iso"):
        seen = f"in {image.format} format" if image.format else "not a disk image"
        yield Finding(
            "image-format",
            f"{location} is {seen}; expected qcow2, a partitioned raw disk or an ISO",
            f"Unpack it if it is an archive, and convert it: {_CONVERT}",
        )
    if image.damage:
        yield Finding(
            "image-damaged",
            f"{location} is not a sound qcow2: {image.damage}",
            "Copy it again, or see what `qemu-img check` says.",
        )
    if 0 < image.file_size < image.least_file_size:
        yield Finding(
            "image-truncated",
            f"{location} has {image.file_size} bytes, but its own tables reach to at least "
            f"{image.least_file_size}",
            "Let the copy finish, or copy it again.",
        )
    if image.backing_file or image.has_data_file:
        other = f"the backing file {image.backing_file!r}" if image.backing_file else "a data file"
        yield Finding(
            "image-not-standalone", f"{location} needs {other}", f"Flatten it: {_CONVERT}"
        )
    if image.is_encrypted:
        yield Finding(
            "image-encrypted",
            f"{location} is an encrypted qcow2, which CDI cannot open",
            "Write a plain copy with `qemu-img convert`, giving the key by --object secret.",
        )


def image_suits(guest: Guest, image: DiskImage) -> Iterator[Finding]:
    is_iso = image.format == "iso"
    if image.virtual_size is not None and is_iso != guest.is_installed_from_cd:
        yield Finding(
            "image-kind",
            f"{guest.image} is {'an ISO' if is_iso else 'a disk'}, but guest {guest.name} would "
            f"attach it as {'its disk' if is_iso else 'an install CD'}",
            f"Set the guest's installer (windows_vm_installer) to {is_iso}.",
        )
    if image.firmwares and guest.firmware not in image.firmwares:
        (needed,) = image.firmwares
        yield Finding(
            "image-firmware",
            f"{guest.image} is partitioned for {needed.upper()}, but guest {guest.name} has "
            f"{guest.firmware.upper()} and would find nothing to boot",
            f"Set the guest's firmware (windows_vm_firmware) to {needed}.",
        )
    if not image.firmwares and not is_iso and not any(image_is_whole(guest.image, image)):
        yield Finding(
            "image-firmware-unknown",
            f"could not see whether {guest.image} boots by EFI or BIOS",
            f"If guest {guest.name} finds nothing to boot, change its firmware.",
            Severity.UNCHECKED,
        )
    if guest.disk_size and not is_iso and quantity(guest.disk_size) < (image.virtual_size or 0):
        yield Finding(
            "disk-too-small",
            f"guest {guest.name} has a disk of {guest.disk_size}, but {guest.image} unpacks to "
            f"{size_text(image.virtual_size or 0)}",
            "Raise the guest's disk_size (windows_vm_disk_size), or unset it.",
        )


def image_suits_disk(disk: FurtherDisk, image: DiskImage) -> Iterator[Finding]:
    """Check that the image fits the disk. A further disk is never booted, so that is enough."""
    if disk.size and quantity(disk.size) < (image.virtual_size or 0):
        yield Finding(
            "disk-too-small",
            f"disk {disk.name} has a size of {disk.size}, but {disk.image} unpacks to "
            f"{size_text(image.virtual_size or 0)}",
            "Raise the disk's size, or unset it.",
        )


def room_for(
    needs: dict[str, int],
    folder: str,
    free: int,
    kept_free: int,
    filesystem: Filesystem | None = None,
) -> Iterator[Finding]:
    """Yield a finding if `needs` do not fit in the free space, or leave too little of it.

    Local volumes are sparse and have no quota, so nothing else stops them filling the disk.
    """
    needed = sum(needs.values())
    parts = ", ".join(f"{what} {size_shown(size)}" for what, size in needs.items() if size)
    seen = f"{folder} has {size_shown(free)} free, and {size_shown(needed)} is needed ({parts})"
    remedy = make_room(filesystem, f"Free some space, or mount a larger disk at {folder}.")
    if needed > free:
        yield Finding("disk-short", seen, remedy)
    elif needed and free - needed < kept_free:
        problem = f"{seen}; with under {size_shown(kept_free)} left, the kubelet evicts the guests"
        yield Finding("disk-tight", problem, remedy, Severity.WARNING)


def minio_image_exists(settings: Settings) -> Iterator[Finding]:
    repository = settings.minio_image.partition("@")[0].partition(":")[0]
    if repository in _WITHDRAWN and not settings.registry_mirror:
        yield Finding(
            "minio-image-withdrawn",
            f"{settings.minio_image} can no longer be pulled: MinIO withdrew its public images",
            "Unset minio_image, name a copy in your own registry, or use the upload route.",
        )
