"""Runs a command in a fork of a process that has already imported pyinfra and the library.

The imports are about half of a short run, and the tests make a thousand such runs.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import cycle
from pathlib import Path

from lab.standin.processes import spawn

PROGRAMS = ("pyinfra", "pyinfra-kubevirt", "python")
_PYTHONPATH = os.environ.get("PYTHONPATH")
_running: list["subprocess.Popen[bytes]"] = []


def can_run(program: str) -> bool:
    """A test that changes PYTHONPATH wants other code than what the servers have imported."""
    is_same_code = os.environ.get("PYTHONPATH") == _PYTHONPATH
    return program in PROGRAMS and is_same_code and not os.environ.get("LAB_COLD_START")


def run(
    words: Sequence[str], env: Mapping[str, str], cwd: Path, *, merged: bool, timeout: float
) -> "subprocess.CompletedProcess[str]":
    """`python` takes a script and its arguments. With `merged`, `stdout` has both outputs."""
    script = words[1:] if Path(words[0]).name == "python" else words
    request = json.dumps({"words": script, "env": env, "cwd": str(cwd)}).encode()
    ours, theirs = socket.socketpair()
    ours.settimeout(timeout)
    with (
        tempfile.TemporaryFile("a+") as stdout,
        tempfile.TemporaryFile("a+") as stderr,
        ours,
        ours.makefile() as report,
    ):
        with theirs:
            files = stdout, stdout if merged else stderr, theirs
            socket.send_fds(next(_servers()), [request], [each.fileno() for each in files])
        if not (process_id := report.readline()):
            raise RuntimeError("the preloading server has died; LAB_COLD_START=1 shows the cause")
        try:
            status = int(report.readline())
        except BaseException:
            with suppress(ProcessLookupError):
                os.kill(int(process_id), signal.SIGKILL)
            raise
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(words, status, stdout.read(), stderr.read())


@cache
def _servers() -> Iterator[socket.socket]:
    """Two take turns, so that a run and its rerun order their sets differently, as real ones do."""
    return cycle([_start_server(), _start_server()])


def _start_server() -> socket.socket:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    # -P keeps this folder's modules out of the commands' reach.
    server = sys.executable, "-P", Path(__file__).with_name("preload_server.py")
    # Nothing that is read at import may come from the developer's home or environment.
    env = {key: os.environ[key] for key in ("PATH", "PYTHONPATH", "LANG") if key in os.environ}
    with theirs:
        # pyinfra decides at import whether it writes to a terminal.
        streams = {"stdin": theirs, "stdout": subprocess.DEVNULL}
        _running.append(spawn(*server, **streams, env=env | {"HOME": "/nonexistent"}))
    return ours
