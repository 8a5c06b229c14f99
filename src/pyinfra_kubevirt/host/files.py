"""A file's content and mode, and the diff between two of them."""

import re
from dataclasses import dataclass
from difflib import unified_diff
from hashlib import sha256
from typing import Self

from pyinfra_kubevirt.host.paths import FSTAB
from pyinfra_kubevirt.redaction import without_url_secrets

HEADER = "# Written by pyinfra-kubevirt. Its next run undoes any edit."
_PROXY_LOGIN = re.compile(r"(proxy\"?\s*=\s*\"?)(?!\w+://)\S*@", re.IGNORECASE)
# mount.cifs takes the password after the user's name.
_CIFS_PASSWORD = re.compile(r"(\buser(?:name)?=[^\s,%]*%)\S+", re.IGNORECASE)
_BOOTSTRAP_TOKEN = re.compile(r"\b[a-z0-9]{6}\.[a-z0-9]{16}\b")
_SECRET_KEY = (
    r"(\b(?:\w*pass(?:word|wd|phrase)2?|pass|\w*token|\w*secret|auth|authorization|certificateKey"
    r"|api.?key|cookie)\"?\s*[=:]\s*)"
)
_SECRET_VALUE = re.compile(rf"{_SECRET_KEY}\S.*", re.IGNORECASE)
_SECRET_LIST = re.compile(rf"{_SECRET_KEY}\[\n(?:.*\n){{0,100}}?\s*\]", re.IGNORECASE)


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
    # Each filesystem has its own way to put a password into fstab, so other mounts are not shown.
    context = 0 if path == FSTAB else 2
    body = list(unified_diff(_lines(old), _lines(new), lineterm="", n=context))[2:]
    return "\n".join([*lines, *map(masked, body)])


def masked(text: str) -> str:
    text = _PROXY_LOGIN.sub(r"\1***@", without_tokens(text))
    return _SECRET_VALUE.sub(r"\1***", _CIFS_PASSWORD.sub(r"\1***", text))


def without_tokens(text: str) -> str:
    """Mask what is a secret by its shape: a URL's password or signature, and a bootstrap token."""
    return _BOOTSTRAP_TOKEN.sub("***", without_url_secrets(text))


def _lines(file: File | None) -> list[str]:
    if file is None:
        return []
    if b"\0" in file.content:
        return [f"({len(file.content)} bytes, sha256 {file.sha256})"]
    text = file.content.decode(errors="replace")
    # Mask lists before diffing: a diff can show a list's values without the line that names it.
    return _SECRET_LIST.sub(r"\1***", text).splitlines()
