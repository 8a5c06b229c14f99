"""The digests of files on the host."""

from collections.abc import Iterable
from shlex import join

from pyinfra.api.facts import FactBase


class FileDigests(FactBase[list[str | None]]):
    """The sha256 of each path; None where there is no such file."""

    default = list

    def command(self, paths: tuple[str, ...]) -> str:
        # OpenSSL uses the processor's own instructions, which coreutils may not.
        return f"""
digest() {{ openssl dgst -sha256 -r <"$1" 2>/dev/null || sha256sum <"$1"; }}
for path in {join(paths)}; do [ -f "$path" ] && digest "$path" || echo -; done"""

    def process(self, output: Iterable[str]) -> list[str | None]:
        return [None if line == "-" else line[:64] for line in output]
