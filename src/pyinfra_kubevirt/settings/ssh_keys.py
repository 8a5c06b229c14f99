"""Checks SSH public keys, and that cloud-init's user data lets them arrive.

No message quotes a key, because it may be a private key that was given by mistake.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from email import message_from_string
from email.mime.text import MIMEText
from pathlib import PurePath
from typing import Any

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_ssh_public_key

from pyinfra_kubevirt.settings.user_data import documents, is_mime

_MOST_BYTES = 100_000
_CONFIG_HEADER = re.compile(rb"(## template:.*\s+)?#cloud-config", re.IGNORECASE)


def checked_ssh_keys(value: object) -> tuple[str, ...]:
    """Return the keys in a text, or in a list of texts, that has one key on each line."""
    given = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(each, PurePath) for each in given):
        raise ValueError("expected the text of the .pub file, not its path; add .read_text()")
    texts = [each for each in given if isinstance(each, str)]
    if len(texts) < len(given):
        raise ValueError("expected public keys as text, or a list of them")
    text = "\n".join(each.removeprefix("\ufeff") for each in texts)
    if len(text.encode()) > _MOST_BYTES:
        raise ValueError(f"expected at most {_MOST_BYTES:,} bytes of keys")
    if "PRIVATE KEY" in text or "PuTTY-User-Key-File" in text:
        raise ValueError("this is a private key, which must stay with you; give the .pub file")
    if "BEGIN SSH2 PUBLIC KEY" in text:
        raise ValueError("this is PuTTY's format; convert it with `ssh-keygen -i -f FILE`")
    lines = (line.strip() for line in text.splitlines())
    keys = [line for line in lines if line and not line.startswith("#")]
    for number, key in enumerate(keys, 1):
        try:
            load_ssh_public_key(key.encode())
        except (ValueError, UnsupportedAlgorithm, NotImplementedError):
            raise ValueError(
                f"key {number} is not a whole public key; expected the one line of a .pub file, "
                "such as `ssh-ed25519 AAAA... me@desk`, with no options before it"
            ) from None
    return tuple(dict.fromkeys(keys))


def drops_default_user(user_data: str) -> bool:
    """Whether a cloud config lists its users without the default one, who gets the keys."""
    return any(map(_lacks_default_user, _cloud_configs(user_data)))


def _cloud_configs(user_data: str) -> Iterator[dict[str, Any]]:
    """Yield each cloud config that can be read. A template may be YAML only once it is rendered."""
    parts = message_from_string(user_data).walk() if is_mime(user_data) else [MIMEText(user_data)]
    for part in parts:
        content = part.get_payload(decode=True)
        if not isinstance(content, bytes):
            continue
        if part.get_content_type() == "text/cloud-config" or _CONFIG_HEADER.match(content):
            with suppress(ValueError):
                yield from (each for each in documents(content, "") if isinstance(each, dict))


def _lacks_default_user(config: dict[str, Any]) -> bool:
    if "users" not in config or "user" in config:
        return False
    users = config["users"] or []
    if isinstance(users, str):
        users = [name.strip() for name in users.split(",")]
    if not isinstance(users, list | dict):
        return False
    names = (each.get("name") if isinstance(each, dict) else each for each in users)
    return "default" not in names
