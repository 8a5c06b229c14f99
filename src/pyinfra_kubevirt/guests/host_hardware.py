"""The parts of a guest's VM that tie it to its host: devices, dedicated CPUs and huge pages."""

from pyinfra_kubevirt.gpu.providers import View
from pyinfra_kubevirt.gpu.providers.choice import guest_request
from pyinfra_kubevirt.guests.devices import host_devices
from pyinfra_kubevirt.guests.huge_pages import page_size
from pyinfra_kubevirt.guests.network import attachment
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


def is_defined_for_other_hardware(vm: Object, guest: Guest) -> bool:
    """Whether the VM is from before a change to the guest's CPUs, huge pages or PCI devices.

    Once stage 00 has made that change to the host, the old definition may no longer fit it.
    """
    spec = vm["spec"]["template"]["spec"]
    memory = dig(spec, "domain", "memory", default={})
    return (
        bool(dig(spec, "domain", "cpu", "dedicatedCpuPlacement")) != guest.dedicated_cpus
        or ("hugepages" in memory) != guest.hugepages
        or (guest.hugepages and quantity(memory.get("guest", 0)) != quantity(guest.memory))
        or any(each.startswith(PCI_DEVICE_PREFIX) for each in devices_asked(spec))
        != bool(guest.pci_devices)
    )
