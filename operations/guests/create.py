"""Defines each guest's VirtualMachine, and waits until it runs.

No step here restarts a guest, starts one that someone stopped, or replaces a disk.
"""

from collections.abc import Iterator, Sequence

from pyinfra_kubevirt.findings import Finding, Refusal
from pyinfra_kubevirt.gpu.providers import View, provider_of
from pyinfra_kubevirt.guests.check_changes import (
    ignored_keys,
)
from pyinfra_kubevirt.guests.check_first_boot import (
    as_first_booted,
    edits_come_too_late,
    efi_state_of,
)
from pyinfra_kubevirt.guests.check_vm import restart_required, runs_old_definition
from pyinfra_kubevirt.guests.copies.unfinished import require_finished
from pyinfra_kubevirt.guests.endpoint import may_await_install, screen_command
from pyinfra_kubevirt.guests.host_hardware import hardware_request, lan_network
from pyinfra_kubevirt.guests.service import service_ref
from pyinfra_kubevirt.guests.vm import (
    boot_secrets,
    instance_of,
    virtual_machine,
    vm_ref,
)
from pyinfra_kubevirt.guests.vm_additions import with_additions
from pyinfra_kubevirt.guests.windows.check_install import only_the_system_disk
from pyinfra_kubevirt.guests.windows.install_state import Install, is_installing, while_installing
from pyinfra_kubevirt.kube.diff import differences
from pyinfra_kubevirt.kube.ownership import is_set_by_us
from pyinfra_kubevirt.kube.wait import wait_ready
from pyinfra_kubevirt.objects import Object, Ref, condition, dig, is_true
from pyinfra_kubevirt.objects.labels import managed
from pyinfra_kubevirt.objects.run_state import is_stopped
from pyinfra_kubevirt.objects.status import explained
from pyinfra_kubevirt.operations.common.converge import converge
from pyinfra_kubevirt.operations.common.ownership import claimable
from pyinfra_kubevirt.operations.disks import record
from pyinfra_kubevirt.operations.disks.volumes import (
    Holdings,
    require_own_names,
)
from pyinfra_kubevirt.operations.gpu.offer import view_of
from pyinfra_kubevirt.operations.guests import power
from pyinfra_kubevirt.operations.guests.endpoints import endpoint
from pyinfra_kubevirt.operations.guests.grow_disks import restarted_to_grow
from pyinfra_kubevirt.operations.guests.node_downtime import resume_guests
from pyinfra_kubevirt.operations.guests.placement import (
    guests_elsewhere,
    guests_here,
    guests_of_the_cluster,
    require_homes,
)
from pyinfra_kubevirt.operations.guests.system_disks import (
    refused_changes,
)
from pyinfra_kubevirt.operations.guests.undeclared import warn_of_undeclared
from pyinfra_kubevirt.operations.guests.windows.media import answer_secrets
from pyinfra_kubevirt.runtime import Session, Steps, check, step
from pyinfra_kubevirt.settings.guests import Guest


@check
def configured(session: Session) -> None:
    """Refuse if the settings describe no guest. In a group, find those that live on this host."""
    warn_of_undeclared(session)
    require_homes(session)
    session.judge(ignored_keys(session.settings))
    for name, home in guests_elsewhere(session).items():
        session.log(f"Guest {name} lives on {home}: a cluster has only one guest of each name")
    if not guests_of_the_cluster(session):
        raise Refusal.of(
            "no-guest",
            "the settings describe no guest",
            "Set windows_vm_image_remote_path, _local_path or _url, or guests.",
        )


@step
def machines(session: Session) -> Steps:
    """Define each guest's VirtualMachine. Only a new one starts, unless it is kept off."""
    yield from define(session, guests_here(session))
    if not session.previewing:
        # A guest's TPM state is made at its first start.
        record.refresh(session)


