"""The kubelet's settings that give a guest CPUs of its own, and memory on their NUMA node."""

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.host.eviction import eviction_configuration
from pyinfra_kubevirt.host.state import HostState
from pyinfra_kubevirt.objects import Object, dig, quantity
from pyinfra_kubevirt.settings import Settings

STATIC = "static"
STATE_FILES = ("/var/lib/kubelet/cpu_manager_state", "/var/lib/kubelet/memory_manager_state")
_RESERVES = ("systemReserved", "kubeReserved")
_DEFAULT_EVICTION = "100Mi"


def kubelet_policy(state: HostState, settings: Settings) -> Object | None:
    """Return what to add to the kubelet's configuration, or None if no guest is pinned."""
    if not any(guest.dedicated_cpus for guest in settings.declared_guests):
        return None
    policy: Object = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "cpuManagerPolicy": STATIC,
    }
    # An amount, not a list of CPUs: the kubelet does not start if a listed CPU has gone.
    if cpus := cpus_to_reserve(state, settings):
        policy["systemReserved"] = {"cpu": str(cpus)}
    if len(nodes := [n for n, node in state.numa_nodes.items() if node.memory_bytes]) > 1:
        reserve = {"numaNode": min(nodes), "limits": {"memory": _kept_memory(state, settings)}}
        policy |= {
            # A stricter policy would reject a guest whose drive and card are on different nodes.
            "topologyManagerPolicy": "best-effort",
            "topologyManagerScope": "pod",
            "memoryManagerPolicy": "Static",
            "reservedMemory": [reserve],
        }
    return policy


def cpus_to_reserve(state: HostState, settings: Settings) -> int:
    """Return the CPUs that we keep for the host: one core, unless the user has reserved some."""
    reserves = _reserves(state, settings)
    is_done = reserves.get("reservedSystemCPUs") or any(dig(reserves, k, "cpu") for k in _RESERVES)
    is_needed = any(guest.dedicated_cpus for guest in settings.declared_guests)
    return state.threads_of_a_core if is_needed and not is_done else 0


def _reserves(state: HostState, settings: Settings) -> Object:
    if state.node.has_kubelet:
        return state.node.reserves
    return settings.kubeadm_overrides.get("KubeletConfiguration", {})


def _kept_memory(state: HostState, settings: Settings) -> str:
    """Return all the memory that the kubelet keeps back, which reservedMemory must add up to."""
    eviction = eviction_configuration(state, settings)
    has_defaults = "evictionHard" not in eviction or eviction.get("mergeDefaultEvictionSettings")
    default = _DEFAULT_EVICTION if has_defaults else 0
    threshold = dig(eviction, "evictionHard", "memory.available", default=default)
    reserved = (dig(_reserves(state, settings), key, "memory", default=0) for key in _RESERVES)
    if str(threshold).endswith("%") or not (total := sum(map(quantity, (threshold, *reserved)))):
        raise Refusal.of(
            "kubelet-reserve-unclear",
            "to keep a guest's memory on one NUMA node, the kubelet needs evictionHard's "
            f"memory.available as a size, and it is {threshold}",
            "Set it to a size such as 100Mi: in kubeadm_overrides before the install, or in "
            "/var/lib/kubelet/config.yaml after it.",
        )
    return str(total)
