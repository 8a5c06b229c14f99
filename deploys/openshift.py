from pyinfra.api.exceptions import DeployError

from pyinfra_kubevirt.deploys.site import site
from pyinfra_kubevirt.runtime import run_as_file, stage
from pyinfra_kubevirt.settings import Settings


@stage("")
def openshift(settings: Settings) -> None:
    """Site for OpenShift: a MachineConfig takes the place of stage 00, and no cluster is built."""
    if settings.platform != "openshift":
        # Every later run of a single stage, and the doctor, must come to the same conclusion.
        raise DeployError(
            'this deploy needs platform="openshift" in the inventory; nothing was changed'
        )
    site(settings)


run_as_file(__name__, openshift)
