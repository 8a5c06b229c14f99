"""Changed settings that would harm a guest that exists, or that cannot reach its disks."""

from collections.abc import Iterator

from pyinfra_kubevirt.disks.guest_identity import secure_boot_of
from pyinfra_kubevirt.disks.vm_volumes import SYSTEM, system_volume
from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.guests.vm import secrets_of, uses_virtio
from pyinfra_kubevirt.objects import Object, Ref, dig
from pyinfra_kubevirt.settings import Settings
from pyinfra_kubevirt.settings.guests import Guest


def harmful_changes(
    guest: Guest, vm: Object | None, disk: Object | None, state: Object | None
) -> Iterator[Finding]:
    """Yield a finding for each changed setting that could keep an existing guest from booting.

    `state` is the claim with the guest's TPM and EFI state, if the guest has booted with one.
    """
    domain = dig(vm, "spec", "template", "spec", "domain")
    has_efi = secure_boot_of(vm, disk) is not None
    # With no VM and no note on the disk, the firmware is not known.
    before = "efi" if has_efi else "bios" if vm else guest.firmware
    loses_state = state is not None and guest.firmware == "bios" and not guest.has_tpm
    loss = ""
    if state and loses_state:
        loss = f", and KubeVirt would delete its TPM and EFI state, {Ref.of(state)}"
    if before != guest.firmware:
        yield Finding(
            "firmware-changed",
            f"guest {guest.name} was set up for {before}, and the settings ask for "
            f"{guest.firmware}: its disk would not boot{loss}",
            f"Set firmware back to {before}. If the disk has been converted or replaced, and you "
            "have BitLocker's recovery key, run once with firmware-changed in waived_findings.",
        )
    elif loses_state or (state and dig(domain, "devices", "tpm") and not guest.has_tpm):
        yield Finding(
            "tpm-dropped",
            f"the settings take the TPM away from guest {guest.name}, so an encrypted disk would "
            f"not unlock{loss}",
            "Set tpm to True. To do without the TPM, decrypt the disk first, and then run once "
            "with tpm-dropped in waived_findings.",
        )
    bus = _system_bus(vm) if vm else None
    if guest.is_windows and bus and (bus == "virtio") != uses_virtio(guest):
        yield Finding(
            "disk-bus-changed",
            f"the disk of guest {guest.name} moves off the {bus} bus at its next start, and "
            "Windows boots only if it already loads the new bus's driver",
            "If Windows stops at INACCESSIBLE_BOOT_DEVICE, set virtio back. The disk is unharmed.",
            Severity.WARNING,
        )


def outdated_definition(guest: Guest, vm: Object) -> Iterator[Finding]:
    """Yield a finding if the VM differs from the settings that a new disk's first boot needs."""
    spec, bus = vm["spec"]["template"]["spec"], _system_bus(vm)
    mounted = secrets_of(vm)
    differs = {
        "firmware": (secure_boot_of(vm, None) is not None) != (guest.firmware == "efi"),
        "virtio": bus and (bus == "virtio") != uses_virtio(guest),
        "tpm": guest.has_tpm and dig(spec, "domain", "devices", "tpm") is None,
        "cloud_init": bool(guest.user_data) != (f"{guest.name}-cloud-init" in mounted),
        "sysprep": bool(guest.sysprep) != (f"{guest.name}-sysprep" in mounted),
    }
    if names := [name for name, is_different in differs.items() if is_different]:
        waiver = ", with firmware-changed in waived_findings" if "firmware" in names else ""
        yield Finding(
            "guest-outdated",
            f"{Ref.of(vm)} differs from the settings in {', '.join(names)}, so its new disk "
            "would have its first boot with the old values",
            f"Run deploys/s07_windows_vm.py first{waiver}. Then run this stage again.",
        )


def _system_bus(vm: Object) -> str | None:
    name = system_volume(vm).get("name", SYSTEM)
    drives = dig(vm, "spec", "template", "spec", "domain", "devices", "disks", default=[])
    return next((dig(each, "disk", "bus") for each in drives if each["name"] == name), None)


def ignored_keys(settings: Settings) -> Iterator[Finding]:
    """Warn of `windows_vm_*` keys that no guest uses.

    Those keys describe one guest. They are not defaults for the entries of `guests`.
    """
    changed = [
        key
        for key, value in settings
        if key.startswith("windows_vm_") and value != Settings.model_fields[key].default
    ]
    if changed and settings.guests and settings.declared_guests == settings.guests:
        yield Finding(
            "setting-unused",
            f"no guest uses {', '.join(changed)}: the guest that the windows_vm_ keys describe "
            "has no image",
            "Set each key in an entry of guests, without windows_vm_ in front.",
            Severity.WARNING,
        )


def ignored_class(guest: Guest, claim: Object | None, wanted: str | None) -> Iterator[Finding]:
    """Warn if the wanted StorageClass is not the existing disk's, which stays where it was made."""
    if wanted and (present := dig(claim, "spec", "storageClassName", default=wanted)) != wanted:
        yield Finding(
            "disk-class-fixed",
            f"the disk of guest {guest.name} stays on the StorageClass {present}: the settings ask "
            f"for {wanted}, but that applies only to a new disk",
            f"Keep the provisioner of {present} for as long as the guest has that disk.",
            Severity.WARNING,
        )


def ignored_installer(
    guest: Guest, disk: Object | None, cd: Object | None, golden: Object | None
) -> Iterator[Finding]:
    """Warn if the image has changed for an install CD or a disk installed from one.

    Neither of those follows a changed image.
    """
    origin = dig(cd, "spec", "source", "pvc", "name")
    if not guest.is_installed_from_cd and "blank" in dig(disk, "spec", "source", default={}):
        yield Finding(
            "disk-from-other-image",
            f"the disk of guest {guest.name} was installed from a CD, and not copied from "
            f"{guest.image}",
            "The disk is left as it is. Stage 14 rebuilds it, losing what is on it.",
            Severity.WARNING,
        )
    elif guest.is_installed_from_cd and cd and golden and origin not in (None, Ref.of(golden).name):
        ref = Ref.of(cd)
        yield Finding(
            "disk-from-other-image",
            f"the install CD of guest {guest.name} is a copy of {origin}, and not of {guest.image}",
            f"To change the CD, stop the guest, run `kubectl -n {ref.namespace} delete dv "
            f"{ref.name}`, and run stage 07 again. The guest's own disk is not touched.",
            Severity.WARNING,
        )
