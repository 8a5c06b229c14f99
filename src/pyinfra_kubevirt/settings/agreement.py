"""The settings that describe a cluster rather than a host, so its hosts must agree on them."""

from collections.abc import Iterator

from pyinfra_kubevirt.findings import Finding
from pyinfra_kubevirt.settings import Settings
from pyinfra_kubevirt.settings.cluster import AddonSettings
from pyinfra_kubevirt.settings.storage import StorageSettings

CLUSTER_WIDE = (
    "platform",
    "kubeconfig",
    "kube_context",
    "openshift_pool",
    "kubernetes_version",
    "kubernetes_image_repository",
    "pod_cidr",
    "service_cidr",
    "allow_emulation",
    "vm_namespace",
    "image_import_route",
    "minio_image",
    *AddonSettings.model_fields,
    *StorageSettings.model_fields,
)


def disagreements(names: tuple[str, str], one: Settings, other: Settings) -> Iterator[Finding]:
    for key in CLUSTER_WIDE:
        if getattr(one, key) != getattr(other, key):
            yield Finding(
                "settings-disagree",
                f"{key} is {_shown(one, key)} on {names[0]} and {_shown(other, key)} on "
                f"{names[1]}, but it holds for the whole cluster",
                "Set it once, in group_data/all.py.",
            )


def _shown(settings: Settings, key: str) -> str:
    value = getattr(settings, key)
    return (",".join(map(str, value)) or "empty") if isinstance(value, tuple) else str(value)
