"""Imports pyinfra and the library once, then forks a process for each command that it is sent.

Each request is JSON on standard input, a socket. It comes with three descriptors: the command's
two outputs, and a socket that gets the command's process id and then its exit status.
"""

import atexit
import ctypes
import gc
import json
import os
import runpy
import signal
import socket
import sys
import tempfile
from importlib import import_module
from typing import Any

# pyinfra's command comes first, as it does in a real start, because it applies gevent's patches.
MODULES = (
    "pyinfra_cli.main",
    "pyinfra_kubevirt.deploys",
    *(f"pyinfra_kubevirt.cli.{name}" for name in ("doctor", "drift", "guest", "status")),
)
LONGEST_REQUEST = 1 << 17
# gevent replaces these with versions that need its event loop to run.
_plain_fork, _waitpid, _set_signal = os.fork, os.waitpid, signal.signal
_PR_SET_PDEATHSIG = 1


def _fork() -> int:
    """Fork a child that dies with its parent."""
    if (child := _plain_fork()) == 0:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    return child


def next_command(requests: socket.socket) -> tuple[Any, list[int]]:
    """Serve until the client is gone. This returns only in a process that is to run a command."""
    _set_signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        text, descriptors, _, _ = socket.recv_fds(requests, LONGEST_REQUEST, 3)
        if not text:
            os._exit(0)
        if _fork() == 0:
            _set_signal(signal.SIGCHLD, signal.SIG_DFL)
            _fork_and_report(descriptors[2])
            return json.loads(text), descriptors[:2]
        for descriptor in descriptors:
            os.close(descriptor)


def _fork_and_report(report: int) -> None:
    """Return in a child. The parent waits for it, and ends."""
    if (child := _fork()) == 0:
        os.close(report)
        return
    try:
        os.write(report, b"%d\n" % child)
        os.write(report, b"%d\n" % os.waitstatus_to_exitcode(_waitpid(child, 0)[1]))
    finally:
        os._exit(0)


def become(command: Any, outputs: list[int]) -> None:
    """Give this process what a new one would have got."""
    for number, descriptor in enumerate([os.open(os.devnull, os.O_RDONLY), *outputs]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(command["cwd"])
    os.environ.clear()
    os.environ.update(command["env"])
    sys.argv, tempfile.tempdir = command["words"], None
    import_module("gevent").reinit()


def run_to_its_end(script: str) -> None:
    """End as Python would, but without freeing each object, which copies every shared page."""
    status = 0
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as end:
        if not isinstance(end.code, int | None):
            raise
        status = end.code or 0
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def main() -> None:
    requests = socket.socket(fileno=sys.stdin.fileno())
    for name in MODULES:
        import_module(name)
    gc.freeze()
    command, outputs = next_command(requests)
    requests.detach()
    become(command, outputs)
    run_to_its_end(sys.argv[0])


if __name__ == "__main__":
    main()
