"""Imports images into golden volumes. A volume is complete only once CDI calls it Succeeded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pyinfra_kubevirt.disks import volumes
from pyinfra_kubevirt.disks.check_image import image_suits, image_suits_disk
from pyinfra_kubevirt.disks.image import DiskImage
from pyinfra_kubevirt.findings import Finding, Refusal
from pyinfra_kubevirt.guests.check_name_conflicts import foreign_volume
from pyinfra_kubevirt.objects import Object, Ref, dig
from pyinfra_kubevirt.objects.readiness import status_of
from pyinfra_kubevirt.objects.status import Phase
from pyinfra_kubevirt.operations.disks import upload_from_controller, upload_from_host
from pyinfra_kubevirt.operations.disks.conversion import Receiver
from pyinfra_kubevirt.operations.disks.sources import examine, local_file, stamp_of
from pyinfra_kubevirt.operations.disks.volumes import (
    Holdings,
    bytes_of,
    discard,
    golden_name,
    home_node,
    room,
    volume_status,
    wait_complete,
)
from pyinfra_kubevirt.runtime import Session
from pyinfra_kubevirt.settings.further_disks import FurtherDisk
from pyinfra_kubevirt.settings.guests import Guest, ImageTarget


@dataclass(frozen=True)
class Import:
    target: ImageTarget
    image: DiskImage | None
    volume: Object
    is_retry: bool = False
    """Whether an unfinished import has the volume's name.

    It is deleted unless CDI is filling it.
    """

    def __str__(self) -> str:
        seen = f"{self.image.format}, " if self.image else ""
        size = volumes.size_of(self.volume)
        again = ", in place of the unfinished import there" if self.is_retry else ""
        return f"import {self.target.image} into {Ref.of(self.volume)} ({seen}{size}){again}"


def plan_imports(
    session: Session,
    held: Holdings,
    targets: Sequence[ImageTarget],
    *,
    replacing_disks: bool = False,
) -> list[Import]:
    """Inspect the images of these guests and disks, and refuse with all that would go wrong."""
    imports: dict[str, Import] = {}
    findings: list[Finding] = []
    disks: list[Object] = []
    for target in targets:
        first = golden_name(session, target)
        if first not in imports:
            try:
                source = examine(session, target)
            except Refusal as refusal:
                findings += refusal.findings
                continue
            findings += source.findings
            volume = _wanted(session, held, target, source.image)
            name = Ref.of(volume).name
            if taken := held.foreign(name):
                findings.append(foreign_volume(taken, f"the golden volume for {target.image}"))
            imports[first] = Import(target, source.image, volume, name in held.volumes)
        image, golden = imports[first].image, imports[first].volume
        if isinstance(target, FurtherDisk):
            findings += image_suits_disk(target, image) if image else ()
            disks.append(golden)  # The disk will be as large as its golden volume.
            continue
        findings += image_suits(target, image) if image else ()
        if replacing_disks or not held.disks(target):
            disk = held.ref(volumes.disk_name(target))
            disks += volumes.guest_volumes(target, disk, golden, None)
    if not replacing_disks:
        disks += _blank_disks(held)
    if imports:
        findings += room(session, _needs(session, held, list(imports.values()), disks))
    session.judge(findings)
    if missing := [finding for finding in findings if finding.code == "image-missing"]:
        raise Refusal(*missing)
    return list(imports.values())


def run_import(session: Session, planned: Import) -> None:
    ref = Ref.of(planned.volume)
    live = session.cluster.get(ref)
    receiver = None
    if live is None or not _goes_on_by_itself(live, planned.volume):
        if live is not None:
            discard(session, ref)
        receiver = _begin(session, planned)
    wait_complete(session, [planned.volume], receiver.status if receiver else volume_status)


def mismatches(guest: Guest, golden: Object) -> Iterator[Finding]:
    """Yield the errors between a guest's settings and its image, as noted on the golden volume.

    The settings may have changed since the image was inspected and imported.
    """
    if kind := volumes.note(golden, volumes.FORMAT):
        firmwares = frozenset(volumes.note(golden, volumes.FIRMWARES).split())
        findings = image_suits(guest, DiskImage(kind, 0, 0, firmwares=firmwares))
        yield from (finding for finding in findings if finding.is_error)


def _wanted(
    session: Session, held: Holdings, target: ImageTarget, image: DiskImage | None
) -> Object:
    name = golden_name(session, target)
    if earlier := held.golden(target):
        name = volumes.successor(name, earlier["metadata"]["name"])
    notes = {volumes.STAMP: stamp_of(session, target)}
    if image and image.virtual_size:
        notes |= {
            volumes.FORMAT: image.format,
            volumes.FIRMWARES: " ".join(sorted(image.firmwares)),
        }
    size = volumes.golden_size(target, image.virtual_size if image else None)
    source = volumes.direct_source(target, bool(session.settings.private_ca))
    volume = volumes.golden(held.ref(name), target, source, size, home_node(session), notes)
    return volumes.in_class(volume, session.settings.volume_class)


def _blank_disks(held: Holdings) -> Iterator[Object]:
    for guest in held.guests:
        for disk in (each for each in held.missing_disks(guest) if not each.image):
            ref = held.ref(volumes.further_name(guest.name, disk.name))
            yield volumes.further_volume(ref, disk, None, None)


def _needs(
    session: Session, held: Holdings, imports: list[Import], disks: list[Object]
) -> dict[str, int]:
    # Do not count a retried import: it frees or reuses the space of the interrupted attempt.
    fresh = [each for each in imports if Ref.of(each.volume).name not in held.volumes]
    seen = [(each.target, each.image) for each in fresh if each.image]
    stored = [image.file_size for target, image in seen if target.image_remote_path]
    return {
        "stored object": sum(stored) if session.settings.uses_minio else 0,
        "scratch": max((image.file_size for _, image in seen), default=0),
        "golden": sum(image.virtual_size or 0 for _, image in seen),
        "disks": bytes_of(disks),
    }


def _goes_on_by_itself(live: Object, wanted: Object) -> bool:
    """Return whether the existing import is the wanted one, and is complete or will finish unaided.

    An import that CDI is pulling outlives the run that began it. An interrupted upload does not.
    """
    if any(volumes.note(live, key) != volumes.note(wanted, key) for key in volumes.IDENTITY):
        return False
    if volumes.is_complete(live):
        return True
    is_troubled = dig(live, "status", "restartCount") or dig(live, "metadata", "deletionTimestamp")
    is_pulled = "upload" not in live["spec"]["source"]
    return is_pulled and not is_troubled and status_of(live).phase is Phase.PROGRESSING


def _verify_digest(session: Session, target: ImageTarget, path: str) -> None:
    if target.image_local_path:
        found = upload_from_controller.sha256(session, local_file(target))
    else:
        found = upload_from_host.sha256(session, path)
    if found != target.image_sha256:
        raise Refusal.of(
            "image-checksum",
            f"{path} has the sha256 {found or '(unreadable)'}, not {target.image_sha256}",
            "Copy the image again, or correct the setting. Nothing was imported.",
        )


def _begin(session: Session, planned: Import) -> Receiver | None:
    """Start an import. Return the server that received the image, if it was uploaded to CDI."""
    target, volume, ref = planned.target, planned.volume, Ref.of(planned.volume)
    if (path := target.image_path) is None:
        session.cluster.apply(volume)
        return None
    receiver = None
    if target.image_sha256:
        _verify_digest(session, target, path)
    if target.image_local_path:
        session.cluster.apply(volume)
        receiver = upload_from_controller.upload(session, local_file(target), ref)
    elif session.settings.uses_minio:
        source = upload_from_host.store(session, path, golden_name(session, target))
        session.cluster.apply({**volume, "spec": {**volume["spec"], "source": source}})
    else:
        session.cluster.apply(volume)
        receiver = upload_from_host.upload(session, path, ref)
    session.forget()
    if stamp_of(session, target) != volumes.note(volume, volumes.STAMP):
        discard(session, ref)
        raise Refusal.of(
            "image-changing",
            f"{path} changed while it was being imported, so the volume was thrown away",
            "Stop whatever writes to it, then run again.",
        )
    return receiver
