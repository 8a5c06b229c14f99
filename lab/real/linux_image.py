"""A small Debian disk image for the nested VM, with cloud-init, the guest agent and TPM tools."""

import os
import shlex
import shutil
from functools import partial
from pathlib import Path

from lab.guest.cache import cached
from lab.guest.debian import DEFAULT_MIRROR, SMALL_INITRAMFS, SUITE
from lab.guest.tools import DEBIAN_KEYRING, install_missing, run

PACKAGES = """
    systemd systemd-sysv systemd-boot-efi udev kmod dbus iproute2 openssh-server sudo zstd
    linux-image-cloud-amd64 initramfs-tools cloud-init qemu-guest-agent tpm2-tools
""".split()  # noqa: SIM905
BOOT_MIB, ROOT_MIB = 40, 600

# Every byte is uploaded, converted and cloned by an emulated processor, so little is kept.
FINISH = """
printf '%s\\n' virtio_pci virtio_blk ext4 >> /etc/initramfs-tools/modules
update-initramfs -u
echo 'LABEL=root / ext4 defaults,noatime 0 0' > /etc/fstab
printf '[Match]\\nName=en*\\n[Network]\\nDHCP=ipv4\\nLinkLocalAddressing=no\\nIPv6AcceptRA=no\\n' \
    > /etc/systemd/network/10-wired.network
cat > /etc/cloud/cloud.cfg.d/90-lab.cfg <<END
datasource_list: [NoCloud]
network: {config: disabled}
ssh_genkeytypes: [ed25519]
cloud_init_modules: [write_files, set_hostname, users_groups, ssh]
cloud_config_modules: [runcmd]
cloud_final_modules: [scripts_user]
END
systemctl enable systemd-networkd
systemctl mask systemd-networkd-wait-online.service sshd-keygen.service e2scrub_reap.service \
    e2scrub_all.timer fstrim.timer dpkg-db-backup.timer
rm -f /etc/ssh/ssh_host_* /etc/hostname /etc/resolv.conf
: > /etc/machine-id
mkdir -p /esp/EFI/BOOT /esp/loader/entries
cp /usr/lib/systemd/boot/efi/systemd-bootx64.efi /esp/EFI/BOOT/BOOTX64.EFI
mv /boot/vmlinuz-* /esp/linux
mv /boot/initrd.img-* /esp/initrd
printf 'linux /linux\\ninitrd /initrd\\noptions %s\\n' \
    'root=LABEL=root rw console=ttyS0 quiet tsc=reliable mitigations=off norandmaps nokaslr' \
    > /esp/loader/entries/debian.conf
cd /usr/lib/modules/*/kernel
rm -r fs/xfs fs/nfs* fs/smb fs/ceph fs/btrfs drivers/infiniband drivers/net/ethernet drivers/md \
    drivers/scsi net/netfilter net/sched arch/x86/kvm -f
depmod "$(ls /usr/lib/modules)"
rm -rf /usr/lib/udev/hwdb.* /usr/share/perl* /usr/lib/x86_64-linux-gnu/gconv /var/cache/* \
    /usr/lib/python3/dist-packages/babel/locale-data
"""

# As in a stock cloud image, only cloud-init and netplan set the network up.
AS_WORKSTATION = """
sed -i '/^network:/d' /etc/cloud/cloud.cfg.d/90-lab.cfg
rm /etc/systemd/network/10-wired.network
rm -rf drivers/gpu drivers/media drivers/net/wireless drivers/staging drivers/iio sound
depmod "$(ls /usr/lib/modules)"
"""

# One fakeroot session, so that the owners in the archive reach the filesystem without root.
ASSEMBLE = f"""
mkdir root && tar -xpf root.tar --numeric-owner -C root
truncate -s {BOOT_MIB + ROOT_MIB + 2}M disk.raw
printf '%s\\n' 'label: gpt' 'start=1M, size={BOOT_MIB}M, type=uefi' 'size={ROOT_MIB}M' \
    | sfdisk -q disk.raw
mformat -i disk.raw@@1M -T {BOOT_MIB * 2048} ::
mcopy -i disk.raw@@1M -s root/esp/* ::
rm -r root/esp
mke2fs -q -t ext4 -L root -d root -E offset={(BOOT_MIB + 1) << 20},nodiscard disk.raw {ROOT_MIB}M
"""


def linux_image() -> Path:
    recipe = [SUITE, *PACKAGES, SMALL_INITRAMFS, FINISH, ASSEMBLE]
    return cached("linux-image", recipe, _build) / "disk.qcow2"


def workstation_image() -> Path:
    """The same with netplan, and with the full kernel, since the cloud kernel has no USB."""
    packages = [name.replace("-cloud-", "-") for name in (*PACKAGES, "netplan.io")]
    build = partial(_build, packages=packages, finish=FINISH + AS_WORKSTATION)
    recipe = [SUITE, *packages, SMALL_INITRAMFS, FINISH, AS_WORKSTATION, ASSEMBLE]
    return cached("workstation-image", recipe, build) / "disk.qcow2"


def _build(folder: Path, packages: list[str] = PACKAGES, finish: str = FINISH) -> None:
    install_missing({"mformat": "mtools"})
    run(
        "mmdebstrap",
        "--mode=unshare",
        "--variant=essential",
        f"--keyring={DEBIAN_KEYRING}",
        f"--include={','.join(packages)}",
        "--dpkgopt=force-unsafe-io",
        *(f"--dpkgopt=path-exclude=/usr/share/{part}/*" for part in ("doc", "man", "locale")),
        f"--setup-hook={SMALL_INITRAMFS}",
        f'--customize-hook=chroot "$1" sh -ec {shlex.quote(finish)}',
        SUITE,
        folder / "root.tar",
        os.environ.get("LAB_DEBIAN_MIRROR", DEFAULT_MIRROR),
    )
    run("fakeroot", "sh", "-ec", ASSEMBLE, cwd=folder)
    compress = ("-c", "-o", "compression_type=zstd")
    run("qemu-img", "convert", *compress, "-O", "qcow2", "disk.raw", "disk.qcow2", cwd=folder)
    shutil.rmtree(folder / "root")
    (folder / "root.tar").unlink()
    (folder / "disk.raw").unlink()
