"""Reads the cluster for the checks, with all its requests in flight together."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pyinfra_kubevirt.addons import hostpath, metallb, multus, nfs
from pyinfra_kubevirt.gpu import proof_record
from pyinfra_kubevirt.kube.client import Client, concurrently
from pyinfra_kubevirt.kube.errors import ApiError
from pyinfra_kubevirt.kube.reader import ObjectReader
from pyinfra_kubevirt.objects import Object, dig, dra_slices
from pyinfra_kubevirt.objects.cluster import ClusterState, devices_held, full_name
from pyinfra_kubevirt.objects.labels import CDI_API, KUBEVIRT_API
from pyinfra_kubevirt.objects.readiness import status_of
from pyinfra_kubevirt.objects.stragglers import DAEMON_LABEL

_STACK = (
    "kube-system",
    "local-path-storage",
    "kubevirt",
    "cdi",
    "minio",
    metallb.NAMESPACE,
    hostpath.NAMESPACE,
    nfs.NAMESPACE,
)

# The field of ClusterState, then the arguments of Client.list.
_Source = tuple[str, str, str, str | None, str]
_OFFERS: list[_Source] = [
    ("nodes", "v1", "Node", None, ""),
    ("kubevirt", KUBEVIRT_API, "KubeVirt", None, ""),
]
_CLAIMS: list[_Source] = [
    ("device_classes", dra_slices.API, "DeviceClass", None, ""),
    ("resource_slices", dra_slices.API, "ResourceSlice", None, ""),
    ("resource_claims", dra_slices.API, "ResourceClaim", None, ""),
]
_GUESTS: list[_Source] = [
    *_OFFERS,
    *_CLAIMS,
    ("vms", KUBEVIRT_API, "VirtualMachine", None, ""),
    ("vmis", KUBEVIRT_API, "VirtualMachineInstance", None, ""),
    ("launchers", "v1", "Pod", None, "kubevirt.io=virt-launcher"),
    ("data_volumes", CDI_API, "DataVolume", None, ""),
    ("proofs", "v1", "ConfigMap", proof_record.NAMESPACE, ""),
]
_REST: list[_Source] = [
    ("cdi", CDI_API, "CDI", None, ""),
    ("workloads", "apps/v1", "Deployment", None, ""),
    ("workloads", "apps/v1", "DaemonSet", None, ""),
    ("storage_classes", "storage.k8s.io/v1", "StorageClass", None, ""),
    ("storage_profiles", CDI_API, "StorageProfile", None, ""),
    ("daemon_pods", "v1", "Pod", None, DAEMON_LABEL),
    ("claims", "v1", "PersistentVolumeClaim", None, ""),
    ("services", "v1", "Service", None, ""),
    ("pools", metallb.API, "IPAddressPool", None, ""),
    ("advertisements", metallb.API, "L2Advertisement", None, ""),
    ("advertisements", metallb.API, "BGPAdvertisement", None, ""),
    # As its manifest labels them, and as its chart does.
    ("speakers", "v1", "Pod", None, "component=speaker"),
    ("speakers", "v1", "Pod", None, "app.kubernetes.io/component=speaker"),
]


def survey(client: Client, node: str | None = None) -> ClusterState:
    """Read all that the checks need from the cluster.

    If `node` is given, only the launchers on that node are asked for their cards.
    """
    return with_environments(client, survey_objects(client), node)


def survey_objects(client: Client) -> ClusterState:
    """Read the cluster's objects, which are the same whichever node is checked."""
    state = _read(client, _GUESTS + _REST)
    return replace(
        state,
        workloads=tuple(
            each
            for each in state.workloads
            if each["metadata"]["namespace"] in _STACK or multus.is_daemon(each)
        ),
        speakers=tuple(pod for pod in state.speakers if "speaker" in pod["metadata"]["name"]),
        warning_events=_warning_events(client, state),
    )


def _warning_events(client: Client, state: ClusterState) -> tuple[Object, ...]:
    """Read the warning events in the namespaces of guests that are not ready.

    API errors are ignored, since events only add to what the objects themselves say.
    """
    unready = [each for each in (*state.vms, *state.vmis) if not status_of(each).is_ready]
    events = []
    for namespace in sorted({each["metadata"]["namespace"] for each in unready}):
        with suppress(ApiError):
            events += client.list("v1", "Event", namespace, fields="type=Warning")
    return tuple(sorted(events, key=lambda e: e.get("lastTimestamp") or e.get("eventTime") or ""))


def survey_guests(client: ObjectReader) -> ClusterState:
    """Read only the objects that tell who holds or wants a card."""
    return _read(client, _GUESTS)


def survey_offers(client: ObjectReader) -> ClusterState:
    """Read only the objects that tell which devices are permitted and advertised."""
    return _read(client, _OFFERS + _CLAIMS)


def survey_launcher(client: Client, launcher: Object) -> ClusterState:
    """Read only what tells which devices this launcher has."""
    if launcher["spec"].get("resourceClaims"):
        return _read(client, _CLAIMS)
    return ClusterState(environments={full_name(launcher): pci_environment(client, launcher)})


def with_environments(client: Client, state: ClusterState, node: str | None) -> ClusterState:
    def attempt(pod: Object) -> dict[str, str] | None:
        try:
            return pci_environment(client, pod)
        except ApiError:
            return None

    pods = [
        pod
        for pod in state.launchers
        if dig(pod, "status", "phase") == "Running"
        and node in (None, dig(pod, "spec", "nodeName"))
        and _holds_a_card(pod)
    ]
    found = zip(pods, concurrently(attempt, pods), strict=True)
    return replace(state, environments={full_name(p): env for p, env in found if env is not None})


def pci_environment(client: Client, launcher: Object) -> dict[str, str]:
    """Read the PCI_RESOURCE_ and USB_RESOURCE_ variables from inside a launcher.

    The kubelet injects these variables, so they are not in the pod's spec.
    """
    metadata = launcher["metadata"]
    lines = client.exec(metadata["namespace"], metadata["name"], "compute", ["env"]).splitlines()
    pairs = (line.partition("=") for line in lines)
    return {key: value for key, _, value in pairs if re.search("(PCI|USB)_RESOURCE_", key)}


def _holds_a_card(pod: Object) -> bool:
    return any(
        "/" in resource and not resource.startswith("devices.kubevirt.io/")
        for container in pod["spec"]["containers"]
        for resource in dig(container, "resources", "limits", default={})
        if devices_held(pod, resource)
    )


def _read(client: ObjectReader, sources: list[_Source]) -> ClusterState:
    fields: dict[str, Any] = {}
    answers = concurrently(lambda source: client.list(*source[1:]), sources)
    for (name, *_), objects in zip(sources, answers, strict=True):
        if name in ("kubevirt", "cdi"):
            fields[name] = next(iter(objects), None)
        else:
            fields[name] = (*fields.get(name, ()), *objects)
    return ClusterState(**fields)
