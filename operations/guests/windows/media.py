"""What an unattended install is made from: the ISO's edition, the answer CD and the driver's CD."""

import io
from base64 import b64encode
from collections.abc import Iterator
from contextlib import suppress
from posixpath import dirname
from shlex import quote

from pyinfra_kubevirt.disks import volumes
from pyinfra_kubevirt.disks.qcow2 import Read
from pyinfra_kubevirt.facts.images import ImageFiles
from pyinfra_kubevirt.findings import Finding, Refusal
from pyinfra_kubevirt.guests.check_name_conflicts import foreign_volume
from pyinfra_kubevirt.guests.vm import vm_ref
from pyinfra_kubevirt.guests.windows import driver_cd
from pyinfra_kubevirt.guests.windows.answer_file import answers_secret
from pyinfra_kubevirt.guests.windows.check_install import suits_edition
from pyinfra_kubevirt.guests.windows.editions import (
    Edition,
    choose_edition,
    read_editions,
    unreadable,
)
from pyinfra_kubevirt.guests.windows.install_state import Install
from pyinfra_kubevirt.objects import Object, Ref, dig, merged
from pyinfra_kubevirt.operations.common.ownership import claimable
from pyinfra_kubevirt.operations.disks import sources, upload_from_host
from pyinfra_kubevirt.operations.disks.volumes import (
    Holdings,
    discard,
    home_node,
    wait_complete,
)
from pyinfra_kubevirt.operations.guests import power
from pyinfra_kubevirt.operations.guests.placement import guests_here
from pyinfra_kubevirt.runtime import Change, Session, Steps, check, step
from pyinfra_kubevirt.settings.guest_values import MIB, size_text
from pyinfra_kubevirt.settings.guests import Guest

_CHUNK = MIB
# Microsoft's tables take a few MiB. A damaged ISO must not be read to its end.
_MOST_CHUNKS = 64
_ASSEMBLED = "/var/cache/pyinfra-kubevirt/gpu-driver.iso"


