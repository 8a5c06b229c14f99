"""Builds the ISO that boots: a loader that wants a key, and a small Linux as Setup."""

import os
import shlex
import shutil
from pathlib import Path

from lab.guest.cache import cached
from lab.guest.debian import DEFAULT_MIRROR, SMALL_INITRAMFS, SUITE
from lab.guest.tools import DEBIAN_KEYRING, install_missing, run
from lab.windows import layout

HERE = Path(__file__).parent
PACKAGE_OF = layout.PACKAGE_OF | {
    "/usr/include/efi/efi.h": "gnu-efi",
    "cpio": "cpio",
    "gcc": "gcc",
    "mformat": "mtools",
    "objcopy": "binutils",
}
PACKAGES = """
    linux-image-amd64 initramfs-tools busybox zstd qemu-guest-agent libxml2-utils fdisk dosfstools
    wimtools
""".split()  # noqa: SIM905
FINISH = """
printf '%s\\n' ahci sd_mod sr_mod nvme virtio_pci virtio_blk virtio_net virtio_console e1000e \
    udf isofs vfat nls_cp437 nls_ascii nls_utf8 >> /etc/initramfs-tools/modules
echo BUSYBOX=y >> /etc/initramfs-tools/conf.d/lab
cat > /etc/initramfs-tools/hooks/lab <<'END'
#!/bin/sh
[ "$1" != prereqs ] || exit 0
. /usr/share/initramfs-tools/hook-functions
for name in qemu-ga xmllint sfdisk mkfs.fat wimlib-imagex blkid; do
    copy_exec "$(command -v $name)"
done
END
chmod +x /etc/initramfs-tools/hooks/lab
mkdir /out
cp /boot/vmlinuz-* /out/linux
mkinitramfs -o /out/initrd "$(ls /usr/lib/modules)"
"""
# El Torito cannot describe a larger boot image.
_EFI_IMAGE_SECTORS = 65_000


def windows_iso() -> Path:
    return cached("windows-iso", [HERE, _setup_system().name], _build) / "windows.iso"


def _setup_system() -> Path:
    return cached("windows-setup", [SUITE, *PACKAGES, SMALL_INITRAMFS, FINISH], _bootstrap)


def _bootstrap(folder: Path) -> None:
    run(
        *("mmdebstrap", "--mode=unshare", "--variant=essential", f"--keyring={DEBIAN_KEYRING}"),
        f"--include={','.join(PACKAGES)}",
        "--dpkgopt=force-unsafe-io",
        f"--setup-hook={SMALL_INITRAMFS}",
        f'--customize-hook=chroot "$1" sh -ec {shlex.quote(FINISH)}',
        f"--customize-hook=sync-out /out {shlex.quote(str(folder))}",
        *(SUITE, "/dev/null", os.environ.get("LAB_DEBIAN_MIRROR", DEFAULT_MIRROR)),
    )


def _build(folder: Path) -> None:
    install_missing(PACKAGE_OF)
    boot, efi_image = folder / "boot", folder / "efisys.bin"
    loader = boot / "EFI/BOOT/BOOTX64.EFI"
    loader.parent.mkdir(parents=True)
    shutil.copyfile(_setup_system() / "linux", boot / "linux")
    shutil.copytree(HERE / "inside", folder / "lab")
    # The kernel unpacks one archive after another.
    run("sh", "-ec", "find lab | cpio -o -H newc -R 0:0 >boot/initrd", cwd=folder)
    with (boot / "initrd").open("ab") as initrd:
        initrd.write((_setup_system() / "initrd").read_bytes())
    _compile_loader(folder, loader, "-DPROMPT")
    run("mformat", "-C", "-i", efi_image, "-T", str(_EFI_IMAGE_SECTORS), "::")
    run("mcopy", "-i", efi_image, "-s", *boot.iterdir(), "::")
    _compile_loader(folder, loader)
    layout.write_iso(folder / "windows.iso", boot=boot, efi_image=efi_image)


def _compile_loader(folder: Path, target: Path, *options: str) -> None:
    run(
        *("gcc", "-I/usr/include/efi", "-fpic", "-ffreestanding", "-fno-stack-protector"),
        *("-fshort-wchar", "-mno-red-zone", "-DGNU_EFI_USE_MS_ABI", *options),
        *("-c", HERE / "loader.c", "-o", folder / "loader.o"),
    )
    run(
        *("ld", "-shared", "-Bsymbolic", "-L/usr/lib", "-T/usr/lib/elf_x86_64_efi.lds"),
        *("/usr/lib/crt0-efi-x86_64.o", "loader.o", "-o", "loader.so", "-lefi", "-lgnuefi"),
        cwd=folder,
    )
    kept = (".text", ".sdata", ".data", ".rodata", ".dynamic", ".dynsym", ".rel*", ".reloc")
    sections = [word for section in kept for word in ("-j", section)]
    run("objcopy", *sections, "-O", "efi-app-x86_64", folder / "loader.so", target)
