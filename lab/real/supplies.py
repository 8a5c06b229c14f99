"""What the real lab installs: upstream's manifests and images, and containerd 2."""

import os
import shutil
from pathlib import Path

from lab.guest import hardware, packages
from lab.guest.cache import Ingredient
from lab.guest.supplies import supplies_disk
from lab.guest.tools import LabError
from lab.real import archive_packages, images
from lab.real.beside import images as beside
from lab.standin import mirror
from pyinfra_kubevirt import yamlio
from pyinfra_kubevirt.addons import pins
from pyinfra_kubevirt.cli import render_downloads
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.remote.downloads import fetch, sha256_of
from pyinfra_kubevirt.settings import Settings

VERSIONS = {"metrics_server_version": "v0.8.1"}
COREDNS_TAG = "v1.13.1"
COMPONENTS = ("local-path", "kubevirt", "cdi", "metrics-server", "metallb", "multus")
# Debian 13 has containerd 1.7. Its successor has version 2, as Ubuntu 24.04 does.
CONTAINERD_SUITE = "forky"

# With a Windows guest, so that the CD of virtio drivers is among the images.
_SETTINGS = Settings.from_data(VERSIONS | {"windows_vm_image_remote_path": "/srv/windows.iso"})
# The lab makes the control plane's images itself, and nothing here starts KubeVirt's exports.
_NOT_NEEDED = ("kube-", "pause", "virt-exportproxy")


def real_supplies_disk() -> Path:
    folders = images.obtain(image_names())
    containerd = archive_packages.downloaded(CONTAINERD_SUITE, "containerd")
    emulated = not hardware.has_kvm()

    def add(tree: Path) -> None:
        for old in (tree / "debian").glob("containerd_*.deb"):
            old.unlink()
        packages.debian_repository(tree / "debian", containerd)
        images.add_to_registry(tree / "registry", folders)
        # Only Calico's node keeps the stand-in image. Any other unknown image fails to pull.
        (tree / "registry/manifests/stand-in").rename(tree / "registry/manifests/node")
        if emulated:
            beside.replace_with_placeholders(tree / "registry")

    recipe: list[Ingredient] = [Path(__file__), Path(beside.__file__), f"emulated: {emulated}"]
    recipe += [folder.name for folder in (containerd, *folders.values())]
    return supplies_disk("real-supplies", add, recipe)


def image_names() -> list[str]:
    """Every upstream image that the install pulls, by the product's own list."""
    bundles = {
        name: yamlio.load_all(_file(pins.manifest(_SETTINGS, name)).read_text())
        for name in COMPONENTS
    }
    listed = [image for image in render_downloads.images(_SETTINGS, bundles) if image[0] != "#"]
    wanted = [image for image in listed if not images.short_name(image).startswith(_NOT_NEEDED)]
    return [*wanted, f"registry.k8s.io/coredns/coredns:{COREDNS_TAG}"]


def download_mirror(folder: Path) -> dict[str, str]:
    """Fill a download mirror, and give the digests of the files that the product has none for."""
    digests = {mirror.CALICO: mirror.build(folder)[mirror.CALICO]}
    virtctl = pins.virtctl(_SETTINGS, "x86_64")
    for download in (virtctl, *(pins.manifest(_SETTINGS, name) for name in COMPONENTS)):
        (folder / download.path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(_file(download), folder / download.path)
    return digests | {virtctl.path: sha256_of(folder / virtctl.path)}


def _file(download: pins.Download) -> Path:
    """A local copy if one of the two folders has it, or else upstream's download."""
    for variable, name in (
        ("PYINFRA_KUBEVIRT_UPSTREAM", download.path),
        ("LAB_IMAGES", Path(download.path).name),
    ):
        if (folder := os.environ.get(variable)) and (path := Path(folder, name)).is_file():
            return path
    try:
        return fetch(download)
    except Refusal as refusal:
        raise LabError(
            f"{refusal.findings[0].problem}\nThe real lab needs upstream's manifests and images. "
            f"Connect to the internet, or put {Path(download.path).name} and OCI archives of the "
            "images into a folder and name that folder in LAB_IMAGES. docs/lab.md has the details."
        ) from None
