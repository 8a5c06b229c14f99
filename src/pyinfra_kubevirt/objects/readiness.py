"""Readiness as a pure function of one object. A kind that has no rule is not ready by default."""

from collections.abc import Callable

from pyinfra_kubevirt.objects import Object, condition, dig, is_true
from pyinfra_kubevirt.objects.load_balancer import assigned_addresses, requested_addresses
from pyinfra_kubevirt.objects.run_state import is_meant_to_be_off
from pyinfra_kubevirt.objects.status import (
    Status,
    explained,
    failed,
    progressing,
    ready,
    stuck,
    worst,
)

# Kinds that are ready once they exist: nothing reconciles them, or they wait for a consumer.
_INERT = frozenset(
    """BFDProfile BGPAdvertisement BGPPeer ClusterRole ClusterRoleBinding Community ConfigMap
    ControllerRevision CronJob CSIDriver DeviceClass Endpoints EndpointSlice FlowSchema
    HorizontalPodAutoscaler Ingress IngressClass IPAddressPool L2Advertisement Lease LimitRange
    MigrationPolicy MutatingAdmissionPolicy MutatingAdmissionPolicyBinding
    MutatingWebhookConfiguration NetworkAttachmentDefinition NetworkPolicy PersistentVolume
    PodDisruptionBudget PodMonitor PodTemplate PriorityClass PriorityLevelConfiguration
    PrometheusRule ResourceClaim ResourceClaimTemplate ResourceQuota Role RoleBinding RuntimeClass
    Secret ServiceAccount ServiceMonitor StorageClass StorageProfile ValidatingAdmissionPolicy
    ValidatingAdmissionPolicyBinding ValidatingWebhookConfiguration
    VirtualMachineClusterInstancetype VirtualMachineClusterPreference VirtualMachineInstancetype
    VirtualMachinePreference VolumeAttributesClass VolumeSnapshotClass""".split()  # noqa: SIM905
)
_NEVER_STARTS = ("InvalidImageName", "ErrImageNeverPull")
_MAY_NEVER_START = (
    "ErrImagePull",
    "ImagePullBackOff",
    "CreateContainerConfigError",
    "CreateContainerError",
)
_NO_SUCH_IMAGE = ("not found", "manifest unknown", "pull access denied", "401 Unauthorized")
_CRASHES_TOLERATED = 5


def status_of(obj: Object) -> Status:
    if dig(obj, "metadata", "deletionTimestamp"):
        return progressing("being deleted")
    if obj["kind"] in _INERT:
        return ready()
    return _RULES.get(obj["kind"], _unknown)(obj)


def _unknown(obj: Object) -> Status:
    if condition(obj, "Ready"):
        return _by_condition("Ready")(obj)
    return stuck("no Ready condition, and no rule for this kind; apply it with wait=False")


def _by_condition(type_: str) -> Callable[[Object], Status]:
    def rule(obj: Object) -> Status:
        if is_true(obj, type_):
            return ready()
        return progressing(explained(condition(obj, type_)) or f"not {type_} yet")

    return rule


def is_stale(obj: Object) -> bool:
    observed = dig(obj, "status", "observedGeneration", default=0)
    return bool(observed < dig(obj, "metadata", "generation", default=1))


def _counted(obj: Object, wanted: int, **fields: str) -> Status:
    if is_stale(obj):
        return progressing("not seen by its controller yet")
    for word, field in fields.items():
        if (count := dig(obj, "status", field, default=0)) != wanted:
            return progressing(f"{count} of {wanted} pods {word}")
    return ready()


def _deployment(obj: Object) -> Status:
    if is_true(obj, "ReplicaFailure"):
        return stuck(explained(condition(obj, "ReplicaFailure")))
    wanted = dig(obj, "spec", "replicas", default=1)
    return _counted(
        obj, wanted, updated="updatedReplicas", available="availableReplicas", left="replicas"
    )


def _stateful_set(obj: Object) -> Status:
    wanted = dig(obj, "spec", "replicas", default=1)
    return _counted(obj, wanted, updated="updatedReplicas", ready="readyReplicas")


def _replica_set(obj: Object) -> Status:
    return _counted(obj, dig(obj, "spec", "replicas", default=1), ready="readyReplicas")


def _daemon_set(obj: Object) -> Status:
    wanted = dig(obj, "status", "desiredNumberScheduled", default=0)
    if not wanted:
        return progressing("no node runs it")
    return _counted(obj, wanted, updated="updatedNumberScheduled", available="numberAvailable")


def _pod(pod: Object) -> Status:
    status = pod.get("status", {})
    if status.get("phase") == "Failed":
        return failed(explained(status) or "the pod failed")
    if status.get("phase") == "Succeeded" or is_true(pod, "Ready"):
        return ready()
    scheduled = condition(pod, "PodScheduled")
    if scheduled.get("reason") == "Unschedulable":
        # A new node is tainted until its network is up, however long the pull takes.
        passing = "untolerated taint" in scheduled.get("message", "")
        return (progressing if passing else stuck)(explained(scheduled))
    containers = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
    troubles = [trouble for each in containers if (trouble := _container_trouble(each))]
    return worst(troubles or [progressing(f"{status.get('phase', 'Pending')}, not ready")])


