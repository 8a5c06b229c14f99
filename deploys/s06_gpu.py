from pyinfra_kubevirt.checks.host import BINDING
from pyinfra_kubevirt.operations.gpu import offer, proof
from pyinfra_kubevirt.operations.site import verify
from pyinfra_kubevirt.runtime import run_as_file, stage
from pyinfra_kubevirt.settings import Settings


@stage("06 GPU")
def gpu(settings: Settings) -> None:
    """Stage 06: offer the cards to KubeVirt, and prove that a guest receives them."""
    proof.no_leftovers(name="No earlier proof guest holds a card")
    verify.host(name="The cards are on their driver", checks=BINDING)
    offer.provided(name="The provider can offer the cards")
    offer.permitted(name="KubeVirt permits the cards")
    offer.advertised(name="The node offers the cards")
    proof.proof_namespace(name="The namespace for proof guests is set up")
    proof.proven(name="A disposable guest sees each card, and the host gets it back")


run_as_file(__name__, gpu)
