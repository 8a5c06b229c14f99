"""From the KubeVirt CR to the guest: is the card permitted, advertised, handed over and proven?"""

from collections import Counter
from collections.abc import Iterator

from pyinfra_kubevirt import proofs
from pyinfra_kubevirt.cluster_state import (
    ClusterState,
    devices_asked,
    devices_held,
    environment_key,
    full_name,
    guest_of,
    is_live,
)
from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.hardware.cards import select
from pyinfra_kubevirt.hardware.pci import VFIO, PciDevice
from pyinfra_kubevirt.hardware.state import HostState
from pyinfra_kubevirt.manifests.kubevirt import feature_gates, permitted_devices, selector_of
from pyinfra_kubevirt.objects import Object, dig
from pyinfra_kubevirt.settings import Settings

RESTART_HANDLER = (
    "kubectl -n kubevirt delete pod -l kubevirt.io=virt-handler --field-selector spec.nodeName={}"
)


def node_name(host: HostState, settings: Settings) -> str:
    return settings.node_name or host.hostname.lower()


def entries_by_selector(kubevirt: Object | None) -> dict[str, Object]:
    """As KubeVirt reads the list: of two entries with one selector, the later wins."""
    return {selector_of(entry): entry for entry in permitted_devices(kubevirt)}


def offered_devices(host: HostState, kubevirt: Object | None, resource: str) -> list[PciDevice]:
    """What virt-handler would offer under this name now: one device for each IOMMU group."""
    entries = entries_by_selector(kubevirt)
    by_group = {
        device.group: device
        for device in sorted(host.devices.values(), key=lambda device: device.address)
        if device.driver == VFIO
        and device.group is not None
        and dig(entries, device.pci_id, "resourceName") == resource
    }
    return list(by_group.values())


def permitted_cards(
    cluster: ClusterState, host: HostState, settings: Settings
) -> Iterator[tuple[PciDevice, Object]]:
    entries = entries_by_selector(cluster.kubevirt)
    for card in select(host, settings).cards:
        if card.gpu.pci_id in entries:
            yield card.gpu, entries[card.gpu.pci_id]


def cards_are_permitted(
    cluster: ClusterState, host: HostState, settings: Settings
) -> Iterator[Finding]:
    if cluster.kubevirt is None:
        return
    entries = entries_by_selector(cluster.kubevirt)
    for pci_id in {card.gpu.pci_id for card in select(host, settings).cards}:
        name = dig(entries, pci_id, "resourceName")
        if name is None:
            problem = f"the KubeVirt CR's permittedHostDevices has no entry for {pci_id}"
        elif settings.gpu_resource_name not in (None, name):
            problem = f"{pci_id} is permitted as {name}, not as {settings.gpu_resource_name}"
        else:
            continue
        yield Finding("not-permitted", problem, "Run deploys/s06_gpu.py.")
    for selector, count in Counter(map(selector_of, permitted_devices(cluster.kubevirt))).items():
        if count > 1:
            yield Finding(
                "selector-repeated",
                f"{selector} is permitted {count} times, and only "
                f"{entries[selector]['resourceName']} gets the cards",
                "Keep one entry: `kubectl -n kubevirt edit kubevirt`.",
                Severity.WARNING,
            )


def requests_can_be_met(
    cluster: ClusterState, host: HostState, settings: Settings
) -> Iterator[Finding]:
    """No webhook compares the name in a VM with the CR or the nodes."""
    permitted = dig(cluster.kubevirt, "spec", "configuration", "permittedHostDevices")
    names = {entry["resourceName"] for entries in (permitted or {}).values() for entry in entries}
    for guest, spec in _guest_specs(cluster).items():
        has_gate = "HostDevices" in feature_gates(cluster.kubevirt)
        if dig(spec, "domain", "devices", "hostDevices") and not has_gate:
            yield Finding(
                "gate-missing",
                f"{guest} uses hostDevices, and the HostDevices feature gate is off",
                "Run deploys/s04_kubevirt.py, or move the card to the guest's `gpus` list.",
            )
        for asked in dict.fromkeys(devices_asked(spec)):
            if permitted is not None and asked not in names:
                yield Finding(
                    "request-not-permitted",
                    f"{guest} asks for {asked}; permitted: {', '.join(sorted(names)) or 'none'}",
                    "Make the guest's deviceName equal a permitted resourceName exactly.",
                )
            elif not any(cluster.allocatable(asked, n["metadata"]["name"]) for n in cluster.nodes):
                yield Finding(
                    "request-not-offered",
                    f"{guest} asks for {asked}, which no node offers",
                    "Compare with `kubectl describe node`: upgrading a plugin can rename it.",
                )


