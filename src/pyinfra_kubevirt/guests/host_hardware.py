"""The parts of a guest's VM that tie it to its host: devices, dedicated CPUs and huge pages."""

from collections.abc import Callable

from pyinfra_kubevirt.gpu.providers import View
from pyinfra_kubevirt.gpu.providers.choice import guest_request
from pyinfra_kubevirt.guests.devices import host_devices, pci_ids, pci_resource
from pyinfra_kubevirt.guests.huge_pages import page_size
from pyinfra_kubevirt.guests.network import attachment
from pyinfra_kubevirt.host.state import HostState
from pyinfra_kubevirt.objects import Object, Ref, dig, merged, quantity
from pyinfra_kubevirt.objects.cluster import PCI_DEVICE_PREFIX, devices_asked
from pyinfra_kubevirt.objects.labels import on_node
from pyinfra_kubevirt.settings.guests import Guest


def hardware_request(view: View, guest: Guest) -> Object:
    """Return the part of an instance's spec that asks for cards and for the rest of the host."""
    spec = guest_request(view, guest)
    if devices := host_devices(view.host, guest):
        functions = dig(spec, "domain", "devices", "hostDevices", default=[])
        spec = merged(spec, {"domain": {"devices": {"hostDevices": [*functions, *devices]}}})
    if guest.dedicated_cpus:
        spec = merged(spec, {"domain": {"cpu": {"dedicatedCpuPlacement": True}}})
    if guest.hugepages:
        spec = merged(spec, {"domain": {"memory": {"hugepages": {"pageSize": page_size(guest)}}}})
    # Another node could have a device with the same id, or lack the bridge.
    if view.node and (guest.lan or guest.uses_host_hardware):
        spec = merged(spec, {"affinity": on_node(view.node)})
    return spec


def lan_network(view: View, guest: Guest) -> str | None:
    return Ref.of(attachment(view.settings, guest.lan, view.host)).name if guest.lan else None


def is_defined_for_other_hardware(
    vm: Object, guest: Guest, state: HostState, is_ours: Callable[..., bool]
) -> bool:
    """Whether the VM is from before a change to the guest's CPUs, huge pages or PCI devices.

    Once stage 00 has made that change to the host, the old definition may no longer fit it.
    `is_ours(vm, *path)` tells a field that we wrote from one that the user added, which stays.
    """
    spec = vm["spec"]["template"]["spec"]

    def differs(is_wanted: bool, *path: str) -> bool:
        if is_wanted:
            return not dig(spec, "domain", *path)
        return is_ours(vm, "spec", "template", "spec", "domain", *path)

    memory = dig(spec, "domain", "memory", "guest", default=0)
    asked = sorted(each for each in devices_asked(spec) if each.startswith(PCI_DEVICE_PREFIX))
    return (
        differs(guest.dedicated_cpus, "cpu", "dedicatedCpuPlacement")
        or differs(guest.hugepages, "memory", "hugepages")
        or (guest.hugepages and quantity(memory) != quantity(guest.memory))
        or asked != sorted(map(pci_resource, pci_ids(state, guest)))
    )
