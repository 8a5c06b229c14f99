"""Starts, stops or restarts one guest because the user has asked for that."""

from dataclasses import replace

from pyinfra_kubevirt.findings import Finding, Refusal, Severity
from pyinfra_kubevirt.gpu.holders import holders_that_block
from pyinfra_kubevirt.guests.copies.unfinished import require_finished
from pyinfra_kubevirt.guests.vm import RUN_STRATEGY, instance_of
from pyinfra_kubevirt.objects import Object, Ref, condition, is_true
from pyinfra_kubevirt.objects.cluster import devices_asked, is_live
from pyinfra_kubevirt.objects.run_state import stays_off
from pyinfra_kubevirt.objects.status import explained
from pyinfra_kubevirt.operations.disks import record
from pyinfra_kubevirt.operations.guests import capacity, hardware, power, service_state
from pyinfra_kubevirt.operations.guests.placement import guests_here
from pyinfra_kubevirt.remote.survey import survey_guests
from pyinfra_kubevirt.runtime import Change, Session, Steps


def start_guest(session: Session, ref: Ref) -> Steps:
    """Start a guest if there is room for it now, and wait until it runs."""
    vm, vmi = _read(session, ref)
    if is_true(vmi, "Paused"):
        raise Refusal(_paused(ref, vmi))
    if _needs_a_start(vm, vmi):
        service_state.require_in_service(session)
        require_free_cards(session, vm)
        yield from hardware.ready_to_start(session, vm)
        _require_room(session, ref)
        yield from start_if_off(session, ref)
    elif not (is_true(vmi, "Ready") or session.previewing):
        yield from hardware.ready_to_start(session, vm)
        power.wait_running(session.cluster_handle, ref)


def start_if_off(session: Session, ref: Ref) -> Steps:
    """Start a guest that is off, and wait until it runs. The caller has checked that it fits."""
    cluster, (vm, vmi) = session.cluster_handle, _read(session, ref)
    if not _needs_a_start(vm, vmi):
        return
    require_finished(vm)
    session.plan("guest-state-differs")
    yield Change(f"start guest {ref.name}")
    if power.is_owed_a_start(vm):
        power.keep_promise(cluster, ref)
    else:
        # KubeVirt would make a halted VM one that always runs, even after its user's shutdown.
        if vm["spec"].get("runStrategy") == "Halted":
            cluster.client.patch(ref, {"spec": {"runStrategy": RUN_STRATEGY}})
        power.request_start(cluster, ref)
    power.wait_running(cluster, ref)


def stop_guest(session: Session, ref: Ref) -> Steps:
    """Shut a guest down unless it is off, and wait until it has let go of its cards."""
    vm, vmi = _read(session, ref)
    yield from service_state.cancel_return(session, ref)
    if stays_off(vm, vmi) and not power.is_owed_a_start(vm) and not (vmi and is_live(vmi)):
        return
    require_unpaused(session, ref, vmi)
    session.plan("guest-state-differs")
    yield Change(f"shut down guest {ref.name}")
    report_shutdown(session, power.stop_for_good(session.cluster_handle, ref))


def restart_guest(session: Session, ref: Ref) -> Steps:
    """Shut a running guest down and start it again, with its newest definition."""
    cluster, (vm, vmi) = session.cluster_handle, _read(session, ref)
    if not stays_off(vm, vmi):
        require_unpaused(session, ref, vmi)
        require_free_cards(session, vm)
        yield from hardware.ready_to_start(session, vm)
        yield Change(f"shut down guest {ref.name} and start it again")
        power.promise_start(cluster.client, vm)
        report_shutdown(session, power.stop(cluster, ref))
        power.keep_promise(cluster, ref)
        power.wait_running(cluster, ref)
    elif power.is_owed_a_start(vm):
        yield from start_guest(session, ref)
    else:
        raise Refusal.of(
            "guest-not-running",
            f"guest {ref.name} is stopped, so there is nothing to restart",
            f"Start it: pyinfra-kubevirt guest start inventory.py {ref.name}",
        )


def record_first_start(session: Session) -> None:
    """Note in the host's record the TPM state that KubeVirt makes at a guest's first start."""
    if not session.previewing:
        record.refresh(session)


def _read(session: Session, ref: Ref) -> tuple[Object, Object | None]:
    return power.existing(session.cluster_handle, ref), session.cluster.get(instance_of(ref))


def _needs_a_start(vm: Object, vmi: Object | None) -> bool:
    return stays_off(vm, vmi) or power.is_owed_a_start(vm)


def report_shutdown(session: Session, shutdown: power.Shutdown) -> None:
    # Only warn of a forced shutdown: the guest is off, as was asked.
    session.judge(replace(each, severity=Severity.WARNING) for each in shutdown.findings)


def _paused(ref: Ref, vmi: Object | None) -> Finding:
    return Finding(
        "guest-paused",
        f"guest {ref.name} is paused: {explained(condition(vmi, 'Paused'))}",
        f"Fix the cause, then on its host: virtctl unpause vm -n {ref.namespace} {ref.name}",
    )


def require_unpaused(session: Session, ref: Ref, vmi: Object | None) -> None:
    """Refuse a paused guest. It cannot shut down, so KubeVirt would cut its power in the end."""
    if is_true(vmi, "Paused"):
        session.judge([_paused(ref, vmi)])


def require_free_cards(session: Session, vm: Object) -> None:
    """Refuse a start that would wait for a card, and take it whenever its holder next stops."""
    spec = vm["spec"]["template"]["spec"]
    if not devices_asked(spec):
        return
    wanted = "a card or a device" if devices_asked(spec, ["hostDevices"]) else "a card"
    if holders := holders_that_block(survey_guests(session.cluster), vm):
        raise Refusal.of(
            "card-held",
            f"guest {Ref.of(vm).name} needs {wanted} that is held or awaited by "
            + ", ".join(holders),
            "Stop that guest first: pyinfra-kubevirt guest stop inventory.py "
            + holders[0].rpartition("/")[2],
        )


def _require_room(session: Session, ref: Ref) -> None:
    """Refuse a start that would wait for memory or CPU, for the same reason."""
    named = [guest for guest in guests_here(session) if guest.name == ref.name]
    starting = [guest.model_copy(update={"state": "running"}) for guest in named]
    session.judge(
        capacity.shortages(session, session.host_state, session.settings, starting, start_now=True)
    )
