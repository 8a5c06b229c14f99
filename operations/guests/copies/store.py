"""The folder beside a host's volumes that holds the snapshots, and the copy being worked on.

It is on the volumes' filesystem, so that reflinks, hard links and renames reach it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from posixpath import dirname
from shlex import join, quote

import gevent

from pyinfra_kubevirt.disks.check_image import room_for
from pyinfra_kubevirt.facts.images import FreeSpace
from pyinfra_kubevirt.findings import Refusal, Severity
from pyinfra_kubevirt.guests.copies.storage import GuestStorage
from pyinfra_kubevirt.host import paths
from pyinfra_kubevirt.host.eviction import kept_free
from pyinfra_kubevirt.objects import Ref
from pyinfra_kubevirt.runtime import Session
from pyinfra_kubevirt.settings.guest_values import size_shown

_FOLDER = ".pyinfra-kubevirt"
_MAY_REFLINK = {"bcachefs", "btrfs", "xfs"}
_WATCH_SECONDS = 4


class Store:
    def __init__(self, session: Session, parent: str) -> None:
        self._session, self.parent = session, parent
        self.root = f"{parent}/{_FOLDER}"
        # One folder serves all guests, since the host's lock admits one action at a time.
        self.work = f"{self.root}/work"
        self.copy = f"{self.work}/copy"

    @classmethod
    def of(cls, session: Session, storage: GuestStorage) -> "Store":
        parent = storage.parent_folder
        return cls(session, paths.LOCAL_PATH if parent is None else parent)

    def snapshots_of(self, guest: Ref) -> str:
        return f"{self.root}/snapshots/{guest.namespace}/{guest.name}"

    def clear(self) -> None:
        """Delete what an earlier action left unfinished."""
        if not self._session.previewing:
            self.discard(self.work)

    def discard(self, folder: str) -> None:
        """Delete a folder. It is renamed first, so that nobody finds half of it."""
        folder, trash = quote(folder), quote(f"{self.root}/trash")
        remove = f"rm -rf --one-file-system {trash}"
        self._session.shell.run(
            f"{remove}\nif [ -e {folder} ]; then mv -T {folder} {trash}; {remove}; fi",
            doing=f"deleting {folder}",
        )

    @contextmanager
    def workspace(self) -> Iterator[None]:
        """Make an empty folder for a copy, and delete whatever is still in it at the end."""
        self._session.shell.run(
            f"mkdir -p {quote(self.parent + '/')}; (umask 077; mkdir -p {quote(self.work)})\n"
            f"mkdir {quote(self.copy)}",
            doing=f"making {self.copy}",
        )
        try:
            yield
        finally:
            # The next action clears it too, so a failure here must not hide the action's own.
            with suppress(Refusal):
                self.clear()

    def has_reflinks_from(self, folders: Sequence[str]) -> bool:
        """Tell whether files in these folders can be copied here without copying their data.

        A preview writes nothing, so it goes by the kind of filesystem.
        """
        shell = self._session.shell
        if self._session.previewing:
            kinds = shell.read(f"stat -f -c %T {join(folders)}", doing="looking at the volumes")
            return set(kinds.split()) <= _MAY_REFLINK
        probe = quote(f"{self.root}/probe")
        return shell.attempt(
            f"umask 077; mkdir -p {quote(self.root)}; status=0\n"
            f"for folder in {join(folders)}; do\n"
            '  head -c 8192 /dev/zero >"$folder/.probe" &&\n'
            f'    cp --reflink=always "$folder/.probe" {probe} || status=1\n'
            f'  rm -f "$folder/.probe" {probe}\n'
            "done; exit $status"
        ).ok

    def require_room(self, size: int) -> None:
        """Refuse a copy that does not fit, or that would make the kubelet evict the guests."""
        session = self._session
        session.forget(FreeSpace)
        if not size or not (space := session.fact(FreeSpace, self.root)).total:
            return
        state = session.host_state
        reserve = kept_free(state, session.settings, paths.LOCAL_PATH)
        filesystem = state.filesystems.get(self.parent)
        found = room_for({"the copy": size}, self.parent, space.free, reserve, filesystem)
        session.judge(replace(each, severity=Severity.ERROR) for each in found)

    def flush(self) -> None:
        """Wait until the copy would survive a power cut."""
        self._session.progress("writing the copy to the disk")
        self._session.shell.run(
            f"find {quote(self.copy)} \\( -type f -o -type d \\) -exec sync {{}} +",
            doing="writing the copy to the disk",
        )

    def keep_as(self, folder: str) -> None:
        parent = quote(dirname(folder))
        self._session.shell.run(
            f"mkdir -p {parent}; mv -T {quote(self.copy)} {quote(folder)}; sync {parent}",
            doing=f"moving the copy to {folder}",
        )

    @contextmanager
    def filling(self, doing: str, size: int) -> Iterator[None]:
        """Show how much of `size` the copy holds, for as long as the block runs."""

        def describe(used: str) -> str:
            done = min(int(used) << 10, size) if used.isdigit() else 0
            return f"{doing}: {size_shown(done)} of {size_shown(size)}"

        self._session.progress(doing)
        with watching(self._session, f"du -sk {quote(self.copy)} | cut -f1", describe):
            yield


@contextmanager
def watching(session: Session, command: str, describe: Callable[[str], str]) -> Iterator[None]:
    """Run a command every few seconds during the block, and show its output as the progress."""

    def watch() -> None:
        with suppress(Refusal):
            while True:
                gevent.sleep(_WATCH_SECONDS)
                session.progress(describe(session.shell.attempt(command).stdout.strip()))

    watcher = gevent.spawn(watch)
    try:
        yield
    finally:
        watcher.kill()
