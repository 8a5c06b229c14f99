"""Our adjustments to upstream's bundles."""

import re

from pyinfra_kubevirt.manifests.common import first_container, named
from pyinfra_kubevirt.objects import Object

DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
LOCAL_PATH_CLASS = "local-path"
IGNORE_EXCLUSION = "--ignore-exclude-lb"


def make_default(storage_class: Object) -> None:
    storage_class["metadata"].setdefault("annotations", {})[DEFAULT_CLASS] = "true"


def local_path(bundle: list[Object], *, is_default: bool) -> list[Object]:
    if is_default:
        make_default(named(bundle, "StorageClass", LOCAL_PATH_CLASS))
    for obj in bundle:
        if helper := obj.get("data", {}).get("helperPod.yaml"):
            # Upstream leaves this image untagged, and it runs as root over every disk.
            obj["data"]["helperPod.yaml"] = re.sub(r"(?m)busybox$", "busybox:1.37.0", helper)
    return bundle


def metrics_server(bundle: list[Object], *, verify_kubelet: bool) -> list[Object]:
    if not verify_kubelet:
        server = first_container(named(bundle, "Deployment", "metrics-server"))
        server.setdefault("args", []).append("--kubelet-insecure-tls")
    return bundle


def metallb(bundle: list[Object]) -> list[Object]:
    # kubeadm puts its exclusion label back on upgrades, which would silence the speaker.
    speaker = first_container(named(bundle, "DaemonSet", "speaker"))
    speaker.setdefault("args", []).append(IGNORE_EXCLUSION)
    return bundle
