from pyinfra_kubevirt.operations import _kubevirt
from pyinfra_kubevirt.runtime import run_as_file, stage
from pyinfra_kubevirt.settings import Settings


@stage("04 KubeVirt")
def kubevirt(settings: Settings) -> None:
    """Stage 04: KubeVirt with the HostDevices gate, and virtctl on a host that we set up."""
    _kubevirt.operator(name="The operator runs")
    _kubevirt.custom_resource(name="KubeVirt is deployed")
    if settings.builds_cluster:
        _kubevirt.virtctl(name="virtctl is installed")


run_as_file(__name__, kubevirt)