def _container_trouble(container: Object) -> Status | None:
    waiting = dig(container, "state", "waiting", default={})
    reason, text = waiting.get("reason"), f"container {container['name']}: {explained(waiting)}"
    if reason in _NEVER_STARTS:
        return failed(text)
    if reason in ("ErrImagePull", "ImagePullBackOff") and any(s in text for s in _NO_SUCH_IMAGE):
        return failed(text)
    if reason in _MAY_NEVER_START:
        return stuck(text)
    # Between two tries the kubelet shows the last exit for a while, and only then the back-off.
    exited = dig(container, "state", "terminated", default={})
    # The reason is Unknown for each container that a reboot of the node has ended.
    has_failed = exited.get("exitCode") and exited.get("reason") != "Unknown"
    if has_just_crashed := has_failed and container.get("restartCount"):
        text = f"container {container['name']}: keeps ending"
    if reason == "CrashLoopBackOff" or has_just_crashed:
        last = exited or dig(container, "lastState", "terminated")
        ended = dig(last, "reason", default="Error")
        often = container.get("restartCount", 0) >= _CRASHES_TOLERATED
        return (stuck if often else progressing)(f"{text} (last exit: {ended})")
    return None


def _job(job: Object) -> Status:
    if is_true(job, "Failed"):
        return failed(explained(condition(job, "Failed")))
    return _by_condition("Complete")(job)


def _service(service: Object) -> Status:
    needs_address = dig(service, "spec", "type") == "LoadBalancer"
    if needs_address and not dig(service, "status", "loadBalancer", "ingress"):
        return progressing("no load balancer address yet")
    lacking = {*requested_addresses(service)} - {*assigned_addresses(service)}
    if needs_address and lacking:
        return progressing(f"its address is not yet {', '.join(sorted(lacking))}")
    return ready()


def _in_phase(wanted: str, fatal: str = "") -> Callable[[Object], Status]:
    def rule(obj: Object) -> Status:
        phase = dig(obj, "status", "phase", default="new")
        if phase == wanted:
            return ready()
        return (failed if phase == fatal else progressing)(f"{phase}, not {wanted}")

    return rule


def _operated(obj: Object) -> Status:
    """Return the status of a KubeVirt or CDI CR. Available alone stays true during an upgrade."""
    synchronized = condition(obj, "Synchronized")
    if synchronized.get("status") == "False":
        return stuck(explained(synchronized))
    if not (phase := _in_phase("Deployed")(obj)).is_ready:
        return phase
    return _settled(obj)


def _settled(obj: Object) -> Status:
    for busy in ("Progressing", "Degraded"):
        if is_true(obj, busy):
            return progressing(explained(condition(obj, busy)) or busy)
    return _by_condition("Available")(obj)


def _kubevirt(obj: Object) -> Status:
    status = _operated(obj)
    if status.is_ready and is_stale(obj):
        return progressing("the new configuration is not rolled out yet")
    return status


def _data_volume(volume: Object) -> Status:
    phase = dig(volume, "status", "phase") or "new"
    running = condition(volume, "Running")
    if phase == "Succeeded":
        return ready()
    if phase == "Failed":
        return failed(explained(running) or "the import failed")
    if condition(volume, "Bound").get("reason") == "ErrClaimNotValid":
        return stuck(explained(condition(volume, "Bound")))
    if dig(volume, "status", "restartCount", default=0) and running.get("status") == "False":
        # CDI itself would retry for ever.
        return stuck(explained(running))
    done = dig(volume, "status", "progress", default="N/A")
    return progressing(phase if done == "N/A" else f"{phase} {done}")


def is_start_overdue(message: str) -> bool:
    """Whether this is virt-handler's error for a launcher that did not answer within 20 s."""
    return "SyncVMI" in message and "DeadlineExceeded" in message


def _instance(vmi: Object) -> Status:
    phase = dig(vmi, "status", "phase", default="new")
    synchronized = condition(vmi, "Synchronized")
    if phase in ("Failed", "Succeeded"):
        return failed(f"ended as {phase}. {explained(synchronized)}".strip())
    if synchronized.get("status") == "False":
        if is_start_overdue(synchronized.get("message", "")):
            # Only virt-handler has stopped waiting. QEMU is still pinning the guest's memory.
            return progressing("still starting, which takes minutes with a card and much memory")
        final = "is not permitted" in synchronized.get("message", "")
        return (failed if final else stuck)(explained(synchronized))
    return ready() if phase == "Running" and is_true(vmi, "Ready") else progressing(phase)


def failed_starts(vm: Object | None) -> int:
    """Return a VM's failed starts in a row. KubeVirt keeps the count until an instance runs."""
    return int(dig(vm, "status", "startFailure", "consecutiveFailCount", default=0))


def _machine(vm: Object) -> Status:
    printable = dig(vm, "status", "printableStatus", default="new")
    has_instance = dig(vm, "status", "created", default=False) and printable != "Stopped"
    if is_true(vm, "Failure"):
        return stuck(explained(condition(vm, "Failure")))
    if is_meant_to_be_off(vm, has_instance=has_instance):
        return progressing("still stopping") if has_instance else ready()
    if is_true(vm, "Ready"):
        return ready()
    if count := failed_starts(vm):
        return stuck(f"{printable}; failed starts in a row: {count}")
    is_error = "Err" in printable or printable.endswith("BackOff")
    return (stuck if is_error else progressing)(printable)


_RULES: dict[str, Callable[[Object], Status]] = {
    "APIService": _by_condition("Available"),
    "CDI": _operated,
    "CustomResourceDefinition": _by_condition("Established"),
    "DaemonSet": _daemon_set,
    "DataVolume": _data_volume,
    "Deployment": _deployment,
    "HostPathProvisioner": _settled,
    "Job": _job,
    "KubeVirt": _kubevirt,
    "Namespace": _in_phase("Active"),
    "Node": _by_condition("Ready"),
    "PersistentVolumeClaim": _in_phase("Bound", "Lost"),
    "Pod": _pod,
    "ReplicaSet": _replica_set,
    "ReplicationController": _replica_set,
    "Service": _service,
    "StatefulSet": _stateful_set,
    "VirtualMachine": _machine,
    "VirtualMachineInstance": _instance,
}
