"""Finds the cluster's credentials and opens a client with them."""

import socket
from collections.abc import Callable

from pyinfra.api.host import Host
from pyinfra.connectors.local import LocalConnector

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.kube.client import Client
from pyinfra_kubevirt.kube.credentials import Credentials
from pyinfra_kubevirt.runtime.shell import Shell
from pyinfra_kubevirt.runtime.tunnel import Tunnel
from pyinfra_kubevirt.settings import Settings

ADMIN_CONF = "/etc/kubernetes/admin.conf"


def sees_host(host: Host, settings: Settings) -> bool:
    """Beside a cluster that exists, @local means the controller, which is none of its nodes."""
    return settings.builds_cluster or not isinstance(host.connector, LocalConnector)


def direct(settings: Settings, progress: Callable[[str], None], patience: float) -> Client:
    """A client from the controller's own kubeconfig."""
    credentials = Credentials.on_controller(settings.kubeconfig, settings.kube_context)
    return Client(credentials, _dial, progress=progress, patience=patience)


def _dial(address: str, port: int) -> socket.socket:
    return socket.create_connection((address, port), timeout=30)


def connect(
    shell: Shell, settings: Settings, progress: Callable[[str], None], patience: float
) -> Client:
    # Not a fact: pyinfra prints the output of facts at -vvv.
    kubeconfig = shell.read(
        f"test ! -e {ADMIN_CONF} || cat {ADMIN_CONF}", doing=f"reading {ADMIN_CONF}", secret=True
    )
    if not kubeconfig:
        raise Refusal.of(
            "cluster-absent",
            f"there is no cluster on {shell.host.name}: {ADMIN_CONF} is missing",
            "Run deploys/s02_kubernetes.py, or deploys/site.py.",
        )
    credentials = Credentials.from_kubeconfig(kubeconfig, origin=ADMIN_CONF)
    client = Client(credentials, Tunnel(shell).dial, progress=progress, patience=patience)
    client.wait_until_serving()
    return client
