"""Planned work on a host. It acts only on the hosts that one of its two settings names."""

from pyinfra.context import ctx_host

from pyinfra_kubevirt.checks.host import BINDING
from pyinfra_kubevirt.operations.gpu import offer, proof
from pyinfra_kubevirt.operations.maintenance import out_of_service
from pyinfra_kubevirt.operations.site import verify
from pyinfra_kubevirt.runtime import run_as_file, stage
from pyinfra_kubevirt.settings import Settings


@stage("Maintenance")
def maintenance(settings: Settings) -> None:
    """Shut a host's guests down and keep them off, or prove its cards and start them again."""
    out_of_service.require_names(name="The settings name a host")
    name = ctx_host.get().name
    if name in settings.take_out_of_service:
        out_of_service.taken_out(name="The host is out of service, and its guests are off")
    if name in settings.put_in_service:
        out_of_service.node_is_ready(name="The node is ready")
        proof.no_leftovers(name="No earlier proof guest holds a card")
        verify.host(name="The cards are on their driver", checks=BINDING)
        offer.advertised(name="The node offers the cards")
        proof.proven(name="A disposable guest sees each card, and the host gets it back")
        out_of_service.put_back(name="The host is in service, and its guests run again")


run_as_file(__name__, maintenance)
