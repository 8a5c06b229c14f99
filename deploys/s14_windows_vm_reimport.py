"""Stage 14: rebuild a guest's disk. It runs only with `confirm_reimport` naming the guest."""

from pyinfra_kubevirt.checks.host import BINDING
from pyinfra_kubevirt.operations.guests import create, endpoints, reimport, reimport_record
from pyinfra_kubevirt.operations.site import verify
from pyinfra_kubevirt.runtime import run_as_file, stage
from pyinfra_kubevirt.settings import Settings


@stage("14 Windows VM reimport")
def windows_vm_reimport(settings: Settings) -> None:
    """Stage 14: give a guest a fresh copy of its image. The old disk goes last."""
    create.configured(name="A guest is configured")
    verify.host(name="Cards are on their driver", checks=BINDING)
    reimport.reimport(name="Rebuild the disk")
    reimport_record.close(name="Other clusters of the run are done too")
    verify.host(name="Cards stayed on their driver", checks=BINDING)
    endpoints.in_summary(name="The guests' addresses are known")


run_as_file(__name__, windows_vm_reimport)
