"""Looks at the hosts of an inventory, with two commands each."""

# First, for gevent.
from pyinfra_kubevirt.cli.inventory import load, settings_of

# isort: split
from collections.abc import Sequence
from shlex import join

from gevent.pool import Pool
from pyinfra.api.host import Host

from pyinfra_kubevirt.checks.chain import CLUSTER_LINKS, HOST_LINKS, Diagnosis, Link, unseen
from pyinfra_kubevirt.checks.live_chain import diagnose_host
from pyinfra_kubevirt.cli.onlooker import Onlooker
from pyinfra_kubevirt.cluster_state import ClusterState
from pyinfra_kubevirt.findings import Finding, Refusal
from pyinfra_kubevirt.hardware.state import HostState
from pyinfra_kubevirt.kube.client import Client
from pyinfra_kubevirt.kube.credentials import Credentials
from pyinfra_kubevirt.kube.survey import survey
from pyinfra_kubevirt.runtime.access import ADMIN_CONF, direct, sees_host
from pyinfra_kubevirt.runtime.tunnel import Tunnel
from pyinfra_kubevirt.settings import Settings

_KUBECONFIGS = (
    ADMIN_CONF,
    "/etc/rancher/k3s/k3s.yaml",
    "/etc/rancher/rke2/rke2.yaml",
    "/var/lib/k0s/pki/admin.conf",
    "/var/snap/microk8s/current/credentials/client.config",
)
_FIRST_KUBECONFIG = f"""
for file in {join(_KUBECONFIGS)}; do
    if [ -r "$file" ]; then echo "$file"; cat "$file"; break; fi
done"""
_HOSTS_AT_ONCE = 16
_PATIENCE_SECONDS = 5


def diagnose_inventory(inventory: str, data: Sequence[str], gpus: Sequence[str]) -> list[Diagnosis]:
    chosen = [f"gpu_pci_addresses={','.join(gpus)}"] if gpus else []
    hosts = list(load(inventory, [*data, *chosen]).inventory)
    settings = [settings_of(host) for host in hosts]
    return list(Pool(_HOSTS_AT_ONCE).imap(_diagnose, hosts, settings))


def _diagnose(host: Host, settings: Settings) -> Diagnosis:
    if not sees_host(host, settings):
        cluster = _direct_survey(settings, settings.node_name)
        return diagnose_host(host.name, HostState(is_seen=False), settings, cluster)
    try:
        shell = Onlooker(host)
        state = shell.snapshot()
        return diagnose_host(host.name, state, settings, _cluster(shell, state, settings))
    except Refusal as refusal:
        links = unseen((*HOST_LINKS, *CLUSTER_LINKS), "the host was not reached")
        return Diagnosis(host.name, {"connection": Link(refusal.findings), **links})
    finally:
        host.disconnect()


def _direct_survey(settings: Settings, node: str | None) -> ClusterState | Link:
    try:
        return survey(direct(settings, lambda _: None, _PATIENCE_SECONDS), node)
    except Refusal as refusal:
        return Link(refusal.findings)


def _cluster(shell: Onlooker, state: HostState, settings: Settings) -> ClusterState | Link:
    if not settings.builds_cluster:
        return _direct_survey(settings, settings.node_name or state.hostname.lower())
    found = shell.read(_FIRST_KUBECONFIG, doing="reading a kubeconfig", secret=True)
    origin, _, kubeconfig = found.partition("\n")
    if origin:
        try:
            credentials = Credentials.from_kubeconfig(kubeconfig, origin=origin)
            client = Client(credentials, Tunnel(shell).dial, patience=_PATIENCE_SECONDS)
            return survey(client, settings.node_name or state.hostname.lower())
        except Refusal as refusal:
            return Link(refusal.findings)
    if not state.is_root:
        return Link(unseen="its credentials need root")
    if state.node.has_kubelet or state.residue:
        return Link(unseen="this node has no administrator's kubeconfig")
    remedy = "pyinfra inventory.py deploys/site.py"
    return Link((Finding("cluster-absent", "the host is not part of a cluster", remedy),))
