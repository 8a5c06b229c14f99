"""Whether the scheduler will find memory and CPU for the guests, beside all other pods."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from pyinfra_kubevirt.cluster.kubelet_policy import cpus_to_reserve
from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.gpu import proof_record
from pyinfra_kubevirt.gpu.providers import View
from pyinfra_kubevirt.guests.huge_pages import page_size
from pyinfra_kubevirt.guests.pod_requests import (
    Resources,
    addon_workloads,
    cluster_workloads,
    launcher_requests,
    pod_requests,
    total,
)
from pyinfra_kubevirt.host.role import Role
from pyinfra_kubevirt.host.state import HostState
from pyinfra_kubevirt.objects import Object, dig, quantity
from pyinfra_kubevirt.objects.cluster import CREATED_BY, full_name, guest_of, is_live
from pyinfra_kubevirt.settings import Settings
from pyinfra_kubevirt.settings.guest_values import GIB, MIB, size_shown
from pyinfra_kubevirt.settings.guests import Guest

_EVICTION_MARGIN = Resources(memory=100 * MIB)
_LEAST_FOR_THE_HOST = Resources(memory=GIB)
# Only the proof guest's size matters here, so skip the validation that demands an image.
_PROOF_GUEST = Guest.model_construct(
    name="proof", os="linux", cpus=1, memory=proof_record.GUEST_MEMORY
)
_CDI_WORKERS = ("importer", "cdi-upload-server", "cdi-clone-source")


def room_on_host(
    state: HostState, settings: Settings, guests: Sequence[Guest]
) -> Iterator[Finding]:
    """Check that the guests' memory and CPU fit, judging by the host alone.

    On a host that is already a node this is only a bound, and `room_in_cluster` decides.
    """
    if not (guests and state.memory_bytes):
        return
    kept = _LEAST_FOR_THE_HOST
    # What stage 00 sets aside for guests is taken from the cluster, before it can be asked.
    sets_aside = any(guest.dedicated_cpus or guest.hugepages for guest in guests)
    if settings.builds_cluster and (sets_aside or not state.node.has_kubelet):
        kept = kept.at_least(_kept_by_a_new_node(state.role, settings))
        kept += Resources(cpu=1000 * cpus_to_reserve(state, settings))
    needs = [launcher_requests(guest) for guest in guests]
    cpu = state.cpu_count * 1000 if state.cpu_count else total(needs).cpu + kept.cpu
    size = Resources(state.memory_bytes, cpu)
    yield from _shortages(needs, [size], [kept], "the host", "the cluster itself needs")


def room_for_proof(state: HostState, settings: Settings, guests: int) -> Iterator[Finding]:
    """Whether a host that is not a node yet, or has huge pages, holds this many proof guests."""
    in_pages = sum(
        quantity(g.memory) for g in settings.declared_guests if g.hugepages and not g.is_kept_off
    )
    if not (guests and state.memory_bytes and settings.builds_cluster):
        return
    if state.node.has_kubelet and not in_pages:
        return
    each = launcher_requests(_PROOF_GUEST).memory
    kept = _kept_by_a_new_node(state.role, settings).memory
    if guests * each + kept + in_pages > state.memory_bytes:
        yield Finding(
            "memory-short",
            f"the proof starts a guest on each of {guests} card(s), and each guest needs "
            f"{size_shown(each)}: the host has {size_shown(state.memory_bytes)}, and the cluster "
            f"itself needs {size_shown(kept)}"
            + f"; huge pages take {size_shown(in_pages)}"
            * bool(in_pages),
            "Add memory to the host, or list fewer cards in gpu_pci_addresses.",
        )


def _kept_by_a_new_node(role: Role, settings: Settings) -> Resources:
    workloads = [*cluster_workloads(settings), *addon_workloads(settings)]
    if role is not Role.ALONE:
        # With several nodes, the scheduler has yet to choose where the rest go.
        certain = {"every node"} if role is Role.WORKER else {"every node", "control plane"}
        workloads = [each for each in workloads if each.runs_on in certain]
    kubelet = settings.kubeadm_overrides.get("KubeletConfiguration", {})
    reserved = (Resources.of(kubelet.get(key)) for key in ("systemReserved", "kubeReserved"))
    return total([_EVICTION_MARGIN, *reserved, *(each.requests for each in workloads)])


def guests_to_schedule(view: View, guests: Sequence[Guest]) -> list[Guest]:
    """The guests that do not already have a place on a node, at the size that they should have."""
    placed = {guest_of(pod) for pod in view.cluster.launchers if _holds_room(pod)}
    return [
        guest
        for guest in guests
        if not guest.is_kept_off
        if _full_name(view, guest) not in placed or _is_new_or_resized(view, guest)
    ]


def room_in_cluster(
    view: View, guests: Sequence[Guest], pods: Sequence[Object]
) -> Iterator[Finding]:
    """Check that the guests fit beside the cluster's `pods` and the add-ons still to come."""
    leaving = [guest for guest in guests if guest.is_kept_off]
    guests = guests_to_schedule(view, guests)
    allocatable = {
        node: Resources.of(dig(view.cluster.node(node), "status", "allocatable"))
        for node in view.nodes
    }
    sizes = {node: size for node, size in allocatable.items() if size.memory}
    if not (guests and sizes):
        return
    names = {_full_name(view, guest) for guest in (*guests, *leaving)}
    staying = [pod for pod in pods if _holds_room(pod) and not _makes_way(pod, names)]
    taken = [_taken(view, node, staying) for node in sizes]
    needs = [launcher_requests(guest, view.cluster.kubevirt) for guest in guests]
    # Guests that are only off may be meant to take turns, and this run starts none of them.
    is_asked_now = any(
        guest.state == "running" or _is_new_or_resized(view, guest) for guest in guests
    )
    for finding in _shortages(needs, [*sizes.values()], taken, view.place, "other pods request"):
        yield finding if is_asked_now else replace(finding, severity=Severity.WARNING)


