"""HTTPS over sockets that someone else opens, such as channels of an SSH connection."""

import socket
from collections.abc import Callable

import urllib3
import websocket
from urllib3.connection import HTTPSConnection

from pyinfra_kubevirt.kube.credentials import Credentials, authorization

Dial = Callable[[str, int], socket.socket]

# With forwarding forbidden each connection is an SSH session, and sshd allows ten of those.
CONNECTIONS = 16
_STDOUT, _STDERR, _STATUS = 1, 2, 3


def pool_manager(credentials: Credentials, dial: Dial) -> urllib3.PoolManager:
    class Connection(HTTPSConnection):
        def _new_conn(self) -> socket.socket:
            sock = dial(credentials.host, credentials.port)
            sock.settimeout(60)
            return sock

    class Pool(urllib3.HTTPSConnectionPool):
        ConnectionCls = Connection

    manager = urllib3.PoolManager(
        ssl_context=credentials.tls,
        cert_reqs=credentials.tls.verify_mode,
        server_hostname=credentials.server_name,
        maxsize=CONNECTIONS,
        block=True,
        retries=False,
    )
    manager.pool_classes_by_scheme = {"https": Pool}
    return manager


def exec_streams(credentials: Credentials, dial: Dial, url: str) -> tuple[bytes, bytes, bytes]:
    """Output, errors and final status of a pod's `exec` subresource."""
    streams = {_STDOUT: b"", _STDERR: b"", _STATUS: b""}
    headers = authorization(credentials.current())
    raw = dial(credentials.host, credentials.port)
    raw.settimeout(60)
    with credentials.tls.wrap_socket(raw, server_hostname=credentials.server_name) as sock:
        peer = websocket.create_connection(
            url.replace("https", "wss", 1),
            socket=sock,
            header=headers,
            subprotocols=["v4.channel.k8s.io"],
        )
        while not streams[_STATUS]:
            opcode, frame = peer.recv_data()
            if opcode == websocket.ABNF.OPCODE_CLOSE:
                break
            if frame and frame[0] in streams:
                streams[frame[0]] += frame[1:]
    return streams[_STDOUT], streams[_STDERR], streams[_STATUS]
