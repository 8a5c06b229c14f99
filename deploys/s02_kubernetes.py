"""Stage 02: containerd, kubeadm and Calico."""

from pyinfra_kubevirt.deploys._platforms import replaceable
from pyinfra_kubevirt.operations import (
    _containerd,
    _control_plane,
    _fitness,
    _node,
    _packages,
    kubeadm,
)
from pyinfra_kubevirt.runtime import run_as_file, stage
from pyinfra_kubevirt.settings import Settings


@stage("02 Kubernetes")
@replaceable
def kubernetes(settings: Settings) -> None:
    """Stage 02: a cluster whose nodes can run pods."""
    _fitness.for_kubernetes(name="Nothing rules out this cluster")
    _node.swap_off(name="Swap is off")
    _node.kernel_settings(name="Modules and sysctls are set")
    _node.private_ca(name="The private CA is trusted, if there is one")
    _packages.prerequisites(name="curl and containerd are installed")
    _containerd.configured(name="containerd is set up for Kubernetes")
    _packages.repository(name="apt trusts the Kubernetes repository")
    _packages.kubernetes(name=f"Kubernetes {settings.kubernetes_version} is installed and held")
    kubeadm.init(name="The cluster is initialised")
    _control_plane.kubeconfig(name="The login user has a kubeconfig")
    _control_plane.schedulable(name="The node is schedulable")
    _control_plane.pod_network(name="Calico runs")
    if settings.place and settings.place.is_worker:
        kubeadm.join(name="The host is a node of the cluster")
    _control_plane.takes_pods(name="The node takes pods")


run_as_file(__name__, kubernetes)
