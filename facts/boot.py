"""What the next boot would use."""

from collections.abc import Iterable
from shlex import quote

from pyinfra.api.facts import FactBase

from pyinfra_kubevirt.facts._script import script, sections
from pyinfra_kubevirt.host import paths
from pyinfra_kubevirt.host.boot import BootState, Image, asking_for_a_passphrase
from pyinfra_kubevirt.host.grub import next_boot


class BootSetup(FactBase[BootState]):
    """GRUB's next entry, the images in /boot, and what stands in the way of a reboot."""

    default = BootState

    def command(self) -> str:
        return script("dracut", "boot")

    def process(self, output: Iterable[str]) -> BootState:
        seen = sections(output)
        programs = {path.rpartition("/")[2] for path in seen["programs"]}
        locked = asking_for_a_passphrase(seen["crypttab"])
        if set(seen["zfs encryption"]) - {"off", "-"}:
            locked.append("the root filesystem")
        return BootState(
            has_grub="grub-mkconfig" in programs and bool(seen["grub"]),
            has_initramfs_tools="mkinitramfs" in programs,
            uses_dracut=bool(seen["dracut"]),
            grub_environment="\n".join(seen["grubenv"]),
            entry=next_boot("\n".join(seen["grub"]), "\n".join(seen["grubenv"])),
            newest_release=next((x.partition("initrd.img-")[2] for x in seen["newest"]), None),
            images={
                path: Image(int(size), int(modified), stamp)
                for path, size, modified, stamp in (line.rsplit(" ", 3) for line in seen["images"])
            },
            free_bytes=int(next(iter(seen["free"]), 0)),
            booted_at=int(next(iter(seen["booted"]), 0)),
            locked_disks=tuple(locked),
            qemu_processes=len(seen["qemu"]),
        )


class InitramfsBinding(FactBase[str]):
    """The digest of the binding in an image: empty if it has none, `unreadable` if it is broken."""

    default = str

    def command(self, image: str) -> str:
        # lsinitramfs prints names. dracut's lsinitrd prints lines like those of `ls -l`.
        names = r"s/ -> .*//; s/.* //; s,^(squashfs|erofs)-root/,,"
        return (
            f"listing=$(lsinitramfs {quote(image)} 2>/dev/null) ||\n"
            f"    listing=$(lsinitrd {quote(image)} 2>/dev/null) || {{ echo unreadable; exit; }}\n"
            "printf '%s\\n' \"$listing\" | "
            f"sed -En '{names}; s,^{paths.INITRAMFS_WITNESS}/,,p; /^init$/p'; echo listed"
        )

    def process(self, output: Iterable[str]) -> str:
        lines = set(filter(None, output))
        return next(iter(lines - {"init", "listed"}), "") if "init" in lines else "unreadable"
