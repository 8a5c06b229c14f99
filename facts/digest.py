"""The digest of a file on the host."""

from shlex import quote

from pyinfra.api.facts import FactBase


class FileDigest(FactBase[str | None]):
    """A file's sha256, or None if there is no such file."""

    def command(self, path: str) -> str:
        return f"test ! -f {quote(path)} || sha256sum <{quote(path)}"

    def process(self, output: list[str]) -> str | None:
        return output[0].split()[0]
