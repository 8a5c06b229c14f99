"""How far a node's upgrade has come, and kubeadm's configuration for it."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass

from pyinfra_kubevirt.cluster import kubeadm
from pyinfra_kubevirt.findings import Finding, Refusal
from pyinfra_kubevirt.objects import Object, dig, merged
from pyinfra_kubevirt.objects.cluster import full_name, is_live
from pyinfra_kubevirt.settings import Settings

MARK = "pyinfra-kubevirt/upgrade"
_FORMAT = 1
_SYSTEM_NAMESPACES = ("kube-system", "kubevirt", "cdi", "minio")
_KUBEADMS_PATIENCE = 300


@dataclass(frozen=True)
class Mark:
    """What a Node's annotation says from the end of kubeadm's work until the new kubelet runs."""

    to: str
    uncordon: bool = False
    """Whether the node is cordoned by the upgrade, and not by the user."""
    is_drained: bool = False

    def dump(self) -> str:
        return json.dumps({"version": _FORMAT, **asdict(self)})


def mark_of(node: Object | None) -> Mark | None:
    if (text := dig(node, "metadata", "annotations", MARK)) is None:
        return None
    try:
        stored = json.loads(text)
        if stored["version"] == _FORMAT and isinstance(stored["to"], str):
            return Mark(stored["to"], stored["uncordon"] is True, stored["is_drained"] is True)
    except (ValueError, LookupError, TypeError):
        pass
    raise Refusal.of(
        "record-unreadable",
        f"the node's annotation {MARK} is damaged, or from a newer release",
        "Upgrade pyinfra-kubevirt. Or remove the annotation, uncordon the node, and run again.",
    )


def unfinished(who: str, version: str) -> Finding:
    return Finding(
        "upgrade-unfinished",
        f"the upgrade of {who} to Kubernetes {version} has not finished",
        f"Run deploys/upgrade.py, with kubernetes_version set to {version}.",
    )


def kubelet_version(node: Object | None) -> str:
    return str(dig(node, "status", "nodeInfo", "kubeletVersion", default="")).partition("+")[0]


def changes_minor(running: str, wanted: str) -> bool:
    return running.split(".")[:2] != wanted.split(".")[:2]


def runtime_suits(node: Object, wanted: str) -> Iterator[Finding]:
    runtime = dig(node, "status", "nodeInfo", "containerRuntimeVersion", default="")
    if re.match(r"containerd://v?1\.", runtime) and int(wanted.split(".")[1]) >= 36:
        yield Finding(
            "containerd-too-old",
            f"the node runs {runtime.replace('://', ' ')}, and containerd supports Kubernetes "
            f"{wanted} only from its version 2",
            "Upgrade the host's containerd package first.",
        )


def to_drain(pods: Iterable[Object]) -> list[Object]:
    """Return the pods that a drain deletes. Static pods and those of DaemonSets stay."""
    return [pod for pod in pods if is_live(pod) and _controller(pod) not in ("Node", "DaemonSet")]


def pods_come_back(pods: Iterable[Object]) -> Iterator[Finding]:
    if lost := [full_name(pod) for pod in to_drain(pods) if _controller(pod) is None]:
        yield Finding(
            "pod-unmanaged",
            f"the drain would delete pods that nothing makes again: {', '.join(lost)}",
            "Delete them yourself, or add pod-unmanaged to waived_findings.",
        )


def of_the_user(pods: Iterable[Object], our_namespaces: Iterable[str | None]) -> list[Object]:
    """Return the pods that a drain deletes, less those of the add-ons and the guests."""
    ours = {*_SYSTEM_NAMESPACES, *our_namespaces}
    return [
        pod
        for pod in to_drain(pods)
        if pod["metadata"]["namespace"] not in ours
        and not {"kubevirt.io", "cdi.kubevirt.io"} & {*dig(pod, "metadata", "labels", default={})}
    ]


def no_data_is_lost(users_pods: Iterable[Object]) -> Iterator[Finding]:
    def has_scratch(pod: Object) -> bool:
        return any("emptyDir" in each for each in dig(pod, "spec", "volumes", default=[]))

    if names := ", ".join(map(full_name, filter(has_scratch, users_pods))):
        yield Finding(
            "pod-data-lost",
            f"the drain would delete what these pods keep in emptyDir volumes: {names}",
            "If they can lose it, add pod-data-lost to waived_findings.",
        )


def _controller(pod: Object) -> str | None:
    if dig(pod, "metadata", "annotations", "kubernetes.io/config.mirror"):
        return "Node"
    owners = dig(pod, "metadata", "ownerReferences", default=[])
    return next((owner["kind"] for owner in owners if owner.get("controller")), None)


def configuration(settings: Settings, *, is_worker: bool) -> Object:
    """Return kubeadm's UpgradeConfiguration.

    The cluster does not remember the patches, skipped add-ons, ignored checks and timeouts of the
    init or the join, so they are given again.
    """
    overrides = settings.kubeadm_overrides
    first = overrides.get("JoinConfiguration" if is_worker else "InitConfiguration", {})
    skipped = [each for each in kubeadm.skipped_phases(settings) if each.startswith("addon")]
    section = "node" if is_worker else "apply"
    given = dict(overrides.get("UpgradeConfiguration", {}))
    ignored = [
        *dig(first, "nodeRegistration", "ignorePreflightErrors", default=[]),
        *dig(given, section, "ignorePreflightErrors", default=[]),
    ]
    if {"addon", "addon/coredns"} & {*skipped} or dig(
        overrides, "ClusterConfiguration", "dns", "disabled"
    ):
        # These run even if CoreDNS's phase is skipped, and fail where there is no CoreDNS.
        ignored += ["CoreDNSUnsupportedPlugins", "CoreDNSMigration"]
    if "all" in ignored:
        ignored = ["all"]  # kubeadm allows no other name beside it
    carried = {"patches": first.get("patches"), "skipPhases": skipped}
    patience = f"{max(settings.wait_timeout, _KUBEADMS_PATIENCE)}s"
    ours = {
        "apiVersion": kubeadm.API,
        "kind": "UpgradeConfiguration",
        section: {key: value for key, value in carried.items() if value},
        "timeouts": {"upgradeManifests": patience, **first.get("timeouts", {})},
    }
    overridden = merged(merged(ours, given), {section: {"ignorePreflightErrors": ignored}})
    return merged(overridden, {"apply": {"kubernetesVersion": settings.kubernetes_version}})


def with_version(saved: str, version: str) -> str:
    """Return the text of the configuration that made the cluster, with another version in it."""
    return re.sub(r"(?m)^kubernetesVersion: .*$", f"kubernetesVersion: {version}", saved)
