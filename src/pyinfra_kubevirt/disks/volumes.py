"""DataVolumes: golden images, and the disks that are copied from them.

A volume that replaces another takes its name with the next number: `x`, `x-2`, `x-3`.
"""

import re
from collections.abc import Iterable, Mapping
from hashlib import sha256

from pyinfra_kubevirt.addons.cdi import PRIVATE_CA
from pyinfra_kubevirt.objects import Object, Ref, dig, merged
from pyinfra_kubevirt.objects.cluster import SELECTED_NODE
from pyinfra_kubevirt.objects.labels import CDI_API, MANAGED, is_ours
from pyinfra_kubevirt.settings.further_disks import FurtherDisk
from pyinfra_kubevirt.settings.guest_values import size_text
from pyinfra_kubevirt.settings.guests import Guest, ImageTarget

SOURCE = "pyinfra-kubevirt/source"
STAMP = "pyinfra-kubevirt/source-stamp"
DIGEST = "pyinfra-kubevirt/source-sha256"
IDENTITY = (STAMP, DIGEST)
FORMAT = "pyinfra-kubevirt/source-format"
FIRMWARES = "pyinfra-kubevirt/boots-by"
SIZE = "pyinfra-kubevirt/size"
"""The size of a disk that has grown. A DataVolume's own request can never change."""
FOLLOWS_SIZE = "pyinfra-kubevirt/follows-size"
"""Disks from before growth existed lack this, and their size may always have been ignored."""
INSTALL = "pyinfra-kubevirt/install"
"""How far the unattended install on a system disk has come."""
GOLDEN_PREFIX = "golden-"
POPULATED_FOR = "cdi.kubevirt.io/storage.populatedFor"
"""With this on its claim, CDI takes a volume as filled and never writes to it."""
_BIND_AT_ONCE = "cdi.kubevirt.io/storage.bind.immediate.requested"
_GROWABLE = {FOLLOWS_SIZE: "true"}
DEFAULT_DISK_SIZE = "64Gi"
_DEFAULT_CD_SIZE = "10Gi"


def volume_ref(namespace: str, name: str) -> Ref:
    return Ref(CDI_API, "DataVolume", name, namespace)


def claim_of(volume: Ref) -> Ref:
    return Ref("v1", "PersistentVolumeClaim", volume.name, volume.namespace)


def golden_name(target: ImageTarget, worker: str = "") -> str:
    """Return the name of the golden volume for a guest's or a further disk's image.

    Guests share a golden volume if they have one host, one image and one disk size. The size counts
    because CDI grows a disk when it imports it, but not when it clones it. `worker` is the node
    that the guest lives on, if that is a worker.
    """
    # Given a digest, a URL's signature may change without making it another image.
    location = target.image if target.image_sha256 else target.image_url or target.image
    location = f"controller:{location}" if target.image_local_path else location
    size = None if target.is_installed_from_cd else target.disk_size
    identity = f"{size or 0} {location}" + (f" on {worker}" if worker else "")
    return f"{GOLDEN_PREFIX}{sha256(identity.encode()).hexdigest()[:10]}"


def golden_name_at(target: ImageTarget, size: str | None, worker: str = "") -> str:
    """Return the name that the golden volume would have if the settings gave this disk size."""
    key = "size" if isinstance(target, FurtherDisk) else "disk_size"
    return golden_name(target.model_copy(update={key: size}), worker)


def goldens_of_any_size(
    target: ImageTarget, worker: str, by_name: Mapping[str, Object]
) -> list[str]:
    """Return the names of our golden volumes that hold this image, whatever their disk size."""
    sizes = {None, *(size_of(each) for each in by_name.values())}
    firsts = sorted({golden_name_at(target, size, worker) for size in sizes})
    return [name for first in firsts for name in our_generations(first, by_name)]


def differs_only_in_size(guest: Guest, disk: Object, golden: str, worker: str) -> bool:
    """Whether a disk was copied from the guest's image, but at another size than `golden` has."""
    origin = dig(disk, "spec", "source", "pvc", "name", default="")
    firsts = (golden_name_at(guest, size, worker) for size in (None, size_of(disk)))
    return any(generation(first, origin) and not generation(first, golden) for first in firsts)


def disk_name(guest: Guest) -> str:
    return f"{guest.name}-disk"


def cd_name(guest: Guest) -> str:
    return f"{guest.name}-installer"


def driver_cd_name(guest: str) -> str:
    return f"{guest}-installer-driver"


def further_name(guest: str, disk: str) -> str:
    return f"{guest}-disk-{disk}"


def further_disk_of(name: str) -> tuple[str, str] | None:
    """The guest and the further disk whose volume would have this name, or None.

    A namespace in front of the name stays in front of the guest.
    """
    match = re.fullmatch(r"(.+)-disk-([a-z][-a-z0-9]*)", name)
    if match is None or {"disk", "installer"} & set(match[2].split("-")):
        return None
    return match[1], match[2]


def guest_of_disk(name: str) -> str | None:
    """The guest whose system disk would have this name. Both have their namespace in front."""
    match = re.fullmatch(r"(.+)-disk(?:-\d+)?", name)
    return match[1] if match else None


def generation(first: str, name: str) -> int:
    """1 for `first` itself, n for `first-n`, and 0 for any other name."""
    match = re.fullmatch(rf"{re.escape(first)}(?:-([1-9][0-9]*))?", name)
    return int(match[1] or 1) if match else 0


def successor(first: str, name: str) -> str:
    return f"{first}-{generation(first, name) + 1}"


def generations(first: str, names: Iterable[str]) -> list[str]:
    """The names that belong to one series, oldest first."""
    series = (name for name in names if generation(first, name))
    return sorted(series, key=lambda name: generation(first, name))


