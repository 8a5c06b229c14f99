"""Scripts that leave a word in each place where a guest keeps state, and read it back.

The guest has a disk `photos` with a filesystem, and a blank disk `scratch`. Its image has no
mkfs, so the file on the blank disk is in a tar archive.
"""

from lab.guest.tools import run

EFI_VARIABLE = "/sys/firmware/efi/efivars/Mark-6c616230-0000-4000-8000-000000000014"
TPM_INDEX = "0x1500014"
PHOTOS, SCRATCH = "/dev/disk/by-id/virtio-photos", "/dev/disk/by-id/virtio-scratch"
PLACES = ("system", "photos", "scratch", "efi", "tpm")

IDENTITY = "cd /sys/class; cat dmi/id/product_uuid dmi/id/product_serial net/en*/address"
SIZES = f"blockdev --getsize64 /dev/$(lsblk -no pkname /dev/disk/by-label/root) {PHOTOS} {SCRATCH}"
_MOUNT = f"mountpoint -q /mnt || mount {PHOTOS} /mnt"
# As `chattr -i`, which the image lacks. The kernel makes each EFI variable immutable.
_UNLOCK = "import fcntl, sys; fcntl.ioctl(open(sys.argv[1]), 0x40086602, bytes(8))"

READ = f"""
{_MOUNT}
cat /root/mark || echo none
cat /mnt/mark || echo none
tar -xOf {SCRATCH} mark || echo none
cat {EFI_VARIABLE} > /run/variable && tail -c +5 /run/variable || printf none; echo
tpm2_nvread {TPM_INDEX} -C o -s 6 || printf none; echo
"""


def write(word):
    """The word has six letters. Nothing is synced, so only a clean shutdown is sure to keep it."""
    # The first four bytes of an EFI variable are its attributes; 7 makes it outlast a power-off.
    return f"""
    test ! -e {EFI_VARIABLE} || python3 -c '{_UNLOCK}' {EFI_VARIABLE}
    /usr/bin/printf '\\007\\0\\0\\0{word}' > {EFI_VARIABLE}
    tpm2_nvreadpublic {TPM_INDEX} || tpm2_nvdefine {TPM_INDEX} -C o -s 6 -a 'ownerread|ownerwrite'
    printf {word} | tpm2_nvwrite {TPM_INDEX} -C o -i-
    {_MOUNT}
    echo {word} | tee /root/mark /mnt/mark
    tar -cf {SCRATCH} -C /root mark
    """


def everywhere(word):
    return dict.fromkeys(PLACES, word)


def photos_image(folder):
    """An image of 24 MiB with an empty filesystem."""
    run("mke2fs", "-q", "-t", "ext4", "photos.raw", "24M", cwd=folder)
    run("qemu-img", "convert", "-f", "raw", "-O", "qcow2", "photos.raw", "photos.qcow2", cwd=folder)
    return folder / "photos.qcow2"