def room_in_each_pool(view: View, guest: Guest, pods: Sequence[Object]) -> Iterator[Finding]:
    """Check that a guest can start now, with huge pages and ordinary memory counted apart.

    `room_in_cluster` adds them up, since site moves memory from the one to the other.
    """
    allocatable = dig(view.cluster.node(view.node or ""), "status", "allocatable", default={})
    pools = [
        key for key in allocatable if key.startswith("hugepages-") and quantity(allocatable[key])
    ]
    if not pools:
        return
    others = [
        pod
        for pod in pods
        if _holds_room(pod) and pod["spec"]["nodeName"] == view.node
        if not _makes_way(pod, {_full_name(view, guest)})
    ]
    limits = [
        dig(c, "resources", "limits", default={}) for p in others for c in p["spec"]["containers"]
    ]
    free = {
        key: quantity(allocatable[key]) - sum(quantity(e.get(key, 0)) for e in limits)
        for key in pools
    }
    all_free = Resources.of(allocatable) - total(map(pod_requests, others))
    free["memory"] = all_free.memory - sum(free.values())
    needed = {f"hugepages-{page_size(guest)}": quantity(guest.memory)} if guest.hugepages else {}
    needed["memory"] = launcher_requests(guest, view.cluster.kubevirt).memory - sum(needed.values())
    for key, amount in needed.items():
        if amount > free.get(key, 0):
            yield Finding(
                "memory-short",
                f"guest {guest.name} needs {size_shown(amount)} of {key}, and {view.place} has "
                f"{size_shown(max(free.get(key, 0), 0))} free; huge pages serve no other guest",
                "Change the guests' state in the inventory, and run deploys/site.py.",
            )


def _full_name(view: View, guest: Guest) -> str:
    return f"{view.settings.vm_namespace}/{guest.name}"


def _is_new_or_resized(view: View, guest: Guest) -> bool:
    vm = next((vm for vm in view.cluster.vms if full_name(vm) == _full_name(view, guest)), None)
    domain = dig(vm, "spec", "template", "spec", "domain")
    return (
        quantity(dig(domain, "memory", "guest", default=0)) != quantity(guest.memory)
        or dig(domain, "cpu", "cores") != guest.cpus
        or bool(dig(domain, "devices", "gpus")) != bool(guest.gpus)
        or (guest.dedicated_cpus and not dig(domain, "cpu", "dedicatedCpuPlacement"))
    )


def _holds_room(pod: Object) -> bool:
    return is_live(pod) and bool(dig(pod, "spec", "nodeName"))


def _makes_way(pod: Object, guests: set[str]) -> bool:
    """Whether the pod will be gone by the time that these guests start."""
    metadata = pod["metadata"]
    labels = metadata.get("labels", {})
    return (
        (CREATED_BY in labels and guest_of(pod) in guests)
        or labels.get("cdi.kubevirt.io") in _CDI_WORKERS
        or metadata["namespace"] == proof_record.NAMESPACE
        or "deletionTimestamp" in metadata
    )


def _taken(view: View, node: str, pods: list[Object]) -> Resources:
    here = [pod for pod in pods if pod["spec"]["nodeName"] == node]
    is_alone = len(view.cluster.nodes) == 1
    to_come = (
        workload.requests
        for workload in addon_workloads(view.settings)
        if is_alone or workload.runs_on == "every node"
        if not any(pod["metadata"]["name"].startswith(workload.name) for pod in here)
    )
    return total([*map(pod_requests, here), *to_come])


def _shortages(
    needs: list[Resources], sizes: list[Resources], taken: list[Resources], place: str, others: str
) -> Iterator[Finding]:
    """Yield findings if `needs` do not fit. `sizes` and `taken` have an entry for each node."""
    free = [(size - used).at_least(Resources()) for size, used in zip(sizes, taken, strict=True)]

    def problem(resource: str) -> str | None:
        shown = size_shown if resource == "memory" else lambda cpu: f"{cpu / 1000:g} CPUs"
        needed, had, used, left = (
            [getattr(each, resource) for each in amounts] for amounts in (needs, sizes, taken, free)
        )
        if fits(needed, left):
            return None
        excess = max(sum(needed) - sum(left), max(needed) - max(left))
        return (
            f"the guests need {shown(sum(needed))} with KubeVirt's overhead, which is "
            f"{shown(excess)} too much: {place} has {shown(sum(had))}, and {others} "
            f"{shown(sum(used))}"
        ) + (f"; no node has more than {shown(max(left))} free" if len(left) > 1 else "")

    if short := problem("memory"):
        yield Finding(
            "memory-short",
            short,
            "Lower a guest's memory (windows_vm_memory). With a card it cannot be overcommitted, "
            "and costs about 1.4 GiB more than the guest sees.",
        )
    if short := problem("cpu"):
        yield Finding(
            "cpu-short",
            short,
            "Lower a guest's cpus (windows_vm_cpus). Each requests a tenth of a CPU by default, "
            "and a whole one with dedicated_cpus.",
        )


def fits(needs: list[int], room: list[int]) -> bool:
    """Whether the needs fit the nodes' room, in all and singly: a guest cannot span nodes."""
    return sum(needs) <= sum(room) and max(needs, default=0) <= max(room, default=0)
