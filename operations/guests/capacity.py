"""Asks a cluster whether it has memory, CPU and cards left for the guests."""

from collections.abc import Sequence

from pyinfra_kubevirt.findings import Finding
from pyinfra_kubevirt.gpu.providers import View
from pyinfra_kubevirt.guests.check_capacity import (
    guests_to_schedule,
    room_in_cluster,
    room_in_each_pool,
)
from pyinfra_kubevirt.guests.check_undeclared import cards_are_left
from pyinfra_kubevirt.host.state import HostState
from pyinfra_kubevirt.operations.guests.undeclared import declared_in_cluster
from pyinfra_kubevirt.remote.survey import survey_guests
from pyinfra_kubevirt.runtime import Session
from pyinfra_kubevirt.settings import Settings
from pyinfra_kubevirt.settings.guests import Guest

_NOT_ENDED = "status.phase!=Succeeded,status.phase!=Failed"


def shortages(
    session: Session,
    host: HostState,
    settings: Settings,
    guests: Sequence[Guest],
    *,
    start_now: bool = False,
) -> list[Finding]:
    """Return findings if the cluster lacks memory, CPU or cards for these guests.

    `host` and `settings` may be those of another host of the session's cluster. With `start_now`,
    no stage comes between this check and the guests' start.
    """
    if session.is_planned("cluster-absent") or not guests:
        return []
    view = View.of(survey_guests(session.cluster), host, settings)
    if not guests_to_schedule(view, guests):
        return []  # This spares a rerun from listing every pod in the cluster.
    pods = session.cluster.list("v1", "Pod", fields=_NOT_ENDED)
    return [
        *room_in_cluster(view, guests, pods),
        *(found for guest in guests if start_now for found in room_in_each_pool(view, guest, pods)),
        *cards_are_left(view, guests, declared_in_cluster(session)),
    ]
