"""The settings that describe a cluster rather than a host, so its hosts must agree on them."""

from collections.abc import Iterator, Mapping, Sequence

from pyinfra_kubevirt.findings import Finding
from pyinfra_kubevirt.settings import Settings
from pyinfra_kubevirt.settings.cluster import AddonSettings
from pyinfra_kubevirt.settings.guests import Guest
from pyinfra_kubevirt.settings.storage import StorageSettings

CLUSTER_WIDE = (
    "platform",
    "kubeconfig",
    "kube_context",
    "openshift_pool",
    "kubernetes_version",
    "kubernetes_image_repository",
    "control_plane_endpoint",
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


def namesakes(declared: Mapping[str, Sequence[Guest]]) -> Iterator[Finding]:
    """Yield a finding for each guest that two hosts declare differently under one name.

    `declared` holds the guests of each host of a cluster.
    """
    first: dict[str, tuple[str, Guest]] = {}
    for host, guests in declared.items():
        for guest in guests:
            other_host, other = first.setdefault(guest.name, (host, guest))
            if keys := [key for key, value in guest if value != getattr(other, key)]:
                yield Finding(
                    "guest-name-repeated",
                    f"{other_host} and {host} both declare a guest named {guest.name}, and differ "
                    f"in {', '.join(keys)}; a cluster has only one guest of each name",
                    "Give the guest that does not exist yet another name (windows_vm_name). If one "
                    "guest is meant, declare it only on the host where it lives.",
                )


def _shown(settings: Settings, key: str) -> str:
    value = getattr(settings, key)
    return (",".join(map(str, value)) or "empty") if isinstance(value, tuple) else str(value)
