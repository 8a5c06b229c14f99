"""The kernels in GRUB's menu, which of them is to be tried, and whether GRUB can try one once."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from posixpath import basename

from pyinfra_kubevirt.findings import Finding
from pyinfra_kubevirt.host import grub, paths
from pyinfra_kubevirt.host.grub import BootEntry

ENVIRONMENT = "/boot/grub/grubenv"
# Read in order of name, so this comes after a cloud image's settings and after our own options.
PIN = "/etc/default/grub.d/zzz-pyinfra-kubevirt-kernel.cfg"
APT_GUARD = "/etc/apt/apt.conf.d/90pyinfra-kubevirt-kernel"
TRIAL_ID = "pyinfra-kubevirt-trial"
TRIAL_ENTRY = f"/etc/grub.d/42_{TRIAL_ID}"
WAY_BACK_UNIT = "pyinfra-kubevirt-kernel-trial.service"
WAY_BACK = f"/etc/systemd/system/{WAY_BACK_UNIT}"

# A panic, or an initramfs that gives up, reboots instead of waiting at the console.
_TRIAL_OPTIONS = f"panic=30 rd.shell=0 rd.emergency=reboot systemd.wants={WAY_BACK_UNIT}"
# By GRUB's names: ext2 stands for ext3 and ext4 too.
_WRITABLE = ("ext2", "xfs", "fat")
_SUBMENU = re.compile(r"^submenu .* '(gnulinux-advanced-[\w./-]+)' \{$", re.MULTILINE)
_ENTRY = re.compile(
    r"^(?P<indent>[ \t]*)menuentry .* '(?P<id>gnulinux-[\w.+~-]+-advanced-[\w./-]+)' \{\n"
    r"(?P<body>(?:.*\n)*?)(?P=indent)\}$",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Kernel:
    entry: BootEntry
    path: str
    """How GRUB's `default` names it."""
    commands: str

    @property
    def release(self) -> str:
        return self.entry.release

    @property
    def trial_commands(self) -> str:
        return re.sub(r"(?m)^(\s*linux(?:16|efi)?\s+\S+)", rf"\1 {_TRIAL_OPTIONS}", self.commands)


@dataclass(frozen=True)
class Menu:
    config: str = ""
    environment: str = ""
    filesystem: str = ""
    layers: tuple[str, ...] = ()
    """What lies between GRUB's folder and the disk, such as lvm."""

    @property
    def kernels(self) -> list[Kernel]:
        """This system's kernels in GRUB's own order, which is newest first."""
        submenu = _SUBMENU.search(self.config)
        found = []
        for each in _ENTRY.finditer(self.config):
            path = f"{submenu[1]}>{each['id']}" if submenu and each["indent"] else each["id"]
            if entry := grub.next_boot(f"menuentry only {{\n{each['body']}}}"):
                found.append(Kernel(entry, path, each["body"]))
        return found

    def kernel(self, release: str | None) -> Kernel | None:
        return next((each for each in self.kernels if each.release == release), None)

    @property
    def default(self) -> str | None:
        """The release that boots once any one-time choice is spent."""
        lasting = re.sub(r"(?m)^next_entry=.*$", "", self.environment)
        entry = grub.next_boot(self.config, lasting)
        return entry.release if entry else None

    @property
    def offers_trial(self) -> bool:
        return f"--id {TRIAL_ID} " in self.config

    @property
    def is_trial_next(self) -> bool:
        return f"next_entry={TRIAL_ID}" in self.environment.splitlines()


def booted(cmdline: Sequence[str]) -> str | None:
    """Return the release in the name of the file that GRUB booted, or None if GRUB did not."""
    images = (each.partition("=")[2] for each in cmdline if each.startswith("BOOT_IMAGE="))
    return next((basename(image).partition("-")[2] for image in images), None)


def pinned(pin: str) -> str | None:
    found = re.search(r"/boot/vmlinuz-([\w.+~-]+)", pin)
    return found[1] if found else None


def package_pattern(release: str) -> str:
    """Return the pattern by which apt knows the packages of a kernel."""
    return "^linux-.*-" + re.sub(r"[.+]", r"[\g<0>]", release) + "(-unsigned)?$"


def cannot_try_once(menu: Menu, cmdline: Sequence[str]) -> Iterator[Finding]:
    """Yield why a failed kernel could stay GRUB's choice, or leave the host waiting in GRUB."""
    move = "Put /boot on a plain ext4 partition."
    if not menu.config or booted(cmdline) is None:
        problem, remedy = "GRUB did not boot this host", "Boot it with GRUB."
    elif menu.layers:
        problem, remedy = f"GRUB cannot write {ENVIRONMENT} through {', '.join(menu.layers)}", move
    elif menu.filesystem not in _WRITABLE:
        filesystem = menu.filesystem or "a filesystem that grub-probe does not know"
        problem, remedy = f"GRUB cannot write {ENVIRONMENT} on {filesystem}", move
    elif "save_env next_entry" not in menu.config or not menu.kernels:
        problem = f"{paths.GRUB_CONFIG} is not a menu as update-grub makes it"
        remedy = "If it holds nothing that you need, run `sudo update-grub`."
    elif re.search(r"(?m)^\s*set timeout=-1$", menu.config):
        problem = "GRUB's menu can wait for a key for ever"
        remedy = "Set GRUB_TIMEOUT and GRUB_RECORDFAIL_TIMEOUT to 0 or more, and run update-grub."
    elif re.search(r"(?m)^\s*set superusers=", menu.config):
        # Even with --unrestricted entries, the submenu that holds an older kernel asks for it.
        problem, remedy = "GRUB's menu can ask for a password", "Remove GRUB's password."
    else:
        return
    yield Finding(
        "one-time-boot-unsupported",
        f"{problem}, so the old kernel would not come back by itself after a failed trial",
        f"{remedy} Or change kernels by hand, with the console in reach.",
        is_waivable=False,
    )
