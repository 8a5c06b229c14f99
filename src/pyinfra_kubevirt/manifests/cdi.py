"""The CDI custom resource."""

from pyinfra_kubevirt.manifests.common import MANAGED
from pyinfra_kubevirt.objects import Object, Ref

CDI_RESOURCE = Ref("cdi.kubevirt.io/v1beta1", "CDI", "cdi")
UPLOAD_PROXY = "cdi-uploadproxy"
UPLOAD_PROXY_CA = "cdi-uploadproxy-signer-bundle"
_WAIT_FOR_CONSUMER = "HonorWaitForFirstConsumer"


def cdi(gates: tuple[str, ...] = ()) -> Object:
    """`gates` are those already in the cluster: the list is atomic, so they must be sent again."""
    # Cached writes to a slow disk count against the limit, and CDI's own 600M is too little.
    importer = {
        "requests": {"cpu": "100m", "memory": "128Mi"},
        "limits": {"cpu": "2", "memory": "2Gi"},
    }
    return CDI_RESOURCE.stub(
        metadata={"labels": MANAGED},
        spec={
            "uninstallStrategy": "BlockUninstallIfWorkloadsExist",
            "config": {
                "featureGates": list(dict.fromkeys([*gates, _WAIT_FOR_CONSUMER])),
                "podResourceRequirements": importer,
            },
        },
    )
