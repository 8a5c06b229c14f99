"""A file in place of a volume's missing folder.

The kubelet would make such a folder anew, and KubeVirt a blank disk in it. It mounts no file.
"""

from collections.abc import Iterable
from shlex import join, quote

from pyinfra_kubevirt.runtime import Session

_TEXT = (
    "pyinfra-kubevirt has restored this cluster, but not the data of this volume. This file stands "
    "where its folder was, so that nothing starts on an empty volume."
)
_HAS_DATA = '[ -d "$folder" ] && [ "$(ls -A "$folder")" ]'


def among(session: Session, folders: Iterable[str]) -> list[str]:
    """Return the folders that have a placeholder in their place."""
    return _passing(session, folders, '[ -f "$folder" ]')


def with_data(session: Session, folders: Iterable[str]) -> list[str]:
    return _passing(session, folders, _HAS_DATA)


def with_file(session: Session, folders: Iterable[str], name: str) -> list[str]:
    return _passing(session, folders, f'[ -e "$folder"/{quote(name)} ]')


def script_for(folders: Iterable[str]) -> str:
    """Return a script that puts a placeholder in place of each folder that is missing or empty."""
    return (
        f"for folder in {join(folders)}; do\n"
        f'  if [ -f "$folder" ] || {{ {_HAS_DATA}; }}; then continue; fi\n'
        '  [ ! -d "$folder" ] || rmdir "$folder"\n'
        '  mkdir -p "${folder%/*}/"\n'
        f'  echo {quote(_TEXT)} >"$folder"\n'
        "done"
    )


def remove(session: Session, folders: Iterable[str]) -> None:
    session.shell.run(f"rm -f {join(folders)}", doing="removing the volumes' placeholders")


def _passing(session: Session, folders: Iterable[str], test: str) -> list[str]:
    if not (listed := join(folders)):
        return []
    script = f'for folder in {listed}; do if {test}; then printf "%s\\n" "$folder"; fi; done'
    return session.shell.read(script, doing="looking at the volumes").splitlines()
