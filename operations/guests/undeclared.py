"""Warns of our guests that no host of the inventory declares any more."""

from contextlib import suppress

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.guests.check_undeclared import declared_names, undeclared_guests
from pyinfra_kubevirt.objects.cluster import ClusterState
from pyinfra_kubevirt.objects.labels import CDI_API, KUBEVIRT_API
from pyinfra_kubevirt.runtime import Session
from pyinfra_kubevirt.settings import Settings


def settings_by_host(session: Session) -> dict[str, Settings]:
    """Return the settings of each host of the cluster, whether or not it is in this run."""
    found = {}
    for host in session.roster.hosts:
        # Bad settings on a host that is left out of the run must not stop the run.
        with suppress(Refusal):
            found[host.name] = Session.of(host).settings
    return found


def declared_in_cluster(session: Session) -> set[str]:
    return declared_names(settings_by_host(session).values())


def warn_of_undeclared(session: Session) -> None:
    """Warn of our guests that no host declares. Only the run's first host in a cluster does this.

    A cluster that is down is skipped, since other steps report that.
    """
    if session.roster.taking_part[:1] != [session.host]:
        return
    with session.only_if_up():
        cluster = ClusterState(
            vms=tuple(session.objects.list(KUBEVIRT_API, "VirtualMachine")),
            data_volumes=tuple(session.objects.list(CDI_API, "DataVolume")),
        )
        session.judge(undeclared_guests(cluster, declared_in_cluster(session)))
