"""Remembers which guests one run of stage 14 set out to rebuild, and the disks they had then.

Each of those guests bears the record until its own rebuild is over. So a run that resumes can
tell a guest that is done from one that has not begun, on whichever host either lives. Another
cluster cannot see the record, so in a run over several it stays until all of them are done.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from pyinfra.api.host import Host

from pyinfra_kubevirt.disks.vm_volumes import system_volume, volume_name
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.guests.vm import vm_ref
from pyinfra_kubevirt.objects import Object, Ref, dig
from pyinfra_kubevirt.objects.labels import is_ours, read_annotation
from pyinfra_kubevirt.operations.guests.placement import guests_here
from pyinfra_kubevirt.runtime import Change, Session, Steps, step
from pyinfra_kubevirt.runtime.pyinfra_internals.hosts import has_failed

RECORD = "pyinfra-kubevirt/reimport"


def earlier_disks(machines: Mapping[str, Object], confirmed: Sequence[str]) -> dict[str, str]:
    """Return the disk that each guest had when an unfinished run over these guests began."""
    disks: dict[str, str] = {}
    for name in confirmed:
        disks |= read_annotation(machines.get(name), RECORD).get("disks", {})
    return disks


def is_unfinished(vm: Object) -> bool:
    return bool(dig(vm, "metadata", "annotations", RECORD))


def write(session: Session, machines: Mapping[str, Object], confirmed: Sequence[str]) -> None:
    """Put the record on each confirmed guest that still has the disk to be replaced."""
    ours = {name: vm for name, vm in machines.items() if name in confirmed and is_ours(vm)}
    disks = {name: _disk(vm) for name, vm in ours.items()} | earlier_disks(machines, confirmed)
    text = json.dumps({"version": 1, "disks": disks}, sort_keys=True)
    for name, vm in ours.items():
        # Read again: another host may have finished this guest meanwhile.
        live = session.cluster.get(Ref.of(vm))
        if live and _disk(live) == disks[name]:
            session.cluster.patch(Ref.of(vm), {"metadata": {"annotations": {RECORD: text}}})


def finish(session: Session, vm: Ref) -> None:
    if not any(_in_other_clusters(session)):
        _clear(session, vm)


@step
def close(session: Session) -> Steps:
    """Clear the records once a run over several clusters is over, unless a cluster has failed."""
    if session.previewing or not (others := list(_in_other_clusters(session))):
        return
    settings = session.settings
    refs = [
        vm_ref(settings, g) for g in guests_here(session) if g.name in settings.confirm_reimport
    ]
    done = [ref for ref in refs if is_unfinished(session.cluster.get(ref) or {})]
    names = ", ".join(ref.name for ref in done)
    failed = ", ".join(host.name for host in others if has_failed(host))
    if done and failed:
        session.log(f"{failed} failed, so the run that resumes this one keeps the disk of {names}")
    elif done:
        yield Change(f"note that the rebuild of {names} is over")
        for ref in done:
            _clear(session, ref)


def _in_other_clusters(session: Session) -> Iterator[Host]:
    """The run's hosts outside this cluster that have a guest to rebuild."""
    for host in session.host.inventory:
        if host not in session.roster.hosts and host.state.is_host_in_limit(host):
            with suppress(Refusal):
                settings = Session.of(host).settings
                if any(each.name in settings.confirm_reimport for each in settings.declared_guests):
                    yield host


def _clear(session: Session, vm: Ref) -> None:
    session.cluster.patch(vm, {"metadata": {"annotations": {RECORD: None}}})


def _disk(vm: Object) -> str:
    return volume_name(system_volume(vm))
