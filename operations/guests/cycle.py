"""Stop and start cycles: the only proof that a card survives its reset."""

import time
from contextlib import suppress

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.gpu.providers import provider_of
from pyinfra_kubevirt.guests.check_running import cards_came_back, holds_its_cards, no_agent
from pyinfra_kubevirt.guests.vm import instance_of, vm_ref
from pyinfra_kubevirt.objects import Object, Ref, dig
from pyinfra_kubevirt.objects.run_state import is_stopped
from pyinfra_kubevirt.operations.guests import hardware, power
from pyinfra_kubevirt.operations.guests.placement import guests_meant_to_run
from pyinfra_kubevirt.operations.guests.power import existing
from pyinfra_kubevirt.operations.guests.probe import (
    cards_of,
    host_of,
    runs_elsewhere,
    wait_for_agent,
)
from pyinfra_kubevirt.runtime import Change, Session, Steps, step
from pyinfra_kubevirt.runtime.pyinfra_internals.interrupt import Interrupted
from pyinfra_kubevirt.settings.guests import Guest

_COLUMNS = ("cycle", "shutdown", "start", "agent", "cards")
_RESET_SECONDS = 3
# If a run is killed, this annotation tells the next run that the guest was stopped before.
_FOUND_STOPPED = "pyinfra-kubevirt/found-stopped"


def run_cycles(session: Session, guest: Guest, ref: Ref) -> None:
    """Stop and start a guest repeatedly. Whatever happens, leave it running or stopped as found."""
    client, vm = session.cluster, power.existing(session.cluster_handle, ref)
    was_running = power.is_owed_a_start(vm) or not (
        was_found_stopped(vm) or is_stopped(vm, client.get(instance_of(ref)))
    )

    def note_stopped(value: str | None) -> None:
        client.patch(ref, {"metadata": {"annotations": {_FOUND_STOPPED: value}}})

    if not was_running:
        note_stopped("true")
    elif was_found_stopped(vm):
        note_stopped(None)
    rows: list[tuple[str, ...]] = []
    try:
        vmi, addresses, _ = _bring_up(session, guest, ref)
        for number in range(1, session.settings.lifecycle_cycles + 1):
            hardware.require_usb_devices(session, power.existing(session.cluster_handle, ref))
            # Promise only the next start: a standing promise would undo someone's later stop.
            if was_running:
                power.promise_start(client, power.existing(session.cluster_handle, ref))
            down = _bring_down(session, guest, ref, vmi, addresses)
            vmi, addresses, timings = _bring_up(session, guest, ref)
            rows.append((str(number), down, *timings, " ".join(addresses) or "-"))
        if not was_running:
            _bring_down(session, guest, ref, vmi, addresses)
            note_stopped(None)
    except (Refusal, Interrupted):
        # Ignore a failure while restoring the guest, so that the first failure is reported.
        with suppress(Refusal):
            if not was_running:
                power.stop(session.cluster_handle, ref)
                note_stopped(None)
            elif power.is_owed_a_start(client.get(ref)):
                power.keep_promise(session.cluster_handle, ref)
        raise
    finally:
        if rows:
            table = "".join(
                f"\n    {'{:<7}{:>10}{:>10}{:>10}   {}'.format(*row)}" for row in [_COLUMNS, *rows]
            )
            session.log(f"Cycles of guest {guest.name}:{table}")


def was_found_stopped(vm: Object) -> bool:
    return bool(dig(vm, "metadata", "annotations", _FOUND_STOPPED))


def _bring_up(session: Session, guest: Guest, vm: Ref) -> tuple[Object, list[str], tuple[str, str]]:
    started = time.monotonic()
    if power.is_owed_a_start(session.cluster.get(vm)):
        power.keep_promise(session.cluster_handle, vm)
    else:
        power.request_start(session.cluster_handle, vm)
    vmi = power.wait_running(session.cluster_handle, vm)
    running = time.monotonic()
    addresses = cards_of(session, vmi)
    session.forget()
    driver = provider_of(session.settings).drivers.during
    session.judge(holds_its_cards(guest, vmi, addresses, host_of(session, vmi), driver))
    session.judge(runs_elsewhere(session, guest, vmi))
    # A guest that is still booting ignores its power button.
    if wait_for_agent(session, vmi):
        return vmi, addresses, (_seconds(running - started), _seconds(time.monotonic() - running))
    session.judge([no_agent(guest)])
    return vmi, addresses, (_seconds(running - started), "-")


def _bring_down(session: Session, guest: Guest, vm: Ref, vmi: Object, addresses: list[str]) -> str:
    shutdown = power.stop(session.cluster_handle, vm)
    driver = provider_of(session.settings).drivers.after
    deadline = time.monotonic() + _RESET_SECONDS
    while True:
        session.forget()
        faults = list(cards_came_back(guest, addresses, host_of(session, vmi), driver))
        if not faults or time.monotonic() > deadline:
            break
        time.sleep(1)
    session.judge([*shutdown.findings, *faults])
    return _seconds(shutdown.seconds)


def _seconds(seconds: float) -> str:
    return f"{seconds:.1f} s"


@step
def cycle(session: Session) -> Steps:
    """Stop and start each guest `lifecycle_cycles` times, and leave it as it was found."""
    settings, guests = session.settings, guests_meant_to_run(session)
    names = ", ".join(guest.name for guest in guests)
    if not names:
        session.log("No guest is meant to run on this host, so none is stopped or started here")
        return
    if not settings.lifecycle_cycles:
        raise Refusal.of(
            "cycles-not-set",
            f"this stage shuts down {names}, so it runs only when given a number of cycles",
            "Add --data lifecycle_cycles=3, when nobody is using the guests.",
        )
    machines = [existing(session.cluster_handle, vm_ref(settings, guest)) for guest in guests]
    earlier = ", ".join(Ref.of(vm).name for vm in machines if was_found_stopped(vm))
    then = f", and leave {earlier} stopped, as an interrupted run found it" if earlier else ""
    yield Change(f"stop and start {names} {settings.lifecycle_cycles} times{then}")
    for guest, vm in zip(guests, machines, strict=True):
        run_cycles(session, guest, Ref.of(vm))
