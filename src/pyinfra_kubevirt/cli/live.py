"""Diagnoses the live hosts of an inventory for the doctor."""

# First, for gevent.
from pyinfra_kubevirt.cli.inventory import load, settings_of

# isort: split
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pyinfra_kubevirt.checks.chain import CLUSTER_LINKS, HOST_LINKS, Diagnosis, Link, unseen
from pyinfra_kubevirt.checks.live_chain import diagnose_host
from pyinfra_kubevirt.cli.hosts import SeenHost, read_hosts
from pyinfra_kubevirt.findings import Finding, Refusal
from pyinfra_kubevirt.guests.check_undeclared import declared_names, undeclared_guests
from pyinfra_kubevirt.objects.cluster import ClusterState
from pyinfra_kubevirt.runtime.roster import Roster
from pyinfra_kubevirt.settings.agreement import namesakes


def diagnose_inventory(
    inventory: str, data: Sequence[str], gpus: Sequence[str], limit: Sequence[str] = ()
) -> list[Diagnosis]:
    chosen = [f"gpu_pci_addresses={','.join(gpus)}"] if gpus else []
    hosts = read_hosts(load(inventory, [*data, *chosen], limit), asks_guests=True)
    # A host that is named by its address comes with no guests to compare.
    first_of_cluster = {Roster.of(each.host): each for each in _control_planes_last(hosts)}
    compared = first_of_cluster.values() if Path(inventory).is_file() else ()
    return [_diagnose(each, any(each is other for other in compared)) for each in hosts]


def _control_planes_last(hosts: Sequence[SeenHost]) -> list[SeenHost]:
    return sorted(hosts, key=lambda each: Roster.of(each.host).control_plane is each.host)


def _diagnose(seen: SeenHost, speaks_for_cluster: bool) -> Diagnosis:
    if isinstance(seen.state, Refusal):
        links = unseen((*HOST_LINKS, *CLUSTER_LINKS), "the host was not reached")
        return Diagnosis(seen.host.name, {"connection": Link(seen.state.findings), **links})
    diagnosis = diagnose_host(seen.host.name, seen.state, seen.settings, seen.cluster, seen.drivers)
    if warnings := seen.support_warnings:
        cluster = diagnosis.links["cluster"].adding(warnings)
        diagnosis = replace(diagnosis, links={**diagnosis.links, "cluster": cluster})
    if seen.backups.findings:
        disks = diagnosis.links["disk"].adding(seen.backups.findings)
        diagnosis = replace(diagnosis, links={**diagnosis.links, "disk": disks})
    if not (speaks_for_cluster and isinstance(seen.cluster, ClusterState)):
        return diagnosis
    guests = diagnosis.links["VM"].adding(_inventory_faults(seen, seen.cluster))
    return replace(diagnosis, links={**diagnosis.links, "VM": guests})


def _inventory_faults(seen: SeenHost, cluster: ClusterState) -> list[Finding]:
    """Return the faults that only the settings of all the cluster's hosts show together."""
    hosts = {each.name: settings_of(each) for each in Roster.of(seen.host).hosts}
    repeated = namesakes({name: each.declared_guests for name, each in hosts.items()})
    return [
        *(each.under(seen.settings.waived_findings) for each in repeated),
        *undeclared_guests(cluster, declared_names(hosts.values())),
    ]
