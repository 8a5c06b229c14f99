"""Changes to a host's files: shown as a diff, recorded first, and made in one rename."""

from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from hashlib import file_digest
from pathlib import Path, PurePosixPath
from shlex import quote

from pyinfra_kubevirt.facts.files import HostFiles
from pyinfra_kubevirt.host import paths
from pyinfra_kubevirt.host.files import File, diff
from pyinfra_kubevirt.host.record import FileEntry, Record
from pyinfra_kubevirt.runtime import Session

# None stands for a file that should not be there.
Wanted = Mapping[str, File | None]

# Temporary names start with a dot and end in ~, which run-parts, apt, udev and systemd all skip.
_FUNCTIONS = """
beside() {
    target=$(realpath -m "$1")
    temporary="${target%/*}/.${target##*/}~"
    mkdir -p "${target%/*}"
    rm -f "$temporary"
    trap 'rm -f "$temporary"' EXIT
}
swap_in() {
    sync "$temporary"
    mv -fT "$temporary" "$target"
    sync "${target%/*}"
}
put() {
    beside "$1"
    (umask 077; printf %s "$3" | base64 -d >"$temporary")
    [ ! -e "$target" ] || chown --reference="$target" "$temporary"
    chmod "$2" "$temporary"
    swap_in
}
duplicate() {
    beside "$2"
    cp -Lp "$1" "$temporary"
    swap_in
}
"""


def current(session: Session, path: str) -> File | None:
    batch = paths.MANAGED if path in paths.MANAGED else (path,)
    return session.fact(HostFiles, batch).get(path)


def read_record(session: Session) -> Record:
    file = current(session, paths.RECORD)
    return Record.parse(file.content if file else None)


@contextmanager
def recording(session: Session) -> Iterator[Record]:
    """Yield the host's record to edit, and save it. Make the recorded change after the block."""
    record = read_record(session)
    before = record.dump()
    yield record
    if record.dump() != before:
        _run(session, [_save(record)], doing=f"writing {paths.RECORD}")


def differing(session: Session, wanted: Wanted) -> Wanted:
    return {path: file for path, file in wanted.items() if current(session, path) != file}


def diffs(session: Session, wanted: Wanted) -> str:
    changes = differing(session, wanted)
    return "\n".join(diff(path, current(session, path), file) for path, file in changes.items())


def write(session: Session, wanted: Wanted, *, then: str = "") -> None:
    """Keep the originals, save the record, then replace each file that differs.

    The script `then` follows in the same command, so a run that dies cannot part the two.
    """
    record = read_record(session)
    changes = differing(session, wanted)
    keeping, writing = [], []
    for path, file in wanted.items():
        if path in changes:
            exists = current(session, path) is not None
            keeping += _note(record, path, exists, file.sha256 if file else None)
            writing.append(_put(path, file) if file else f"rm -f {quote(path)}")
        elif file:
            record.files.setdefault(path, FileEntry(origin="found"))
    if changes or then:
        steps = [*keeping, _save(record), *writing, then]
        _run(session, steps, doing=f"writing {', '.join(changes or wanted)}")


def script_for(wanted: Wanted) -> str:
    """Return a script that writes or removes these files, without listing them in the record."""
    steps = (_put(path, file) if file else f"rm -f {quote(path)}" for path, file in wanted.items())
    return "\n".join([_FUNCTIONS, *steps])


def store(session: Session, path: str, file: File | None, *, after: str = "") -> None:
    """Write or remove one of the library's own state files, without listing it in the record.

    The script `after` runs first in the same command, so a run that dies cannot part the two.
    """
    step = _put(path, file) if file else f"rm -f {quote(path)}"
    _run(session, [after, step], doing=f"writing {path}")


def undo(session: Session, undone: Sequence[str]) -> None:
    """Restore each file to what it was before we wrote it. The caller must update the record."""
    entries = read_record(session).files
    steps = [
        f"duplicate {quote(original)} {quote(path)}"
        if (original := entries[path].original)
        else f"rm -f {quote(path)}"
        for path in undone
    ]
    _run(session, steps, doing=f"putting back {', '.join(undone)}")


def withdrawn(session: Session, path: str) -> Wanted:
    """Return what to `write` to restore a file that we no longer want to its original state."""
    record, file = read_record(session), current(session, path)
    if not (file and record.wrote(path) and record.files[path].sha256 == file.sha256):
        return {}
    original = record.files[path].original
    restored = current(session, original) if original else None
    return {path: restored}


def create_by(session: Session, script: str, path: str, sha256: str | None) -> None:
    """Record a file, then run the script that makes it. The script may overwrite only our files."""
    record = read_record(session)
    record.note_file(path, exists=False, sha256=sha256)
    _run(session, [_save(record), script], doing=f"writing {path}")


def install(session: Session, source: Path, destination: str, mode: int = 0o755) -> None:
    """Put a controller's file of any size on the host, checked by its digest."""
    with source.open("rb") as file:
        digest = file_digest(file, "sha256").hexdigest()
    target = PurePosixPath(destination)
    staged = str(target.with_name(f".{target.name}.incoming~"))
    session.shell.run(f"mkdir -p {quote(str(target.parent))}", doing=f"making {target.parent}")
    try:
        session.shell.send(source, staged)
        session.shell.run(
            f"[ \"$(sha256sum <{quote(staged)})\" = '{digest}  -' ]\n"
            f"chmod {mode:o} {quote(staged)}",
            doing=f"checking the sha256 of the copy of {source.name}",
        )
        promote(session, staged, destination, digest)
    finally:
        session.shell.attempt(f"rm -f {quote(staged)}")


def promote(session: Session, staged: str, destination: str, sha256: str | None = None) -> None:
    """Rename a file that was made beside its destination. A link there is replaced."""
    record = read_record(session)
    exists = session.shell.attempt(f"[ -e {quote(destination)} ]").ok
    rename = f"temporary={quote(staged)} target={quote(destination)}; swap_in"
    steps = [*_note(record, destination, exists, sha256), _save(record), rename]
    _run(session, steps, doing=f"replacing {destination}")


def logged(command: str) -> str:
    """Wrap a long command to log to a file, so a dropped connection cannot end it by SIGPIPE."""
    log = paths.LAST_OUTPUT
    return (
        f"mkdir -p {paths.STATE}; (umask 077; : >{log})\n"
        f"status=0; sh -ec {quote(command)} >>{log} 2>&1 || status=$?\n"
        f'if [ "$status" = 0 ]; then cat {log}; else tail -n 40 {log} >&2; exit "$status"; fi'
    )


def _note(record: Record, path: str, exists: bool, sha256: str | None) -> list[str]:
    is_first = not record.wrote(path)
    original = record.note_file(path, exists=exists, sha256=sha256).original
    if not (is_first and original):
        return []
    return [
        f"mkdir -p {paths.ORIGINALS}; chmod 700 {paths.ORIGINALS}",
        f"duplicate {quote(path)} {quote(original)}",
    ]


def _save(record: Record) -> str:
    return _put(paths.RECORD, File.of(record.dump()))


def _put(path: str, file: File) -> str:
    return f"put {quote(path)} {file.mode:o} '{b64encode(file.content).decode()}'"


def _run(session: Session, steps: list[str], *, doing: str) -> None:
    try:
        session.shell.run("\n".join([_FUNCTIONS, *steps]), doing=doing, secret=True)
    finally:
        session.forget(HostFiles)
