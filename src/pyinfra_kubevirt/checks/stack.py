"""The node, the add-ons, and the guests' pods and volumes."""

from collections.abc import Iterator
from dataclasses import replace

from pyinfra_kubevirt.addons.required import CDI, KUBEVIRT, is_default_class, storage_part
from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.gpu.check_offered import node_name
from pyinfra_kubevirt.host.check_machine import offers_cards
from pyinfra_kubevirt.host.state import HostState
from pyinfra_kubevirt.objects import Object, Ref, dig
from pyinfra_kubevirt.objects.cluster import ClusterState, full_name, guest_of
from pyinfra_kubevirt.objects.maintenance import absence_of
from pyinfra_kubevirt.objects.readiness import status_of
from pyinfra_kubevirt.objects.status import Phase
from pyinfra_kubevirt.settings import Settings

_KVM = "devices.kubevirt.io/kvm"


def node_takes_guests(
    cluster: ClusterState, host: HostState, settings: Settings
) -> Iterator[Finding]:
    of_each = [list(_node_faults(cluster, name)) for name in nodes_meant(cluster, host, settings)]
    # Report only the best node: if any node will do, another's taint or repair does not matter.
    yield from min(of_each, key=lambda faults: (any(f.is_error for f in faults), len(faults)))


def nodes_meant(cluster: ClusterState, host: HostState, settings: Settings) -> list[str]:
    """Return the host's node name, or all nodes' if no host is seen and no node is named."""
    every = [] if host.is_seen or settings.node_name else cluster.nodes
    return sorted(node["metadata"]["name"] for node in every) or [node_name(host, settings)]


def _node_faults(cluster: ClusterState, name: str) -> Iterator[Finding]:
    node = cluster.node(name)
    if node is None:
        known = ", ".join(each["metadata"]["name"] for each in cluster.nodes) or "none"
        problem = f"the cluster has no node named {name}; its nodes are: {known}"
        yield Finding("node-missing", problem, "Set node_name, or run deploys/s02_kubernetes.py.")
    elif not (status := status_of(node)).is_ready:
        remedy = "On the host, see `journalctl -u kubelet`."
        yield Finding("node-not-ready", f"{name} is not ready: {status.reason}", remedy)
    elif absence := absence_of(node):
        yield absence.finding()
    elif dig(node, "spec", "unschedulable"):
        yield Finding("node-unschedulable", f"{name} is cordoned", f"kubectl uncordon {name}")
    else:
        for taint in dig(node, "spec", "taints", default=[]):
            if taint["effect"] != "PreferNoSchedule":
                yield Finding(
                    "node-tainted",
                    f"{name} has the taint {taint['key']}, which keeps most guests off it",
                    f"kubectl taint node {name} {taint['key']}-",
                    Severity.WARNING,
                )


def workloads_run(cluster: ClusterState, host: HostState, settings: Settings) -> Iterator[Finding]:
    for workload in cluster.workloads:
        has_no_node = dig(workload, "status", "desiredNumberScheduled") == 0
        if not has_no_node and not (status := status_of(workload)).is_ready:
            ref = Ref.of(workload)
            yield Finding(
                "workload-not-ready",
                f"{ref}: {status.reason}",
                f"kubectl -n {ref.namespace} get pods,events",
                # Only warn of kube-system's other workloads, which are not ours to judge.
                Severity.WARNING
                if (
                    ref.namespace == "kube-system" and ref.name not in ("calico-node", "kube-proxy")
                )
                or cluster.only_others_lag(workload, node_name(host, settings))
                else Severity.ERROR,
            )


def kubevirt_runs(cluster: ClusterState, host: HostState, settings: Settings) -> Iterator[Finding]:
    kubevirt = cluster.kubevirt
    nodes = list(filter(cluster.node, nodes_meant(cluster, host, settings)))
    if kubevirt is None:
        yield KUBEVIRT.absent
        return
    developer = dig(kubevirt, "spec", "configuration", "developerConfiguration", default={})
    if not (status := status_of(kubevirt)).is_ready:
        remedy = f"kubectl -n {kubevirt['metadata']['namespace']} describe kubevirt"
        is_elsewhere = cluster.only_others_lag(kubevirt, node_name(host, settings))
        problem = f"KubeVirt is not ready: {status.reason}"
        severity = Severity.WARNING if is_elsewhere else Severity.ERROR
        yield Finding("kubevirt-not-ready", problem, remedy, severity)
    elif (
        nodes
        and (offers_cards(host, settings) or any(map(cluster.has_guests_on, nodes)))
        and not (
            developer.get("useEmulation") or any(cluster.allocatable(_KVM, node) for node in nodes)
        )
    ):
        problem = f"{' or '.join(nodes)} offers no {_KVM}, so no guest can be scheduled on it"
        remedy = "Check /dev/kvm on the host, then the log of its virt-handler pod."
        yield Finding("kvm-not-offered", problem, remedy)
    if dig(kubevirt, "spec", "uninstallStrategy") != "BlockUninstallIfWorkloadsExist":
        yield Finding(
            "uninstall-unguarded",
            "deleting the KubeVirt CR would delete every VM",
            "Set its spec.uninstallStrategy to BlockUninstallIfWorkloadsExist. "
            "Stage 04 does, for a KubeVirt that it installed.",
            Severity.WARNING,
        )


