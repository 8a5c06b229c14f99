"""Stage 02: containerd, kubeadm and Calico."""

from pyinfra.context import ctx_host

from pyinfra_kubevirt.deploys._certificates import keep_certificates_valid
from pyinfra_kubevirt.deploys._platforms import replaceable
from pyinfra_kubevirt.host.role import Role
from pyinfra_kubevirt.operations import kubeadm
from pyinfra_kubevirt.operations.cluster import (
    containerd,
    control_plane,
    node,
    packages,
    shutdown_guard,
)
from pyinfra_kubevirt.operations.site import preconditions
from pyinfra_kubevirt.runtime import Session, run_as_file, stage
from pyinfra_kubevirt.runtime.roster import role_of
from pyinfra_kubevirt.settings import Settings


@stage("02 Kubernetes")
@replaceable
def kubernetes(settings: Settings) -> None:
    """Stage 02: a cluster whose nodes can run pods."""
    if not Session.of(ctx_host.get()).in_site:
        keep_certificates_valid(settings)
    before_init(settings)
    kubeadm.init(name="The cluster is initialised")
    after_init(settings)


def before_init(settings: Settings) -> None:
    preconditions.for_kubernetes(name="Nothing rules out this cluster")
    node.swap_off(name="Swap is off")
    node.kernel_settings(name="Modules and sysctls are set")
    node.private_ca(name="The private CA is trusted, if there is one")
    packages.prerequisites(name="curl and containerd are installed")
    containerd.configured(name="containerd is set up for Kubernetes")
    packages.repository(name="apt trusts the Kubernetes repository")
    packages.kubernetes(name="The packages of Kubernetes are installed and held")


def after_init(settings: Settings) -> None:
    control_plane.kubeconfig(name="The login user has a kubeconfig")
    control_plane.schedulable(name="The node is schedulable")
    control_plane.pod_network(name="Calico runs")
    if role_of(ctx_host.get()) is Role.WORKER:
        kubeadm.join(name="The host is a node of the cluster")
    control_plane.takes_pods(name="The node takes pods")
    shutdown_guard.installed(name="A shutdown of the host waits for its guests")


run_as_file(__name__, kubernetes)
