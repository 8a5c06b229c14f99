"""Makes a second guest from a copy of the first, with an identity and a TPM of its own."""

from itertools import count
from shlex import quote

from pyinfra_kubevirt.disks import guest_identity, volumes
from pyinfra_kubevirt.disks.kept import Disk
from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.guests.copies.definition import as_clone, new_identity
from pyinfra_kubevirt.guests.copies.manifest import STATE, Firmware, Identity
from pyinfra_kubevirt.guests.copies.names import renamed
from pyinfra_kubevirt.guests.copies.storage import GuestStorage
from pyinfra_kubevirt.objects import Object
from pyinfra_kubevirt.operations.disks import record
from pyinfra_kubevirt.operations.guests.copies import attach, downtime, new_name
from pyinfra_kubevirt.operations.guests.copies.capture import capture, plan_capture
from pyinfra_kubevirt.operations.guests.copies.lookup import declared, read_storage, whole_machine
from pyinfra_kubevirt.operations.guests.copies.store import Store
from pyinfra_kubevirt.runtime import Change, Session, Steps

# swtpm makes a new TPM, with a new certificate authority, where it finds none.
_TPM_FOLDERS = "swtpm swtpm-localca"


def clone_guest(session: Session, name: str, clone_name: str) -> Steps:
    old, new = read_storage(session, name), read_storage(session, clone_name)
    vm, claims, origin = whole_machine(session, old), _new_claims(old, clone_name), f"clone {name}"
    if disks := attach.waiting_for(session, new.ref, origin):
        yield Change(f"finish the interrupted clone of guest {name} as {clone_name}")
        Store.of(session, old).clear()
    else:
        new_name.require_free(session, old, new, claims)
        plan, place = plan_capture(session, old), attach.place_for(session, old)
        _warn_of_new_tpm(session, vm, clone_name)
        yield Change(f"clone guest {name} as {clone_name}: {plan}")
        with plan.store.workspace():
            manifest = capture(session, plan).model_copy(update={"identity": new_identity()})
            if manifest.has_state:
                script = f"cd {quote(plan.store.copy)}/{STATE}; rm -rf {_TPM_FOLDERS}"
                session.shell.run(script, doing="leaving out the TPM")
            disks = new_name.make_volumes(
                session, plan.store, place, manifest, new.ref, claims, origin
            )
    with attach.attaching(session, disks):
        if new.vm is None:
            new_name.define(session, old, as_clone(vm, _identity(disks)), clone_name, claims, {})
        new_name.copy_field_managers(session, vm, new.ref)
        record.refresh(session)
    downtime.wait_until_as_before(session, old)
    advice = "Run deploys/site.py for its Service"
    if declared(session, clone_name) is None:
        not_shared = dict.fromkeys(("address", "usb_devices", "pci_devices"))
        entry = new_name.entry_for(session, name, clone_name, state="stopped", **not_shared)
        advice += f", after you add this to guests: {entry}"
    session.log(f"Guest {clone_name} is stopped. {advice}")


def _new_claims(old: GuestStorage, name: str) -> dict[str, str]:
    """Return the clone's name for each of the guest's claims, those attached by hand too."""
    claims = {claim: renamed(claim, old.name, name) for claim in old.attached.values()}
    claims[old.system_claim] = f"{name}-disk"
    by_hand = [claim for claim in claims if claim != old.system_claim and not old.is_own(claim)]
    numbered = (volumes.further_name(name, f"added{n}") for n in count(1))
    free = (each for each in numbered if each not in claims.values())
    return claims | dict(zip(by_hand, free, strict=False))


def _identity(disks: list[Disk]) -> Identity:
    notes = next(disk.notes for disk in disks if guest_identity.SYSTEM_DISK in disk.notes)
    return Identity(
        uuid=notes[guest_identity.UUID],
        serial=notes[guest_identity.SERIAL],
        mac=notes[guest_identity.MAC],
        lan_mac=notes.get(guest_identity.LAN_MAC, ""),
    )


def _warn_of_new_tpm(session: Session, vm: Object, name: str) -> None:
    if Firmware.of(vm).tpm:
        finding = Finding(
            "clone-new-tpm",
            f"guest {name} gets a new TPM, which cannot unlock a disk that the old one encrypted",
            "If the guest uses BitLocker, have its recovery key ready for the clone's first boot.",
            Severity.WARNING,
        )
        session.judge([finding])
