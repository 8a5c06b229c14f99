"""Debian's packages, unpacked into the cache and not installed, so that no service starts."""

import fcntl
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from lab.programs import cache


def unpacked(package: str) -> Path:
    """The folder that holds a package, and those of its libraries that this machine lacks."""
    root = cache() / package
    cache().mkdir(parents=True, exist_ok=True)
    with (cache() / f"{package}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not root.exists():
            print(f"Unpacking {package} into {root}", file=sys.stderr, flush=True)
            with tempfile.TemporaryDirectory(dir=cache()) as folder:
                _unpack(package, Path(folder)).rename(root)
    return root


def _unpack(package: str, folder: Path) -> Path:
    def apt(*arguments: str) -> str:
        # Lists of its own, so that it needs no root and changes nothing on this machine.
        private = ["-o", f"Dir::State::Lists={folder}/lists", "-o", f"Dir::Cache={folder}/cache"]
        command = ["apt-get", *private, *arguments]
        return subprocess.run(
            command, cwd=folder, check=True, capture_output=True, text=True
        ).stdout

    (folder / "lists/partial").mkdir(parents=True)
    (folder / "cache/archives/partial").mkdir(parents=True)
    apt("update")
    plan = apt("install", "--simulate", "--no-install-recommends", package)
    apt("download", package, *re.findall(r"(?m)^Inst (lib\S+)", plan))
    for archive in folder.glob("*.deb"):
        subprocess.run(["dpkg", "-x", archive, folder / "root"], check=True)
    return folder / "root"