def our_generations(first: str, by_name: Mapping[str, Object]) -> list[str]:
    """The names in a series whose DataVolumes are ours, oldest first."""
    # We never make a `-1`, so a volume of that name is someone's copy of ours, labels included.
    series = (name for name in generations(first, by_name) if name != f"{first}-1")
    return [name for name in series if is_ours(by_name[name])]


def is_complete(volume: Object | None) -> bool:
    is_going = dig(volume, "metadata", "deletionTimestamp")
    return dig(volume, "status", "phase") == "Succeeded" and not is_going


def size_of(volume: Object) -> str:
    claim = dig(volume, "spec", "storage") or dig(volume, "spec", "pvc") or volume.get("spec")
    return str(dig(claim, "resources", "requests", "storage", default="0"))


def present_size(volume: Object) -> str:
    return note(volume, SIZE) or size_of(volume)


def direct_source(target: ImageTarget, has_private_ca: bool = False) -> Object:
    """Return the DataVolume source for a guest's image when no object store is involved."""
    if target.image_url is None:
        return {"upload": {}}
    checksum = {"checksum": f"sha256:{target.image_sha256}"} if target.image_sha256 else {}
    trust = {"certConfigMap": PRIVATE_CA} if has_private_ca else {}
    return {"http": {"url": target.image_url, **checksum, **trust}}


def golden(
    ref: Ref,
    target: ImageTarget,
    source: Object,
    size: str,
    node: str | None,
    notes: dict[str, str],
) -> Object:
    notes = {SOURCE: target.image, DIGEST: target.image_sha256 or "", **notes}
    # Nothing ever consumes a golden volume, so it must not wait for a consumer.
    annotations = {_BIND_AT_ONCE: "true", **{key: note for key, note in notes.items() if note}}
    return _volume(ref, source, size, node, annotations)


def upload_target(ref: Ref, size: str, node: str | None) -> Object:
    return _volume(ref, {"upload": {}}, size, node, {_BIND_AT_ONCE: "true"})


def golden_size(target: ImageTarget, image_size: int | None = None) -> str:
    """Return the size to request for a golden volume. CDI adds the filesystem's overhead to it."""
    if target.is_installed_from_cd:
        return size_text(image_size) if image_size else _DEFAULT_CD_SIZE
    return target.disk_size or (size_text(image_size) if image_size else DEFAULT_DISK_SIZE)


def note(volume: Object | None, key: str) -> str:
    return str(dig(volume, "metadata", "annotations", key, default=""))


def clone(ref: Ref, original: Object, node: str | None) -> Object:
    source = {"pvc": {"namespace": ref.namespace, "name": original["metadata"]["name"]}}
    return _volume(ref, source, size_of(original), node, _GROWABLE)


def blank_disk(guest: Guest, disk: Ref, node: str | None) -> Object:
    return _volume(disk, {"blank": {}}, guest.disk_size or DEFAULT_DISK_SIZE, node, _GROWABLE)


def guest_volumes(guest: Guest, disk: Ref, original: Object, node: str | None) -> list[Object]:
    """Return the DataVolumes of a guest's disk and of its install CD, if it has one.

    No VM owns them, so they outlive the guest's VM.
    """
    if not guest.is_installed_from_cd:
        return [clone(disk, original, node)]
    return [
        blank_disk(guest, disk, node),
        clone(volume_ref(disk.namespace or "", cd_name(guest)), original, node),
    ]


def further_volume(
    ref: Ref, disk: FurtherDisk, original: Object | None, node: str | None
) -> Object:
    """Return a further disk's DataVolume: a copy of the golden volume `original`, or else blank."""
    if original is not None:
        return clone(ref, original, node)
    return _volume(ref, {"blank": {}}, disk.size or DEFAULT_DISK_SIZE, node, _GROWABLE)


def in_class(volume: Object, storage_class: str | None) -> Object:
    """Return the volume with its StorageClass set. With None, the cluster's default applies."""
    named = {"spec": {"storage": {"storageClassName": storage_class}}}
    return merged(volume, named) if storage_class else volume


def bound_at_once(volume: Object) -> Object:
    return merged(volume, {"metadata": {"annotations": {_BIND_AT_ONCE: "true"}}})


def awaits_guest(volume: Object | None) -> bool:
    """Return whether a volume waits for its guest to be scheduled.

    Such a volume is tied to no node, and is made and filled where the scheduler puts the guest.
    """
    is_waiting = dig(volume, "status", "phase") in ("WaitForFirstConsumer", "PendingPopulation")
    return is_waiting and not note(volume, _BIND_AT_ONCE)


def _volume(ref: Ref, source: Object, size: str, node: str | None, annotations: Object) -> Object:
    if node:
        # CDI copies these to the claim, so that local storage is made where the card is.
        annotations = {**annotations, _BIND_AT_ONCE: "true", SELECTED_NODE: node}
    # CDI has no profile for local-path: without both modes it never makes the claim.
    storage = {
        "accessModes": ["ReadWriteOnce"],
        "volumeMode": "Filesystem",
        "resources": {"requests": {"storage": size}},
    }
    return ref.stub(
        metadata={"labels": MANAGED, **({"annotations": annotations} if annotations else {})},
        spec={"source": source, "storage": storage},
    )


def is_our_volume(data_volume: Object | None, claim: Object | None) -> bool:
    """Return whether neither the DataVolume nor its claim is someone else's.

    CDI puts its own label on a claim, so a claim that a DataVolume owns counts as ours.
    """
    if data_volume is not None and not is_ours(data_volume):
        return False
    if dig(data_volume, "status", "phase") == "Succeeded":
        return True
    owners = dig(claim, "metadata", "ownerReferences", default=[])
    return claim is None or is_ours(claim) or any(each["kind"] == "DataVolume" for each in owners)
