"""The real programs that the rigs run, from conda-forge, kept in the user's cache."""

import fcntl
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

KUBERNETES_VERSION = "1.34.3"
OLDER_KUBERNETES_VERSION = "1.33.4"
PACKAGES = (
    f"kubernetes-server =={KUBERNETES_VERSION}",
    f"kubernetes-client =={KUBERNETES_VERSION}",
    "etcd",
    "minio-server",
    "openssh",
    "bubblewrap",
)


def cache() -> Path:
    """The folder for everything that the rigs download or build."""
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(base) / "pyinfra-kubevirt" / "lab"


def ensure() -> Path:
    """Install the programs unless they are there, and return their `bin` folder."""
    return _ensure(cache() / "programs", PACKAGES)


def ensure_older_kubernetes() -> Path:
    """The same for the Kubernetes from which the lab upgrades."""
    packages = [f"kubernetes-{part} =={OLDER_KUBERNETES_VERSION}" for part in ("server", "client")]
    return _ensure(cache() / "older-kubernetes", packages)


def ensure_powershell() -> Path:
    return _ensure(cache() / "powershell", ["powershell"])


def _ensure(prefix: Path, packages: Sequence[str]) -> Path:
    stamp, wanted = prefix / "installed.txt", "\n".join(packages)
    cache().mkdir(parents=True, exist_ok=True)
    with (cache() / "programs.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != wanted:
            print(f"Installing {', '.join(packages)} into {prefix}", file=sys.stderr, flush=True)
            # In a process of its own: rattler's threads do not mix with gevent or fork.
            subprocess.run([sys.executable, "-P", __file__, str(prefix), *packages], check=True)
            stamp.write_text(wanted)
    return prefix / "bin"


async def _install(prefix: Path, packages: Sequence[str]) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, cache_dir=cache() / "packages", show_progress=False)


if __name__ == "__main__":
    import asyncio

    asyncio.run(_install(Path(sys.argv[1]), sys.argv[2:]))
    os._exit(0)  # rattler's worker threads can crash an orderly interpreter exit
