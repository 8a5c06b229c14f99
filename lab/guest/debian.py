"""Debian 13 for the guest: its root filesystem, and the packages it may install later."""

import os
import shlex
from pathlib import Path

from lab.guest.cache import cached
from lab.guest.tools import DEBIAN_KEYRING, run

SUITE = "trixie"
DEFAULT_MIRROR = "http://deb.debian.org/debian"

SYSTEM = """
    systemd systemd-sysv dbus udev kmod procps iproute2 openssh-server sudo e2fsprogs zstd
    linux-image-amd64 initramfs-tools grub-pc-bin grub2-common netplan.io
""".split()  # noqa: SIM905
# The stand-ins run on these. The product uses none of them.
STAND_IN = """
    python3 python3-yaml python3-cryptography python3-grpcio qemu-utils openssl bubblewrap tzdata
    dnsmasq-base
""".split()  # noqa: SIM905
# Downloaded with their dependencies and left uninstalled, for the guest's own apt mirror.
INSTALLABLE = """
    containerd runc containernetworking-plugins curl gpg ca-certificates conntrack iptables
    nftables socat ethtool pciutils restic lvm2
""".split()  # noqa: SIM905
# Unpacked into container images.
IMAGE_PARTS = ["etcd-server", "busybox-static", "libc6"]

# bochs is here so that the cards' own driver really competes with an early vfio-pci binding.
INITRAMFS_MODULES = ["virtio_pci", "virtio_blk", "ext4", "bochs"]

SMALL_INITRAMFS = """
mkdir -p "$1/etc/initramfs-tools/conf.d"
printf '%s\\n' MODULES=list COMPRESS=zstd COMPRESSLEVEL=1 RESUME=none BUSYBOX=n \
    > "$1/etc/initramfs-tools/conf.d/lab"
"""

USER_AND_GRUB = """\
useradd --create-home --shell /bin/bash --groups sudo lab
mkdir -p /boot/grub /out/installable /out/image-parts
cp -r /usr/lib/grub/i386-pc /boot/grub/
grub-mkimage -O i386-pc -p '(hd0,msdos1)/boot/grub' -o /out/core.img biosdisk part_msdos ext2
cp /usr/lib/grub/i386-pc/boot.img /out/"""

FINISH = f"""
printf '%s\\n' {" ".join(INITRAMFS_MODULES)} >> /etc/initramfs-tools/modules
update-initramfs -u
{USER_AND_GRUB}
apt-get clean
apt-get install -y --download-only --no-install-recommends {" ".join(INSTALLABLE)}
mv /var/cache/apt/archives/*.deb /out/installable/
cd /out/image-parts && apt-get download {" ".join(IMAGE_PARTS)}
"""


def debian() -> Path:
    """A folder with root.tar, GRUB's boot.img and core.img, installable/ and image-parts/."""
    return system("debian", SYSTEM + STAND_IN, SMALL_INITRAMFS, FINISH)


def system(name: str, packages: list[str], setup: str, finish: str) -> Path:
    """Build a system as root.tar, beside whatever the script `finish` leaves in its /out.

    `setup` runs first, with the empty root folder as $1. `finish` runs last, inside the system.
    """
    recipe = [SUITE, *packages, setup, finish]
    return cached(name, recipe, lambda folder: _bootstrap(folder, packages, setup, finish))


def _bootstrap(folder: Path, packages: list[str], setup: str, finish: str) -> None:
    run(
        "mmdebstrap",
        "--mode=unshare",
        "--variant=apt",
        f"--keyring={DEBIAN_KEYRING}",
        f"--include={','.join(packages)}",
        "--dpkgopt=force-unsafe-io",
        "--dpkgopt=path-exclude=/usr/share/man/*",
        "--dpkgopt=path-exclude=/usr/share/locale/*",
        f"--setup-hook={setup}",
        f'--customize-hook=chroot "$1" sh -ec {shlex.quote(finish)}',
        f"--customize-hook=sync-out /out {shlex.quote(str(folder))}",
        '--customize-hook=rm -r "$1/out"',
        SUITE,
        folder / "root.tar",
        os.environ.get("LAB_DEBIAN_MIRROR", DEFAULT_MIRROR),
    )
