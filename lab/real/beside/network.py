"""A network namespace that reaches only the guest, through the guest's second network card."""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lab.guest.tools import SEARCH_PATH, LabError, install_missing, run
from lab.real.inside.hand_over import MAC, SERVER

TAP = "guest"
_TUNSETIFF = 0x400454CA
_TAP_WITH_OFFLOADS = 0x2 | 0x1000 | 0x4000


@contextmanager
def second_card(folder: Path) -> Iterator[tuple[list[str], list[int]]]:
    """Start the server. Gives QEMU's arguments, and the descriptors that QEMU must inherit.

    The server ends when the last copy of the socket closes, which is when QEMU ends.
    """
    install_missing({"bwrap": "bubblewrap", "ip": "iproute2", "unshare": "util-linux"})
    ours, theirs = socket.socketpair()
    log = folder / "beside.log"
    with ours:
        with theirs, log.open("w") as output:
            subprocess.Popen(
                ["unshare", "-Urn", sys.executable, "-m", "lab.real.beside.server", folder],
                cwd=Path(__file__).parents[3],
                env={**os.environ, "PATH": SEARCH_PATH},
                stdin=theirs,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        received = socket.recv_fds(ours, 1, 1)[1]
        if not received:
            raise LabError(f"could not make a network for the controllers:\n{log.read_text()}")
        card = f"virtio-net-pci,netdev=beside,bus=pcie.0,addr=6,mac={MAC},romfile="
        try:
            netdev = f"tap,id=beside,fd={received[0]}"
            yield ["-netdev", netdev, "-device", card], [*received, ours.fileno()]
        finally:
            os.close(received[0])


def send_tap(parent: socket.socket) -> None:
    """Runs in the new namespace."""
    with open("/dev/net/tun", "r+b", buffering=0) as tap:
        fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", TAP.encode(), _TAP_WITH_OFFLOADS))
        run("ip", "-batch", "-", stdin=f"address add {SERVER[0]}/24 dev {TAP}\nlink set {TAP} up")
        socket.send_fds(parent, [b"."], [tap.fileno()])
