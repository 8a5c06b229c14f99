"""Child processes that cannot outlive us."""

import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# The kernel signals a child when the *thread* that started it ends, so one thread starts them all.
_starter = ThreadPoolExecutor(1, "starter")


def spawn(*command: object, **options: Any) -> "subprocess.Popen[Any]":
    words = ["setpriv", "--pdeathsig", "KILL", *map(str, command)]
    options = {"stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT, **options}
    return _starter.submit(lambda: subprocess.Popen(words, **options)).result()


def end(process: "subprocess.Popen[Any]") -> None:
    process.kill()
    process.wait()


def free_port(address: str) -> int:
    with socket.create_server((address, 0)) as probe:
        return int(probe.getsockname()[1])
