"""Multus, which gives a pod further network interfaces."""

from pyinfra_kubevirt.findings import Finding
from pyinfra_kubevirt.objects import Object
from pyinfra_kubevirt.objects.labels import first_container, named

API, ATTACHMENT = "k8s.cni.cncf.io/v1", "NetworkAttachmentDefinition"
DAEMON_SET = "kube-multus-ds"
ABSENT = Finding(
    "multus-absent", "a guest has lan, and Multus is not installed", "Run deploys/s12_lan.py."
)
_CONFIGURATION = "/host/etc/cni/net.d/00-multus.conf"


def is_daemon(workload: Object) -> bool:
    """Whether this is Multus, under the name that any of its installers gives it."""
    return workload["kind"] == "DaemonSet" and "multus" in workload["metadata"]["name"]


def patched(bundle: list[Object], version: str) -> list[Object]:
    """Pin upstream's moving image tag, and protect a pod on which every new pod now depends."""
    daemon_set = named(bundle, "DaemonSet", DAEMON_SET)
    pod, daemon = daemon_set["spec"]["template"]["spec"], first_container(daemon_set)
    for container in (*pod.get("initContainers", []), daemon):
        container["image"] = f"{container['image'].rpartition(':')[0]}:{version}-thick"
    pod["priorityClassName"] = "system-node-critical"
    # Upstream's limit of 50Mi gets it killed when many pods start together, as after a reboot.
    daemon["resources"]["limits"] = {"memory": "1Gi"}
    # Until it has written this file, a new pod gets no second interface.
    daemon["readinessProbe"] = {
        "exec": {"command": ["test", "-s", _CONFIGURATION]},
        "timeoutSeconds": 10,
    }
    return bundle
