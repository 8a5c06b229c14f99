"""Reads the hosts of an inventory and their clusters, with two commands for each host.

A third asks restic, if `backup_max_age` is set.
"""

# First, for gevent.
from pyinfra_kubevirt.cli.inventory import settings_of
from pyinfra_kubevirt.host.role import Role

# isort: split
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from gevent.pool import Pool
from pyinfra.api.host import Host
from pyinfra.api.state import State

from pyinfra_kubevirt.checks.chain import Link
from pyinfra_kubevirt.cli.backup_age import BackupAges, read_backup_ages
from pyinfra_kubevirt.cluster.support import support_lasts
from pyinfra_kubevirt.findings import Finding, Refusal
from pyinfra_kubevirt.guests.check_card_drivers import DriverReport
from pyinfra_kubevirt.host.state import HostState
from pyinfra_kubevirt.kube.client import Client
from pyinfra_kubevirt.objects.cluster import ClusterState
from pyinfra_kubevirt.remote.connect import (
    ANY_KUBECONFIG,
    open_cluster,
    sees_host,
)
from pyinfra_kubevirt.remote.launcher import driver_reports
from pyinfra_kubevirt.remote.readonly_shell import ReadOnlyShell
from pyinfra_kubevirt.remote.survey import survey_objects, with_environments
from pyinfra_kubevirt.runtime.roster import Roster, role_of
from pyinfra_kubevirt.settings import Settings

_HOSTS_AT_ONCE = 16
_PATIENCE_SECONDS = 5

_Cluster = tuple[Client, ClusterState]


@dataclass(frozen=True)
class SeenHost:
    host: Host
    settings: Settings
    state: HostState | Refusal
    """The refusal says why the host was not reached."""
    cluster: ClusterState | Link
    """The link says why the cluster was not read."""
    backups: BackupAges = field(default_factory=BackupAges)
    drivers: Sequence[DriverReport] = ()

    @property
    def support_warnings(self) -> list[Finding]:
        """A cluster that someone else built has that vendor's dates, so it gets none."""
        if not (self.settings.builds_cluster and isinstance(self.cluster, ClusterState)):
            return []
        return list(support_lasts(self.cluster.nodes, datetime.now(UTC).date()))


def read_hosts(run: State, *, asks_guests: bool = False) -> list[SeenHost]:
    """Read each host within the limit. A worker's cluster is read through its control plane."""
    settings = {host: settings_of(host) for host in run.inventory}
    chosen = [host for host in run.inventory if run.is_host_in_limit(host)]
    workers = [host for host in chosen if role_of(host) is Role.WORKER]
    planes = list(dict.fromkeys(Roster.of(host).control_plane for host in chosen))
    clusters: dict[Host, _Cluster | Link] = {}
    pool = Pool(_HOSTS_AT_ONCE)
    try:
        seen = {
            each.host: each
            for group in (planes, workers)
            for each in pool.map(
                lambda host: _read(host, settings[host], clusters, asks_guests), group
            )
        }
    finally:
        for host in (*planes, *workers):
            host.disconnect()
    return [seen[host] for host in chosen]


def _read(
    host: Host, settings: Settings, clusters: dict[Host, _Cluster | Link], asks_guests: bool
) -> SeenHost:
    try:
        shell = ReadOnlyShell(host) if sees_host(host, settings) else None
        state = shell.snapshot() if shell else HostState(is_seen=False)
    except Refusal as refusal:
        return SeenHost(host, settings, refusal, Link(unseen="the host was not reached"))
    state = replace(state, role=role_of(host))
    if role_of(host) is not Role.WORKER:
        clusters[host] = _read_cluster(host, shell, state, settings)
    away = Link(unseen="its control plane was not reached")
    cluster = clusters.get(Roster.of(host).control_plane, away)
    if isinstance(cluster, Link):
        return SeenHost(host, settings, state, cluster)
    node = settings.node_name or state.hostname.lower() or None
    seen = with_environments(*cluster, node)
    backups = read_backup_ages(shell, settings, seen, node) if shell and node else BackupAges()
    drivers = driver_reports(cluster[0], seen.vmis, settings, node) if asks_guests else []
    return SeenHost(host, settings, state, seen, backups, drivers)


def _read_cluster(
    host: Host, shell: ReadOnlyShell | None, state: HostState, settings: Settings
) -> _Cluster | Link:
    try:
        client = open_cluster(
            settings,
            lambda: shell or ReadOnlyShell(host),
            lambda _: None,
            _PATIENCE_SECONDS,
            ANY_KUBECONFIG,
        )
        return client, survey_objects(client)
    except Refusal as refusal:
        if refusal.findings[0].code != "cluster-absent":
            return Link(refusal.findings)
    if not state.is_root:
        return Link(unseen="its credentials need root")
    if state.node.has_kubelet or state.residue:
        return Link(unseen="this node has no administrator's kubeconfig")
    remedy = "pyinfra inventory.py deploys/site.py"
    return Link((Finding("cluster-absent", "the host is not part of a cluster", remedy),))
