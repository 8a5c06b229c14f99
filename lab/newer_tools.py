"""The lab guest with Debian 13's builds of what Ubuntu 26.04 changed: dracut, sudo-rs, uutils."""

from pathlib import Path

from lab.guest import debian
from lab.guest.disk import disk_of
from lab.guest.machine import Guest
from lab.guest.tools import install_for_the_guest, run
from lab.real.archive_packages import downloaded

_SUDO_RS = "/usr/lib/cargo/bin/sudo"
_NEWER_SUITE = "forky"

_PACKAGES = [
    *(name for name in debian.SYSTEM if name != "initramfs-tools"),
    *debian.STAND_IN,
    *("dracut", "sudo-rs", "rust-coreutils"),
]

# dracut is a long shell script, so each step that it can skip saves much time under emulation.
_SMALL_INITRAMFS = f"""
mkdir -p "$1/etc/dracut.conf.d"
cat > "$1/etc/dracut.conf.d/lab.conf" <<END
drivers+=" {" ".join(debian.INITRAMFS_MODULES)} "
omit_dracutmodules+=" i18n terminfo hwdb qemu virtfs virtiofs nvdimm lunmask resume dm "
omit_dracutmodules+=" kernel-modules-extra overlay-root shutdown usrmount "
omit_dracutmodules+=" systemd-battery-check systemd-pcrphase "
compress="zstd -1 -q"
nofscks=yes
do_strip=no
do_hardlink=no
early_microcode=no
END
"""

# As on Ubuntu, later images hold only what this host needs, and cp, mv and rm stay GNU's.
_FINISH = f"""
{debian.USER_AND_GRUB}
release=$(ls /lib/modules)
dracut --force --no-hostonly "/boot/initrd.img-$release" "$release"
printf '%s\\n' hostonly=yes hostonly_cmdline=no >> /etc/dracut.conf.d/lab.conf
chmod 4755 {_SUDO_RS}
ln -sf {_SUDO_RS} /usr/bin/sudo
for name in $(ls /usr/lib/cargo/bin/coreutils | grep -vxE 'cp|mv|rm'); do
    [ ! -e "/usr/bin/$name" ] || ln -sf coreutils "/usr/bin/$name"
done
"""


def base_disk() -> Path:
    system = debian.system("newer-tools-debian", _PACKAGES, _SMALL_INITRAMFS, _FINISH)
    return disk_of(system, "newer-tools-disk") / "disk.qcow2"


class NewerToolsGuest(Guest):
    def __init__(self) -> None:
        super().__init__("newer-tools-guest")

    def up(self) -> None:
        if not self.disk.exists():
            install_for_the_guest()
            self.folder.mkdir(parents=True, exist_ok=True)
            run("qemu-img", "create", "-f", "qcow2", "-F", "qcow2", "-b", base_disk(), self.disk)
        super().up()

    def use_debians_sudo_rs(self) -> None:
        self.sudo(f"ln -sf {_SUDO_RS} /usr/bin/sudo")

    def use_newer_sudo_rs(self) -> None:
        """Switch to the sudo-rs of Debian's next release.

        Unlike Debian 13's, it words its messages and takes a password as Ubuntu 26.04's does.
        """
        (package,) = downloaded(_NEWER_SUITE, "sudo-rs").glob("*.deb")
        self._send(
            package.read_bytes(),
            "cat > /run/sudo-rs.deb; dpkg-deb --extract /run/sudo-rs.deb /opt/sudo-rs; "
            f"chmod 4755 /opt/sudo-rs{_SUDO_RS}; ln -sf /opt/sudo-rs{_SUDO_RS} /usr/bin/sudo",
        )
