"""Inspects a guest's image on the host, on the controller or at a URL. Only metadata is read."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from pyinfra_kubevirt.cluster import proxy
from pyinfra_kubevirt.disks import volumes
from pyinfra_kubevirt.disks.check_image import image_is_whole
from pyinfra_kubevirt.disks.image import DiskImage, inspect
from pyinfra_kubevirt.disks.qcow2 import Read, Span
from pyinfra_kubevirt.facts.images import (
    ImageFile,
    ImageFiles,
    download_command,
    parse_download,
    parse_spans,
    spans_command,
)
from pyinfra_kubevirt.findings import Finding, Refusal, Severity
from pyinfra_kubevirt.objects import Object
from pyinfra_kubevirt.objects.cluster import SELECTED_NODE
from pyinfra_kubevirt.runtime import Session
from pyinfra_kubevirt.settings.guests import ImageTarget


@dataclass(frozen=True)
class Source:
    image: DiskImage | None
    findings: tuple[Finding, ...]
    can_seek: bool = True


def local_file(target: ImageTarget) -> Path:
    return Path(os.path.expanduser(target.image))


def remote_paths(session: Session) -> tuple[str, ...]:
    return tuple(filter(None, (each.image_remote_path for each in session.settings.image_targets)))


def stamp_of(session: Session, target: ImageTarget) -> str:
    """Return a stamp of the image file's size and modification time.

    It is empty for a URL and for a missing file. One command on the host answers for all guests.
    """
    if target.image_local_path and os.path.isfile(local_file(target)):
        status = local_file(target).stat()
        return ImageFile(status.st_size, int(status.st_mtime)).stamp
    if target.image_remote_path is None or not session.sees_host:
        return ""
    paths = remote_paths(session)
    file = session.fact(ImageFiles, paths)[paths.index(target.image_remote_path)]
    return file.stamp if file else ""


def staleness(session: Session, target: ImageTarget, golden: Object) -> str:
    """Why a golden volume may no longer hold the guest's image; empty if it does."""
    if target.image_sha256 and target.image_sha256 != volumes.note(golden, volumes.DIGEST):
        return "was not imported under the sha256 that is now set"
    node = volumes.note(golden, SELECTED_NODE)
    is_from_here = target.image_local_path or node in session.node_names
    if is_from_here and stamp_of(session, target) not in ("", volumes.note(golden, volumes.STAMP)):
        return "has been modified since it was imported"
    return ""


def examine(session: Session, target: ImageTarget) -> Source:
    session.progress(f"inspecting {target.image}")
    if target.image_url is not None:
        return _examine_url(session, target, target.image_url)
    if target.image_local_path:
        return _examine_local(target)
    if not session.sees_host:
        raise Refusal.of(
            "image-missing",
            f"{target.image} is given as a path on the host, and there is no SSH to a node",
            "For a file on the controller, set image_local_path (windows_vm_image_local_path).",
        )
    if not (stamp := stamp_of(session, target)):
        raise Refusal.of(
            "image-missing",
            f"there is no file at {target.image} on the host",
            "Copy it to the host, or correct the path. image_local_path is for the controller.",
        )
    image = inspect(reader(session, target.image), int(stamp.split()[0]))
    return Source(image, tuple(image_is_whole(target.image, image)))


def _examine_local(target: ImageTarget) -> Source:
    path = local_file(target)
    try:
        if path.exists() and not path.is_file():
            raise OSError(0, "Not a regular file")
        with path.open("rb") as file:
            image = inspect(
                lambda spans: [_span(file, *span) for span in spans], path.stat().st_size
            )
    except OSError as error:
        raise Refusal.of(
            "image-missing",
            f"cannot read {path.absolute()} on the controller: {error.strerror}",
            "Correct the path. A relative one starts from where pyinfra is run.",
        ) from None
    return Source(image, tuple(image_is_whole(target.image, image)))


def _span(file: BinaryIO, offset: int, length: int) -> bytes:
    # A damaged table can hold an offset that is too large for `seek`.
    if offset >= file.seek(0, os.SEEK_END):
        return b""
    file.seek(offset)
    return file.read(length)


def _examine_url(session: Session, target: ImageTarget, url: str) -> Source:
    if not session.sees_host:
        unseen = Finding(
            "image-uninspected",
            f"with no SSH to a node, the format, size and firmware of {target.image} were not seen",
            "Set the guest's disk_size and image_sha256, and make sure of its firmware.",
            Severity.UNCHECKED,
        )
        return Source(None, (unseen,))
    script = proxy.exports(session.settings) + download_command(url)
    download = parse_download(session.shell.attempt(script, secret=True).stdout)
    if download.error:
        is_curl_absent = "curl: not found" in download.error
        unreachable = Finding(
            "image-unreachable",
            f"the host cannot fetch {target.image}: {download.error}",
            "Correct the URL. If only pods can reach it, waive this and set the disk size.",
            Severity.UNCHECKED if is_curl_absent else Severity.ERROR,
        )
        return Source(None, (unreachable,))
    image = inspect(reader(session, url), download.size, can_seek=download.can_seek)
    findings = [*image_is_whole(target.image, image), *_only_head(target, image, download.can_seek)]
    return Source(image, tuple(findings), download.can_seek)


def _only_head(target: ImageTarget, image: DiskImage, can_seek: bool) -> Iterator[Finding]:
    if image.format == "qcow2" and not can_seek:
        yield Finding(
            "image-partly-inspected",
            f"the server of {target.image} ignores byte ranges, so truncation was not checked",
            "Set the image's sha256, and CDI will verify all of it.",
            Severity.UNCHECKED,
        )


def reader(session: Session, location: str) -> Read:
    def read(spans: Sequence[Span]) -> list[bytes]:
        if not any(length for _, length in spans):
            return [b""] * len(spans)
        command = proxy.exports(session.settings) + spans_command(location, spans)
        return parse_spans(session.shell.read(command, doing="reading the image", secret=True))

    return read
