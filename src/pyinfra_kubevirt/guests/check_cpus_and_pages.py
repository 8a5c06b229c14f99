"""Whether the host can give its guests dedicated CPUs and huge pages, and has been set up to."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from pyinfra_kubevirt.cluster.kubelet_policy import STATIC, cpus_to_reserve
from pyinfra_kubevirt.findings import Finding
from pyinfra_kubevirt.guests.huge_pages import card_nodes, page_size
from pyinfra_kubevirt.guests.pod_requests import launcher_requests
from pyinfra_kubevirt.host.state import HostState
from pyinfra_kubevirt.objects import quantity
from pyinfra_kubevirt.settings import Settings
from pyinfra_kubevirt.settings.guest_values import size_shown


def _set_up(settings: Settings, by_hand: str) -> str:
    return "Run deploys/site.py." if settings.builds_cluster else by_hand


def kubelet_pins_cpus(state: HostState, settings: Settings) -> Iterator[Finding]:
    names = [g.name for g in settings.declared_guests if g.dedicated_cpus and not g.is_kept_off]
    if names and state.node.cpu_policy not in (None, STATIC):
        yield Finding(
            "cpu-policy-missing",
            f"dedicated CPUs for {', '.join(names)} need the kubelet's static CPU policy, and its "
            f"policy is {state.node.cpu_policy}",
            _set_up(settings, "Set cpuManagerPolicy to static, as your distribution describes."),
        )


def pages_are_reserved(state: HostState, settings: Settings) -> Iterator[Finding]:
    needed: Counter[str] = Counter()
    for guest in (g for g in settings.declared_guests if g.hugepages and not g.is_kept_off):
        needed[page_size(guest)] += quantity(guest.memory)
    for name, amount in needed.items():
        size, pools = quantity(name), [node.huge_pages for node in state.numa_nodes.values()]
        if not any(size in each for each in pools):
            yield Finding(
                "hugepages-unsupported",
                f"the host has no huge pages of {name}",
                "Unset hugepages. Or, for pages of 2Mi, give the guest memory that is not a whole "
                "number of Gi, such as 8190Mi.",
            )
        elif (reserved := sum(each.get(size, 0) for each in pools) * size) < amount:
            yield Finding(
                "hugepages-missing",
                f"the guests need {size_shown(amount)} in huge pages of {name}, and the host has "
                f"reserved {size_shown(reserved)}",
                _set_up(settings, "Reserve them at boot, and restart the node's kubelet.")
                + ' A guest whose state is "stopped" gets none.' * settings.builds_cluster,
            )


def pinned_guests_fit_their_nodes(state: HostState, settings: Settings) -> Iterator[Finding]:
    """Check that each pinned guest's CPUs and memory fit on the NUMA node of its card."""
    guests = [guest for guest in settings.declared_guests if not guest.is_kept_off]
    if len(state.numa_nodes) < 2 or not any(guest.dedicated_cpus for guest in guests):
        return
    homes, pinned = card_nodes(state, settings, guests), defaultdict(list)
    for guest in (each for each in guests if each.dedicated_cpus):
        pinned[homes.get(guest.name)].append(guest)
    for number, node in state.numa_nodes.items():
        # The kubelet takes its reserved CPUs from the first node.
        reserved = cpus_to_reserve(state, settings) if 0 in node.cpus else 0
        cpus, cpus_free = sum(guest.cpus for guest in pinned[number]), len(node.cpus) - reserved
        memory = sum(launcher_requests(guest).memory for guest in pinned[number])
        if pinned[number] and (cpus > cpus_free or memory > node.memory_bytes):
            yield Finding(
                "numa-node-short",
                f"{', '.join(guest.name for guest in pinned[number])} would need {cpus} CPUs and "
                f"{size_shown(memory)} on NUMA node {number}, where the card is; that node has "
                f"{cpus_free} free CPUs and {size_shown(node.memory_bytes)}",
                "Lower cpus or memory. If you waive this finding, a guest may span nodes, and two "
                "pinned guests may not start together.",
            )
