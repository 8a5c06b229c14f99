"""The opening exchange of RDP and of SSH. An open port proves nothing: a proxy can hold it."""

import struct
from typing import Protocol

_TLS, _CREDSSP, _CREDSSP_EARLY_AUTH = 1, 2, 8
_SECURITY = {0: "standard RDP security", _TLS: "TLS", _CREDSSP: "NLA", _CREDSSP_EARLY_AUTH: "NLA"}
_CONNECTION_REQUEST, _CONNECTION_CONFIRM = 0xE0, 0xD0
_NEGOTIATION_REQUEST, _NEGOTIATION_RESPONSE, _NEGOTIATION_FAILURE = 1, 2, 3
_FAILURES = {
    1: "it requires TLS",
    2: "it does not allow TLS",
    3: "it has no certificate",
    4: "it found the request inconsistent",
    5: "it requires NLA",
    6: "it requires a client certificate",
}
_TPKT = struct.Struct(">BxH")


class Peer(Protocol):
    def sendall(self, data: bytes, /) -> None: ...

    def recv(self, size: int, /) -> bytes: ...


class NoGreeting(OSError):
    pass


def negotiate_rdp(peer: Peer) -> str:
    """Negotiate as a current RDP client does (MS-RDPBCGR 2.2.1.1). Return the agreed security."""
    offer = struct.pack("<BxHI", _NEGOTIATION_REQUEST, 8, _TLS | _CREDSSP | _CREDSSP_EARLY_AUTH)
    request = struct.pack("BB5x", 6 + len(offer), _CONNECTION_REQUEST) + offer
    peer.sendall(_TPKT.pack(3, _TPKT.size + len(request)) + request)
    header = _at_least(peer, _TPKT.size)
    version, length = _TPKT.unpack_from(header)
    if version != 3 or not 11 <= length <= 260:
        raise NoGreeting(f"what answers is not RDP: it begins {header[: _TPKT.size]!r}")
    return agreed_security(_at_least(peer, length, header)[_TPKT.size : length])


def agreed_security(confirm: bytes) -> str:
    if len(confirm) < 7 or confirm[1] & 0xF0 != _CONNECTION_CONFIRM:
        raise NoGreeting("the server did not confirm the connection")
    if len(confirm) == 7:
        return _SECURITY[0]
    kind, value = struct.unpack_from("<B3xI", confirm, 7) if len(confirm) >= 15 else (0, 0)
    if kind == _NEGOTIATION_FAILURE:
        raise NoGreeting(f"the server refused: {_FAILURES.get(value, f'code {value}')}")
    if kind != _NEGOTIATION_RESPONSE or value not in _SECURITY:
        raise NoGreeting("the server's answer is not a negotiation response to our offer")
    return _SECURITY[value]


def greet_ssh(peer: Peer) -> str:
    if (start := _at_least(peer, 7)[:7]) not in (b"SSH-2.0", b"SSH-1.9"):
        raise NoGreeting(f"what answers is not SSH: it begins {start!r}")
    return "SSH 2"


def _at_least(peer: Peer, count: int, received: bytes = b"") -> bytes:
    """A stream through the API server gives whole messages, however little is asked for."""
    while len(received) < count:
        if not (more := peer.recv(count - len(received))):
            raise NoGreeting("the connection was accepted and then closed without an answer")
        received += more
    return received
