"""SELinux labels."""

from collections.abc import Iterable
from shlex import quote

from pyinfra.api.facts import FactBase


class FolderLabel(FactBase[str | None]):
    """A folder's SELinux type: empty if the folder is missing, None if SELinux is off."""

    def command(self, folder: str) -> str:
        label = f"stat -Lc %C {quote(folder)} 2>/dev/null"
        return f'[ ! -e /sys/fs/selinux/enforce ] || echo "label $({label})"'

    def process(self, output: Iterable[str]) -> str | None:
        fields = "".join(output).split(":")
        return fields[2] if len(fields) > 2 else ""
