from pyinfra_kubevirt.operations.addons import multus
from pyinfra_kubevirt.runtime import run_as_file, stage
from pyinfra_kubevirt.settings import Settings


@stage("12 LAN")
def lan(settings: Settings) -> None:
    """Stage 12: Multus, through which a guest gets its interface on the host's bridge."""
    multus.daemon(name="Multus runs")


run_as_file(__name__, lan)
