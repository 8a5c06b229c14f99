"""A file's content and mode, and the diff between two of them."""

import re
from dataclasses import dataclass
from difflib import unified_diff
from hashlib import sha256
from typing import Self

_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")
_BOOTSTRAP_TOKEN = re.compile(r"\b[a-z0-9]{6}\.[a-z0-9]{16}\b")
_SECRET_VALUE = re.compile(
    r"(\b(?:\w*password|pass|\w*token|\w*secret|auth|authorization|certificateKey)\"?\s*[=:]\s*)\S.*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class File:
    content: bytes
    mode: int = 0o644

    @classmethod
    def of(cls, text: str, mode: int = 0o644) -> Self:
        return cls(text.encode(errors="surrogateescape"), mode)

    @property
    def text(self) -> str:
        return self.content.decode(errors="surrogateescape")

    @property
    def sha256(self) -> str:
        return sha256(self.content).hexdigest()


def diff(path: str, old: File | None, new: File | None) -> str:
    """A unified diff with secrets masked. None stands for no file."""
    lines = [f"--- {path if old else '/dev/null'}", f"+++ {path if new else '/dev/null'}"]
    if old and new and old.mode != new.mode:
        lines.append(f"mode {old.mode:04o} -> {new.mode:04o}")
    body = list(unified_diff(_lines(old), _lines(new), lineterm="", n=2))[2:]
    return "\n".join([*lines, *map(masked, body)])


def masked(text: str) -> str:
    return _SECRET_VALUE.sub(r"\1***", without_tokens(text))


def without_tokens(text: str) -> str:
    """Mask what is a secret by its shape: a URL's password, and a bootstrap token."""
    return _BOOTSTRAP_TOKEN.sub("***", _URL_CREDENTIALS.sub("***@", text))


def _lines(file: File | None) -> list[str]:
    if file is None:
        return []
    if b"\0" in file.content:
        return [f"({len(file.content)} bytes, sha256 {file.sha256})"]
    return file.content.decode(errors="replace").splitlines()