class _FarFile(io.RawIOBase):
    """A file on the host or at a URL, fetched in chunks as it is read."""

    def __init__(self, read: Read, size: int) -> None:
        self._read, self._size, self._position = read, size, 0
        self._chunks: dict[int, bytes] = {}

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        if self._position >= self._size:
            return 0
        number, start = divmod(self._position, _CHUNK)
        if number not in self._chunks:
            if len(self._chunks) == _MOST_CHUNKS:
                raise ValueError("its tables are far larger than those of Microsoft's ISOs")
            (self._chunks[number],) = self._read([(number * _CHUNK, _CHUNK)])
        data = self._chunks[number][start : start + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def owing(held: Holdings) -> list[Guest]:
    return [guest for guest in held.guests if held.install(guest) is Install.OWED]


def edition_of(session: Session, guest: Guest) -> Edition | None:
    """Return the edition to install from a guest's ISO, or None if its image is a disk."""
    if guest.unattended is None or not guest.is_installed_from_cd:
        return None
    source = sources.examine(session, guest)
    if errors := [each for each in source.findings if each.is_error]:
        raise Refusal(*errors)
    if source.image is None and session.previewing and session.sees_host:
        return None  # A bare host has no curl yet.
    if source.image is None or not source.can_seek:
        raise unreadable(guest.image, "that needs SSH to a node, and a server that serves ranges")
    if guest.image_local_path:
        iso = sources.local_file(guest).open("rb")
    else:
        read = sources.reader(session, guest.image_url or guest.image)
        iso = io.BufferedReader(_FarFile(read, source.image.file_size))
    with iso:
        return choose_edition(read_editions(iso, guest.image), guest.unattended, guest.image)


@check
def usable(session: Session) -> None:
    """Refuse an ISO, an edition or a driver that an owed install could not use."""
    held = Holdings(session, guests_here(session))
    session.judge([each for guest in owing(held) for each in install_faults(session, held, guest)])


def install_faults(session: Session, held: Holdings, guest: Guest) -> Iterator[Finding]:
    try:
        if edition := edition_of(session, guest):
            yield from suits_edition(guest, edition)
            session.log(f"Guest {guest.name} gets {edition.title} in {edition.languages[0]}")
        if _lacks_driver_cd(held, guest):
            _driver_size(session, str(guest.gpu_driver))
    except Refusal as refusal:
        yield from refusal.findings


def answer_secrets(session: Session, held: Holdings) -> list[Object]:
    wanted = [
        answers_secret(held.namespace, guest, guest.unattended, edition_of(session, guest))
        for guest in owing(held)
        if guest.unattended
    ]
    return claimable(session, wanted) if wanted else []


@step
def outdated_cds(session: Session) -> Steps:
    """Delete the CDs of an owed install whose ISO or driver has changed, unless Setup runs."""
    held, outdated = Holdings(session, guests_here(session)), {}
    for guest in owing(held):
        vm = vm_ref(session.settings, guest)
        if (names := _outdated(session, held, guest)) and (
            guest.name not in held.instances or power.has_no_system(session.cluster_handle, vm)
        ):
            outdated[vm] = names
    if outdated:
        listed = ", ".join(name for names in outdated.values() for name in names)
        yield Change(f"delete the outdated {listed}, powering off any guest that waits at it")
        for vm, names in outdated.items():
            if vm.name in held.machines:
                power.stop_and_hold(session.cluster_handle, vm, at_once=True)
            for name in names:
                discard(session, held.ref(name))


def _outdated(session: Session, held: Holdings, guest: Guest) -> list[str]:
    cd, driver = volumes.cd_name(guest), volumes.driver_cd_name(guest.name)
    names = []
    if cd in held.volumes and (golden := held.golden(guest)):
        origin = dig(held.volumes[cd], "spec", "source", "pvc", "name")
        names += [cd] * (origin != Ref.of(golden).name)
    if driver in held.volumes and (stamp := _stamp(session, guest.gpu_driver)):
        names += [driver] * (stamp != volumes.note(held.volumes[driver], volumes.STAMP))
    return names


def _stamp(session: Session, path: str | None) -> str:
    (file,) = session.fact(ImageFiles, (path,)) if path and session.sees_host else (None,)
    return f"{path}, {file.stamp}" if file else ""


@step
def driver_cds(session: Session) -> Steps:
    """Put the GPU driver of each owed install on a CD. The file does not leave the host."""
    held = Holdings(session, guests_here(session))
    lacking = {
        held.ref(volumes.driver_cd_name(guest.name)): str(guest.gpu_driver)
        for guest in owing(held)
        if _lacks_driver_cd(held, guest)
    }
    for ref in lacking:
        if taken := held.foreign(ref.name):
            raise Refusal(foreign_volume(taken, "the CD with a guest's GPU driver"))
    sizes = {ref: _driver_size(session, path) for ref, path in lacking.items()}
    if lacking:
        yield Change("\n    and ".join(f"put {path} on {ref}" for ref, path in lacking.items()))
    for ref, path in lacking.items():
        _make_cd(session, ref, path, sizes[ref])


def _lacks_driver_cd(held: Holdings, guest: Guest) -> bool:
    cd = held.volumes.get(volumes.driver_cd_name(guest.name))
    return bool(guest.gpu_driver) and not volumes.is_complete(cd)


def _driver_size(session: Session, path: str) -> int:
    (file,) = session.fact(ImageFiles, (path,)) if session.sees_host else (None,)
    if file is None:
        problem = f"there is no file at {path} on the host, or there is no SSH to the host"
    elif file.size > driver_cd.MOST_BYTES:
        problem = f"{path} has over 4 GiB, which no file on a CD can have"
    elif sources.reader(session, path)([(0, 2)]) != [b"MZ"]:
        problem = f"{path} is not a Windows program"
    else:
        return file.size
    raise Refusal.of(
        "gpu-driver-unusable", problem, "Copy the driver's .exe to the host, or correct gpu_driver."
    )


def _make_cd(session: Session, ref: Ref, path: str, size: int) -> None:
    head = b64encode(driver_cd.cd_head(size)).decode()
    volume = volumes.upload_target(ref, size_text(size + 16 * MIB), home_node(session))
    volume = merged(volume, {"metadata": {"annotations": {volumes.STAMP: _stamp(session, path)}}})
    volume = volumes.in_class(volume, session.settings.volume_class)
    discard(session, ref)
    try:
        session.shell.run(
            f"mkdir -p {dirname(_ASSEMBLED)}\n"
            f"{{ echo {head} | base64 -d; cat {quote(path)}; }} >{_ASSEMBLED}\n"
            f"truncate -s %{MIB} {_ASSEMBLED}",
            doing=f"putting {path} on a CD",
            # It is long, and says nothing to a reader.
            secret=True,
        )
        session.cluster.apply(volume)
        receiver = upload_from_host.upload(session, _ASSEMBLED, ref)
    finally:
        with suppress(Refusal):
            session.shell.attempt(f"rm -f {_ASSEMBLED}; rmdir {dirname(_ASSEMBLED)}")
    wait_complete(session, [volume], receiver.status)