def define(session: Session, declared: Sequence[Guest]) -> Steps:
    settings, held = session.settings, Holdings(session, declared)
    require_own_names(session, held)
    session.judge(refused_changes(held))
    guests, view = _as_they_have_booted(session, held), view_of(session)
    wanted = [_machine(view, held, guest) for guest in guests]
    wanted = [with_additions(vm, held.machines.get(Ref.of(vm).name), is_set_by_us) for vm in wanted]
    for vm in filter(is_installing, wanted):
        require_finished(held.machines.get(Ref.of(vm).name))
        session.judge(only_the_system_disk(Ref.of(vm).name, vm["spec"]["template"]["spec"]))
    secrets = [secret for guest in guests for secret in boot_secrets(settings, guest)]
    secrets += answer_secrets(session, held)
    for_cards = managed(provider_of(settings).objects(view, settings.vm_namespace))
    for_cards = claimable(session, for_cards)
    new = [guest for guest in guests if guest.name not in held.machines]
    fixes = ("guest-absent",) if new else ()
    for change in converge(session, [*secrets, *for_cards, *wanted], wait=False, fixes=fixes):
        session.judge(_pending_restarts(session, held, wanted))
        yield change
    for guest in new:
        if not guest.is_kept_off:
            power.wait_running(session.cluster_handle, vm_ref(settings, guest))


def _machine(view: View, held: Holdings, guest: Guest) -> Object:
    disk, install = held.disk(guest), held.install(guest)
    guest = while_installing(guest) if install is Install.OWED else guest
    return virtual_machine(
        view.settings,
        guest,
        disk,
        hardware_request(view, guest),
        held.machines.get(guest.name),
        held.volumes.get(disk),
        lan_network(view, guest),
        install,
    )


@step
def resume(session: Session) -> Steps:
    """Start the guests that an interrupted reboot, stage 11 or stage 14 left off."""
    yield from resume_guests(session, are_redefined=True)


@check
def running(session: Session) -> None:
    """Wait for each guest that has not been stopped, and say where to reach it."""
    if session.previewing:
        return
    client, settings = session.cluster, session.settings
    for guest in guests_here(session):
        ref = vm_ref(settings, guest)
        vm = power.existing(session.cluster_handle, ref)
        if guest.is_kept_off:
            session.log(f"Guest {guest.name} is stopped, as its state in the settings says")
            continue
        if is_stopped(vm, client.get(instance_of(ref))):
            start = f"pyinfra-kubevirt guest start inventory.py {ref.name}"
            session.log(f"Guest {guest.name} is stopped, and stays so until `{start}`")
            continue
        if is_true(vm, "Paused"):
            session.log(f"Guest {guest.name} is paused: {explained(condition(vm, 'Paused'))}")
            continue
        vmi = power.wait_running(session.cluster_handle, ref)
        # RestartRequired may be left over from before this start, so compare the definitions too.
        if is_true(vm, "RestartRequired") and runs_old_definition(client.get(ref) or vm, vmi):
            session.judge([restart_required(ref)])
        wait_ready(client, [service_ref(settings, guest)], timeout=settings.wait_timeout)
        if may_await_install(vmi):
            session.log(
                f"Guest {guest.name} is on with its install CD, and no agent tells of a system. "
                f"To install one by hand, open its screen: {screen_command(guest.name)}"
            )
        else:
            session.log(f"Guest {guest.name} runs: {endpoint(session, guest) or 'not exposed'}")


def _as_they_have_booted(session: Session, held: Holdings) -> list[Guest]:
    """Return the guests without the setting changes that come too late after their first boot.

    Each such change gets a warning.
    """
    settings = session.settings
    if not held.guests:
        return []
    client, guests = session.objects, []
    claims = held.claims.values()
    for guest in held.guests:
        vm, state = held.machines.get(guest.name), efi_state_of(guest, claims)
        booted, findings = as_first_booted(guest, vm, held.volumes.get(held.disk(guest)), state)
        # EFI state shows that a guest has booted. A BIOS guest has none, so assume that it has.
        if vm and (state or guest.firmware == "bios"):
            for secret in boot_secrets(settings, guest):
                findings += edits_come_too_late(guest, secret, client.get(Ref.of(secret)))
        session.judge(findings)
        guests.append(booted)
    return guests


def _pending_restarts(session: Session, held: Holdings, wanted: list[Object]) -> Iterator[Finding]:
    restarted = restarted_to_grow(session, held)
    running_now = [
        vm
        for guest, vm in zip(held.guests, wanted, strict=True)
        if is_true(held.machines.get(guest.name), "Ready") and not guest.is_kept_off
        if guest.name not in restarted
        # The install restarts its guest itself.
        if held.install(guest) in (Install.NONE, Install.DONE)
    ]
    for each in differences(session.cluster, running_now) if running_now else ():
        if dig(each.live, "spec", "template") != dig(each.merged, "spec", "template"):
            yield restart_required(Ref.of(each.wanted))
