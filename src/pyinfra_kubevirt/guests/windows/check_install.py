"""What rules an unattended install out, or makes it unsafe."""

import re
from collections.abc import Iterator

from pyinfra_kubevirt.disks.vm_volumes import SYSTEM
from pyinfra_kubevirt.disks.volumes import DEFAULT_DISK_SIZE
from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.guests.vm import has_secure_boot
from pyinfra_kubevirt.guests.windows.editions import Edition
from pyinfra_kubevirt.guests.windows.install_state import Install, install_of
from pyinfra_kubevirt.objects import Object, dig, quantity
from pyinfra_kubevirt.settings.guests import Guest


def suits_edition(guest: Guest, edition: Edition) -> Iterator[Finding]:
    """Setup would stop and wait at a machine that is below Microsoft's minimum."""
    is_11 = edition.is_windows_11
    memory, disk = ("4Gi", "64Gi") if is_11 else ("2Gi", "32Gi")
    lacks = {
        f"memory of {memory}": quantity(guest.memory) < quantity(memory),
        f"disk_size of {disk}": quantity(guest.disk_size or DEFAULT_DISK_SIZE) < quantity(disk),
        "2 cpus": is_11 and guest.cpus < 2,
        "tpm": is_11 and not guest.has_tpm,
        "secure_boot": is_11 and not has_secure_boot(guest),
    }
    if needs := [need for need, is_lacking in lacks.items() if is_lacking]:
        yield Finding(
            "windows-requirements",
            f"guest {guest.name} lacks what {edition.title} needs: {', '.join(needs)}",
            "Give the guest at least that.",
        )
    if edition.is_evaluation and guest.unattended and guest.unattended.product_key:
        yield Finding(
            "product-key-unusable",
            f"{edition.title} is an evaluation, whose Setup fails if it is given a product key",
            "Drop product_key, or use an ISO that is not an evaluation.",
        )


def unread_keys(guest: Guest, disk: Object | None) -> Iterator[Finding]:
    """Warn of `unattended` and `gpu_driver` where no install will read them."""
    if not guest.is_windows or install_of(guest, disk) is not Install.NONE:
        return
    if guest.unattended:
        yield Finding(
            "first-boot-only",
            f"guest {guest.name} has unattended, but its disk was made without it, and only a new "
            "disk is set up",
            "This loses what is on its system disk, so that site can install: pyinfra inventory.py "
            f"deploys/s14_windows_vm_reimport.py --data confirm_reimport={guest.name}",
            Severity.WARNING,
        )
    elif guest.gpu_driver:
        yield Finding(
            "setting-unused",
            f"guest {guest.name} has gpu_driver, which only an unattended install reads",
            "Give a new guest unattended too, or install the driver inside the guest.",
            Severity.WARNING,
        )


def only_the_system_disk(name: str, instance_spec: Object) -> Iterator[Finding]:
    """Yield an error if Setup would find anything but the system disk to write to."""
    devices = dig(instance_spec, "domain", "devices", default={})
    cds = {each["name"] for each in devices.get("disks", []) if "cdrom" in each}
    others = [
        each["name"]
        for each in instance_spec.get("volumes", [])
        if each["name"] not in (SYSTEM, *cds)
    ]
    # A card's audio and USB functions have these names.
    names = (each["name"] for each in devices.get("hostDevices", []))
    if others := others + [each for each in names if not re.fullmatch(r"function\d+", each)]:
        yield Finding(
            "install-unsafe",
            f"someone has attached {', '.join(others)} to guest {name}, and Windows Setup could "
            "take that for the disk to wipe",
            "Detach it from the VM until the install has ended, and run again.",
            is_waivable=False,
        )