def cards_are_advertised(
    cluster: ClusterState, host: HostState, settings: Settings
) -> Iterator[Finding]:
    node = node_name(host, settings)
    if cluster.node(node) is None:
        return
    entries = {
        entry["resourceName"]: entry for _, entry in permitted_cards(cluster, host, settings)
    }
    for resource, entry in entries.items():
        actual = cluster.allocatable(resource, node)
        expected = len(offered_devices(host, cluster.kubevirt, resource))
        if entry.get("externalResourceProvider"):
            if not actual:
                yield Finding(
                    "provider-missing",
                    f"KubeVirt leaves {resource} to an external plugin; none offers it on {node}",
                    "Install that plugin, or remove externalResourceProvider from the entry.",
                )
        elif not expected and not actual:
            yield Finding(
                "not-advertised",
                f"{node} offers no {resource}: KubeVirt counts only cards on exactly {VFIO}",
                "Mend the binding first: run deploys/s00_host.py.",
            )
        elif actual != expected:
            yield Finding(
                "not-advertised",
                f"{node} offers {actual} of {resource}, and sysfs predicts {expected}",
                f"Run deploys/s06_gpu.py, or `{RESTART_HANDLER.format(node)}`.",
            )


def launchers_hold_their_cards(
    cluster: ClusterState, host: HostState, settings: Settings
) -> Iterator[Finding]:
    node = node_name(host, settings)
    gpus = {entry["resourceName"] for _, entry in permitted_cards(cluster, host, settings)}
    for pod in cluster.launchers_on(node):
        held = [resource for resource in sorted(gpus) if devices_held(pod, resource)]
        if not held or dig(pod, "status", "phase") != "Running":
            continue
        environment = cluster.environments.get(full_name(pod))
        if environment is None:
            yield Finding(
                "launcher-not-asked",
                f"the launcher of {guest_of(pod)} could not be asked which card it has",
                "Check that `kubectl exec` reaches pods on this node.",
                Severity.UNCHECKED,
            )
            continue
        for resource in held:
            yield from received_cards(
                host, pod, resource, environment.get(environment_key(resource))
            )


def received_cards(
    host: HostState, launcher: Object, resource: str, value: str | None
) -> Iterator[Finding]:
    """`value` is the launcher's PCI_RESOURCE variable for the resource."""
    addresses = [address for address in (value or "").split(",") if address]
    if len(addresses) < max(1, devices_held(launcher, resource)):
        yield Finding(
            "launcher-without-card",
            f"the launcher of {guest_of(launcher)} has {environment_key(resource)}={value or ''}, "
            f"and should have {devices_held(launcher, resource) or 1} of {resource}",
            "Let exactly one device plugin own this name, then restart the guest.",
        )
    for address in addresses:
        device = host.devices.get(address)
        if device is None or not device.is_gpu:
            yield Finding(
                "wrong-function",
                f"{guest_of(launcher)} received {device or address} as {resource}; it is no GPU",
                "Give each function of a card its own resource name, and restart virt-handler.",
            )


def no_guest_waits_for_a_held_card(
    cluster: ClusterState, host: HostState, settings: Settings
) -> Iterator[Finding]:
    """Allocatable is a total: it does not fall when a guest takes a card."""
    nodes = [node["metadata"]["name"] for node in cluster.nodes]
    for resource in {e["resourceName"] for _, e in permitted_cards(cluster, host, settings)}:
        holders = [guest for node in nodes for guest in cluster.holders(resource, node)]
        total = sum(cluster.allocatable(resource, node) for node in nodes)
        if holders and len(holders) >= total and (waiting := cluster.waiting_for(resource)):
            yield Finding(
                "cards-all-held",
                f"{', '.join(dict.fromkeys(waiting))} waits for {resource}; its cards are held by "
                + ", ".join(dict.fromkeys(holders)),
                "Stop a guest that holds one: `virtctl stop -n NAMESPACE NAME`.",
                Severity.WARNING,
            )


def cards_are_proven(
    cluster: ClusterState, host: HostState, settings: Settings
) -> Iterator[Finding]:
    node = node_name(host, settings)
    recorded = proofs.read_record(cluster.proof_record(proofs.record_ref(node)))
    version = dig(cluster.kubevirt, "status", "observedKubeVirtVersion", default="")
    holders = cluster.card_holders(node)
    for gpu, entry in permitted_cards(cluster, host, settings):
        proof = recorded.get(gpu.address)
        if gpu not in offered_devices(host, cluster.kubevirt, entry["resourceName"]):
            continue
        if proof is None:
            problem = f"no proof guest has reported {gpu.address}"
        elif why := proof.outdated_by(gpu.pci_id, host.boot_id, version):
            problem = f"{gpu.address} was proven at {proof.time}, and since then {why}"
        else:
            continue
        is_taken = gpu.address in holders or cluster.waiting_for(entry["resourceName"])
        if is_taken or proof:
            remedy = "Run deploys/s06_gpu.py when the card is free."
            yield Finding("proof-postponed", problem, remedy, Severity.UNCHECKED)
        else:
            yield Finding("proof-missing", problem, "Run deploys/s06_gpu.py.", Severity.UNCHECKED)


def _guest_specs(cluster: ClusterState) -> dict[str, Object]:
    specs = {full_name(vmi): vmi["spec"] for vmi in cluster.vmis if is_live(vmi)}
    return specs | {full_name(vm): dig(vm, "spec", "template", "spec") for vm in cluster.vms}
