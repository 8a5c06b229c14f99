"""Running commands and waiting for things."""

import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from lab.standin.api import ApiError
from lab.standin.processes import end

T = TypeVar("T")
LONGEST_RUN = 600


@dataclass(frozen=True)
class Result:
    returncode: int
    output: str  # stdout and stderr together


def finish(process: "subprocess.Popen[str]", timeout: float = LONGEST_RUN) -> Result:
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        end(process)
    return Result(process.returncode, output)


def wait_until(look: Callable[[], T | None], what: str = "a condition", timeout: float = 120) -> T:
    """Return the first true value of `look`. A server that is not up yet counts as false."""
    deadline, pause, seen = time.monotonic() + timeout, 0.02, ""
    while time.monotonic() < deadline:
        try:
            if value := look():
                return value
        except (ApiError, ConnectionError) as error:
            seen = f": {error}"
        time.sleep(pause)
        pause = min(pause * 1.3, 0.25)
    raise TimeoutError(f"waited {timeout:g} s for {what}{seen}")


def accepts(address: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((address, port), timeout=5):
        return True
    return False
