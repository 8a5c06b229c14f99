"""Cuts one key out of a file of OpenPGP keys (RFC 4880), so that the host needs no gpg.

Nothing is verified here. apt checks signatures, and ignores a subkey that the key did not sign.
"""

import re
from base64 import b64decode
from collections.abc import Iterator
from hashlib import sha1

_PUBLIC_KEY = 6
_PARTS_OF_A_KEY = {2: "signature", 13: "user id", 14: "subkey", 17: "attribute"}
_ARMOUR = re.compile(rb"^-----BEGIN PGP PUBLIC KEY BLOCK-----(.*?)^-----END", re.M | re.S)


def keys(file: bytes) -> dict[str, bytes]:
    """Each version 4 key by its fingerprint, as a binary keyring. Bad data is a ValueError."""
    found: dict[str, bytes] = {}
    fingerprint = None
    for tag, body, packet in _packets(_binary(file)):
        if tag == _PUBLIC_KEY and body.startswith(b"\x04") and len(body) < 1 << 16:
            fingerprint = sha1(b"\x99" + len(body).to_bytes(2) + body).hexdigest().upper()
        elif tag not in _PARTS_OF_A_KEY:
            fingerprint = None
        if fingerprint:
            found[fingerprint] = found.get(fingerprint, b"") + packet
    return found


def _binary(file: bytes) -> bytes:
    blocks = [
        b"".join(line for line in block.splitlines() if b":" not in line and line[:1] != b"=")
        for block in _ARMOUR.findall(file)
    ]
    return b"".join(b64decode(block + b"==") for block in blocks) if blocks else file


def _packets(data: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    while data:
        tag, start, length = _header(data[:6].ljust(6, b"\0"))
        if start + length > len(data):
            raise ValueError("it is cut short")
        yield tag, data[start : start + length], data[: start + length]
        data = data[start + length :]


def _header(head: bytes) -> tuple[int, int, int]:
    """A packet's tag, the size of its header and the size of its body."""
    if head[0] >> 6 == 0b10 and head[0] & 3 != 3:
        size = 1 << (head[0] & 3)
        return head[0] >> 2 & 15, 1 + size, int.from_bytes(head[1 : 1 + size])
    if head[0] >> 6 == 0b11:
        tag = head[0] & 63
        if head[1] < 192:
            return tag, 2, head[1]
        if head[1] < 224:
            return tag, 3, ((head[1] - 192) << 8) + head[2] + 192
        if head[1] == 255:
            return tag, 6, int.from_bytes(head[2:])
    raise ValueError("it is not an OpenPGP key")
