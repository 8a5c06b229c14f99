from pyinfra_kubevirt.operations import _addons
from pyinfra_kubevirt.runtime import run_as_file, stage
from pyinfra_kubevirt.settings import Settings


@stage("13 MetalLB")
def metallb(settings: Settings) -> None:
    """Stage 13: MetalLB, with a pool that some node really announces."""
    _addons.pool_is_usable(name="The pool's addresses are free")
    _addons.load_balancer(name="MetalLB runs")
    _addons.pool(name="The pool is advertised")
    _addons.node_is_not_excluded(name="The node is not excluded from load balancers")
    _addons.pool_is_announced(name="A node is eligible to announce")


run_as_file(__name__, metallb)
