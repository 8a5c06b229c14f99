"""The guest's second disk, which holds everything that a real host would download."""

import shutil
from pathlib import Path

from lab import programs
from lab.guest import images, packages
from lab.guest.cache import cached
from lab.guest.debian import debian
from lab.guest.tools import run


def signing_key() -> Path:
    return cached("signing-key", [], packages.signing_key)


def supplies_disk() -> Path:
    system, keys = debian(), signing_key()
    recipe = [
        system.name,
        keys / "fingerprint",
        programs.KUBERNETES_VERSION,
        *(Path(source) for source in (__file__, images.__file__, packages.__file__)),
    ]
    return cached("supplies", recipe, lambda folder: _build(folder, system, keys)) / "supplies.raw"


def _build(folder: Path, system: Path, keys: Path) -> None:
    work = folder / "work"
    tree, unpacked = work / "tree", work / "debian"
    for path in (tree, unpacked):
        path.mkdir(parents=True)

    binaries = programs.ensure()
    run("tar", "-xf", system / "root.tar", "-C", unpacked, f"./{images.LIBRARIES}")
    for package in system.glob("*/*.deb"):
        run("dpkg-deb", "--extract", package, unpacked)

    packages.debian_repository(tree / "debian", system / "installable")
    packages.kubernetes_repository(tree / "kubernetes", binaries, unpacked / "usr/lib/cni", keys)
    images.registry(tree / "registry", binaries, unpacked)

    run("chmod", "-R", "a+rX", tree)
    disk = folder / "supplies.raw"
    run(
        "mke2fs", "-q", "-t", "ext4", "-O", "^has_journal", "-L", "supplies", "-d", tree, disk, "2G"
    )
    shutil.rmtree(work)
