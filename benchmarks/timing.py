"""Running a command, and what it cost."""

import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    megabytes: float


def cost_of(start: Callable[[], "subprocess.Popen[str]"]) -> Cost:
    """The command must succeed: a failed run is no measure of anything."""
    began, process = time.monotonic(), start()
    chunks, peak = [], 0.0
    # Not by line: a look at /proc for each of thousands would count against the command.
    while process.stdout and (chunk := os.read(process.stdout.fileno(), 1 << 20)):
        chunks.append(chunk)
        peak = _peak_megabytes(process.pid) or peak
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.monotonic() - began
    process.returncode = os.waitstatus_to_exitcode(status)
    if status:
        output = b"".join(chunks).decode(errors="replace")
        sys.exit(f"{process.args!r} failed:\n{output[-4000:]}")
    return Cost(seconds, usage.ru_utime + usage.ru_stime, peak)


def _peak_megabytes(pid: int) -> float:
    """Zero once it has ended. rusage's peak will not do: it starts from the parent's size."""
    found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) / 1024 if found else 0


class Series:
    def __init__(self, values: Iterable[float] = ()) -> None:
        self.values = list(values)

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def __str__(self) -> str:
        return f"{self.median:.2f} s ({min(self.values):.2f} to {max(self.values):.2f})"


@dataclass(frozen=True)
class Row:
    measure: str
    result: str
    target: str = ""
    holds: bool | None = None


def memory_row(measure: str, megabytes: float) -> Row:
    return Row(measure, f"{megabytes:.0f} MB", "under 250 MB", megabytes < 250)


def say(message: str) -> None:
    print(f"bench: {message}", file=sys.stderr, flush=True)
