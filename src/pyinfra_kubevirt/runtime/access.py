"""Finds the cluster's credentials and opens a client with them."""

from collections.abc import Callable

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.kube.client import Client
from pyinfra_kubevirt.kube.credentials import Credentials
from pyinfra_kubevirt.runtime.shell import Shell
from pyinfra_kubevirt.runtime.tunnel import Tunnel
from pyinfra_kubevirt.settings import Settings

ADMIN_CONF = "/etc/kubernetes/admin.conf"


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
            f"there is no cluster here: {ADMIN_CONF} is missing",
            "Run deploys/s02_kubernetes.py, or deploys/site.py.",
        )
    credentials = Credentials.from_kubeconfig(kubeconfig, origin=ADMIN_CONF)
    client = Client(credentials, Tunnel(shell).dial, progress=progress, patience=patience)
    client.wait_until_serving()
    return client
