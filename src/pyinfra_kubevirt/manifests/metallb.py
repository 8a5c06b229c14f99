"""The address pool. Without its advertisement, MetalLB assigns addresses and announces none."""

from pyinfra_kubevirt.manifests.common import MANAGED
from pyinfra_kubevirt.objects import Object, Ref
from pyinfra_kubevirt.settings import Settings

API = "metallb.io/v1beta1"
NAMESPACE = "metallb-system"
POOL = "pyinfra-kubevirt"
EXCLUSION_LABEL = "node.kubernetes.io/exclude-from-external-load-balancers"


def pool(settings: Settings, namespace: str = NAMESPACE) -> list[Object]:
    specs: dict[str, Object] = {
        "IPAddressPool": {"addresses": list(settings.metallb_addresses)},
        "L2Advertisement": {"ipAddressPools": [POOL]},
    }
    return [
        Ref(API, kind, POOL, namespace).stub(metadata={"labels": MANAGED}, spec=spec)
        for kind, spec in specs.items()
    ]
