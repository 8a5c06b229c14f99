"""Grows disks in place to the sizes in the settings.

The order is: a promise to start the guest, a clean stop, the longer file, its note, the start.
Each is read back from the host or the cluster, so an interrupted run resumes.
"""

from dataclasses import dataclass

from pyinfra_kubevirt.disks.growth import SizedDisk, needs_shutdown, size_is_reachable
from pyinfra_kubevirt.findings import Finding, Refusal
from pyinfra_kubevirt.guests.copies.unfinished import require_finished
from pyinfra_kubevirt.guests.vm import instance_of, vm_ref
from pyinfra_kubevirt.objects import Ref
from pyinfra_kubevirt.objects.run_state import stays_off
from pyinfra_kubevirt.operations.disks import sizes
from pyinfra_kubevirt.operations.disks.volumes import Holdings, room
from pyinfra_kubevirt.operations.guests import power
from pyinfra_kubevirt.operations.guests.placement import guests_here
from pyinfra_kubevirt.operations.guests.switch import (
    report_shutdown,
    require_free_cards,
    require_unpaused,
)
from pyinfra_kubevirt.runtime import Change, Session, Steps, step
from pyinfra_kubevirt.settings.guest_values import size_text


@dataclass(frozen=True)
class Growth:
    vm: Ref
    disks: list[SizedDisk]
    restarts: bool

    @property
    def added(self) -> int:
        return sum(disk.growth for disk in self.disks)

    def __str__(self) -> str:
        grown = ", ".join(
            f"{disk.ref} from {size_text(disk.present)} to {disk.wanted}" for disk in self.disks
        )
        if self.restarts:
            return f"shut down guest {self.vm.name}, grow {grown}, and start the guest again"
        return f"grow {grown}"


@step
def grown(session: Session, of_running_guests: bool) -> Steps:
    """Grow each disk that is smaller than the settings say. Its data stays.

    Guests that are off come before the VMs are written, which may start them. Running guests come
    after that, so that they restart with their new definition.
    """
    held = Holdings(session, guests_here(session))
    disks = sizes.sized_disks(session, held)
    plans = [p for p in plan_growth(session, held, disks) if p.restarts == of_running_guests]
    if plans:
        session.judge(room(session, {"growth": sum(plan.added for plan in plans)}))
    misstated = [disk for disk in disks if disk.has_outdated_note and not of_running_guests]
    notes = [f"note that {disk.ref} has {size_text(disk.present)}" for disk in misstated]
    if plans or notes:
        yield Change("\n    and ".join([*notes, *map(str, plans)]))
        for disk in misstated:
            sizes.note_size(session, disk.ref, disk.present)
        for plan in plans:
            _run(session, plan)


def plan_growth(session: Session, held: Holdings, disks: list[SizedDisk]) -> list[Growth]:
    """Return what must grow, or refuse. If a refusal is waived, that disk stays as it is."""
    findings: list[Finding] = [each for disk in disks for each in size_is_reachable(disk)]
    plans = []
    for guest in held.guests:
        if not (growing := [disk for disk in disks if disk.guest == guest.name and disk.growth]):
            continue
        ref = vm_ref(session.settings, guest)
        vm, vmi = held.machines.get(guest.name), held.instances.get(guest.name)
        if vm:
            require_finished(vm)
        # A guest whose state is `stopped` is shut down by an earlier step.
        restarts = vm is not None and not stays_off(vm, vmi) and not guest.is_kept_off
        may_stop = session.settings.allow_guest_shutdown and any(
            d.may_stop_its_guest for d in growing
        )
        if restarts and not may_stop:
            findings.append(needs_shutdown(guest.name, growing))
            continue
        if vm and restarts:
            require_unpaused(session, ref, vmi)
            require_free_cards(session, vm)
        plans.append(Growth(ref, growing, restarts))
    session.judge(findings)
    return plans


def restarted_to_grow(session: Session, held: Holdings) -> set[str]:
    """Return the names of the guests that this run restarts, so that their disks can grow."""
    if not session.settings.allow_guest_shutdown:
        return set()
    plans = plan_growth(session, held, sizes.sized_disks(session, held))
    return {plan.vm.name for plan in plans if plan.restarts}


def _run(session: Session, plan: Growth) -> None:
    # Look again: the guests before this one may have taken an hour to shut down.
    was_running = plan.restarts and _stop_if_running(session, plan.vm)
    try:
        for disk in plan.disks:
            sizes.grow(session, disk)
    except Refusal:
        if was_running:
            power.keep_promise(session.cluster_handle, plan.vm)
        raise
    if was_running:
        power.keep_promise(session.cluster_handle, plan.vm)
        power.wait_running(session.cluster_handle, plan.vm)
    session.log(
        f"The disks of guest {plan.vm.name} have grown. Extend its partitions and filesystems from "
        "within, unless it does that by itself as it boots."
    )


def _stop_if_running(session: Session, ref: Ref) -> bool:
    cluster = session.cluster_handle
    vm = power.existing(cluster, ref)
    if stays_off(vm, cluster.client.get(instance_of(ref))):
        return False
    power.promise_start(cluster.client, vm)
    report_shutdown(session, power.stop(cluster, ref))
    return True