def lagging_addons(cluster: ClusterState, host: HostState, settings: Settings) -> list[Object]:
    """Return the add-ons' objects that fail a check only by not being ready, which may pass."""

    def fails(code: str, findings: Iterator[Finding]) -> bool:
        return any(f.code == code and f.under(settings.waived_findings).is_error for f in findings)

    lagging = [
        each
        for each in cluster.workloads
        if fails(
            "workload-not-ready", workloads_run(replace(cluster, workloads=(each,)), host, settings)
        )
    ]
    if cluster.kubevirt and fails("kubevirt-not-ready", kubevirt_runs(cluster, host, settings)):
        lagging.append(cluster.kubevirt)
    if cluster.cdi and fails("cdi-not-ready", storage_is_there(cluster, host, settings)):
        lagging.append(cluster.cdi)
    return lagging


def launchers_survive(
    cluster: ClusterState, host: HostState, settings: Settings
) -> Iterator[Finding]:
    running = {full_name(vmi) for vmi in cluster.vmis if status_of(vmi).is_ready}
    for pod in cluster.launchers:
        guest = guest_of(pod)
        if dig(pod, "status", "reason") == "UnexpectedAdmissionError" and guest not in running:
            yield Finding(
                "launcher-rejected",
                f"the kubelet rejected the launcher of {guest}: {dig(pod, 'status', 'message')}",
                "After a boot the device plugin comes late. Run the guest from a VirtualMachine "
                "with runStrategy RerunOnFailure or Always, which tries again.",
            )
        if _was_killed_for_memory(pod):
            yield Finding(
                "launcher-out-of-memory",
                f"the launcher of {guest} was killed for lack of memory",
                "Give the guest memory.guest and no memory limit, or raise the KubeVirt CR's "
                "additionalGuestMemoryOverheadRatio.",
                Severity.WARNING if guest in running else Severity.ERROR,
            )


def storage_is_there(
    cluster: ClusterState, host: HostState, settings: Settings
) -> Iterator[Finding]:
    """Check that the StorageClass and CDI exist, and that CDI is ready.

    A missing one is only a warning, because a cluster that someone else built can do without it.
    """
    storage = storage_part(settings)
    if not any(map(storage.matches, cluster.storage_classes)):
        yield replace(storage.absent, severity=Severity.WARNING)
    if cluster.cdi is None:
        yield replace(CDI.absent, severity=Severity.WARNING)
    elif not (status := status_of(cluster.cdi)).is_ready:
        yield Finding("cdi-not-ready", f"CDI is not ready: {status.reason}", "kubectl describe cdi")


def volumes_fill(cluster: ClusterState, host: HostState, settings: Settings) -> Iterator[Finding]:
    claims = set(map(full_name, cluster.claims))
    for volume in cluster.data_volumes:
        name, status = full_name(volume), status_of(volume)
        phase = dig(volume, "status", "phase")
        if name not in claims and _lacks_access_mode(cluster, volume):
            yield Finding(
                "volume-without-claim",
                f"{name} names no access mode, and CDI knows none for its storage class",
                "Recreate it with spec.storage.accessModes set, such as [ReadWriteOnce].",
            )
        elif phase == "WaitForFirstConsumer" and "upload" in dig(
            volume, "spec", "source", default={}
        ):
            yield Finding(
                "volume-awaits-consumer",
                f"{name} takes no upload until a pod uses it",
                "Recreate it with `virtctl image-upload --force-bind`.",
            )
        elif status.phase >= Phase.STUCK:
            remedy = "kubectl -n {} describe datavolume {}".format(*name.split("/"))
            yield Finding("volume-failing", f"{name}: {status.reason}", remedy)


def _lacks_access_mode(cluster: ClusterState, volume: Object) -> bool:
    storage = dig(volume, "spec", "storage")
    if storage is None or storage.get("accessModes"):
        return False
    defaults = [c["metadata"]["name"] for c in cluster.storage_classes if is_default_class(c)]
    classes = [storage["storageClassName"]] if "storageClassName" in storage else defaults
    return not any(
        profile["metadata"]["name"] in classes and dig(profile, "status", "claimPropertySets")
        for profile in cluster.storage_profiles
    )


def _was_killed_for_memory(pod: Object) -> bool:
    return any(
        dig(container, state, "terminated", "reason") == "OOMKilled"
        for container in dig(pod, "status", "containerStatuses", default=[])
        for state in ("state", "lastState")
    )
