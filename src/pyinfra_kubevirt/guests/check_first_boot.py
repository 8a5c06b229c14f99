"""Settings that only a guest's first boot reads, and that have changed since."""

from collections.abc import Iterable, Iterator

from pyinfra_kubevirt.disks.guest_identity import secure_boot_of
from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.guests.vm import has_secure_boot
from pyinfra_kubevirt.objects import Object, dig
from pyinfra_kubevirt.objects.cluster import STATE_OF
from pyinfra_kubevirt.objects.secrets import revealed
from pyinfra_kubevirt.settings.answer_file import clean_answer_file
from pyinfra_kubevirt.settings.guests import Guest
from pyinfra_kubevirt.settings.user_data import clean_user_data


def efi_state_of(guest: Guest, claims: Iterable[Object]) -> Object | None:
    """The claim with the guest's EFI variables. It is bound when the guest first starts."""
    for claim in claims:
        is_its = dig(claim, "metadata", "labels", STATE_OF) == guest.name
        is_going = dig(claim, "metadata", "deletionTimestamp")
        if is_its and dig(claim, "status", "phase") == "Bound" and not is_going:
            return claim
    return None


def as_first_booted(
    guest: Guest, vm: Object | None, disk: Object | None, state: Object | None
) -> tuple[Guest, list[Finding]]:
    """The guest with the Secure Boot that its EFI state was made for, and a warning if it differs.

    The keys are copied into that state once. Other firmware on top of it would change nothing
    that the guest sees, and KubeVirt would ask for a restart.
    """
    was_secure = secure_boot_of(vm, disk)
    if state is None or guest.firmware != "efi" or was_secure in (None, has_secure_boot(guest)):
        return guest, []
    namespace, claim = state["metadata"]["namespace"], state["metadata"]["name"]
    delete = f"kubectl -n {namespace} delete --ignore-not-found"
    # A VM takes the disks of its dataVolumeTemplates along. Orphaning spares them, but also
    # leaves its instance running, so that is deleted by name.
    commands = f"{delete} --cascade=orphan vm/{guest.name} && {delete} vmi/{guest.name} pvc/{claim}"
    finding = Finding(
        "first-boot-only",
        f"guest {guest.name} keeps Secure Boot {'on' if was_secure else 'off'}: that was stored in "
        "its EFI state at its first boot, and changing secure_boot does not change it",
        f"Set secure_boot back to {was_secure}. Or decrypt the guest's disk, shut it down, run "
        f"`{commands}`, and run stage 07 again. That keeps its disks and erases its TPM, without "
        "which BitLocker needs its recovery key. Attach again any disk or device that was added "
        "to the VM by hand.",
        Severity.WARNING,
    )
    return guest.model_copy(update={"secure_boot": was_secure}), [finding]


def edits_come_too_late(guest: Guest, wanted: Object, live: Object | None) -> Iterator[Finding]:
    """Warn if a booted guest's cloud-init or sysprep Secret differs from the cluster's copy."""
    setting = "cloud_init" if "userdata" in wanted["data"] else "sysprep"
    # An earlier release stored the text as it was typed.
    clean = clean_user_data if setting == "cloud_init" else clean_answer_file

    def texts(secret: Object) -> set[str]:
        return {clean(revealed(secret, key)) for key in secret.get("data", {})}

    # cloud-init looks for new user data at every boot. Windows looks only during its setup.
    if live is None and setting == "cloud_init":
        return
    # Each key of such a Secret holds the same text.
    if live is not None and texts(wanted) == texts(live):
        return
    if setting == "cloud_init":
        added = (key for key in ("ssh_keys", "gpu_driver") if getattr(guest, key))
        setting = " or ".join([setting, *added])
    change = "is new" if live is None else "has changed"
    rebuild = (
        "install it again from its CD" if guest.is_installed_from_cd else "rebuild it with stage 14"
    )
    yield Finding(
        "first-boot-only",
        f"the {setting} of guest {guest.name} {change}, but it sets a disk up only once, at the "
        "first boot; the new text is stored for the next new disk",
        f"Make the change inside the guest. Or {rebuild}, which loses what is on the disk.",
        Severity.WARNING,
    )
