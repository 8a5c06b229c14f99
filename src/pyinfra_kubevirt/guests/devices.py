"""How a guest asks for the host's USB and PCI devices, and how KubeVirt comes to offer them."""

from collections import Counter
from collections.abc import Iterator, Sequence

from pyinfra_kubevirt.addons.permitted_devices import Entry
from pyinfra_kubevirt.host.state import HostState
from pyinfra_kubevirt.objects import Object
from pyinfra_kubevirt.objects.cluster import PCI_DEVICE_PREFIX, USB_DEVICE_PREFIX
from pyinfra_kubevirt.settings.guests import Guest

CPU_MANAGER_GATE = "CPUManager"


def usb_resource(usb_id: str) -> str:
    return USB_DEVICE_PREFIX + usb_id.replace(":", "-")


def pci_resource(pci_id: str) -> str:
    return PCI_DEVICE_PREFIX + pci_id.replace(":", "-")


def pci_ids(state: HostState, guest: Guest) -> list[str]:
    """Return an id for each PCI device that KubeVirt can give to the guest.

    It counts devices that have one id and one IOMMU group as a single device.
    """
    devices = (state.devices[at] for at in guest.pci_devices if at in state.devices)
    units = ((each.pci_id, each.address if each.group is None else each.group) for each in devices)
    return [pci_id for pci_id, _ in dict.fromkeys(units)]


def host_devices(state: HostState, guest: Guest) -> list[Object]:
    """Return the guest's entries for the `hostDevices` of its VM."""
    resources = {
        "pci": map(pci_resource, pci_ids(state, guest)),
        "usb": map(usb_resource, guest.usb_devices),
    }
    return [
        {"name": f"{bus}-device{number}", "deviceName": resource}
        for bus, listed in resources.items()
        for number, resource in enumerate(listed)
    ]


def resources_asked(state: HostState, guest: Guest) -> Counter[str]:
    return Counter(each["deviceName"] for each in host_devices(state, guest))


def permits(state: HostState, guests: Sequence[Guest]) -> Iterator[Entry]:
    """Yield what the KubeVirt CR must hold for these guests' devices and dedicated CPUs."""
    for pci_id in sorted({each for guest in guests for each in pci_ids(state, guest)}):
        entry = {"pciVendorSelector": pci_id, "resourceName": pci_resource(pci_id)}
        yield Entry("pciHostDevices", entry)
    # Each id has its own resource, because KubeVirt attaches only the first device of a bundle.
    for usb_id in sorted({each for guest in guests for each in guest.usb_devices}):
        selector = dict(zip(("vendor", "product"), usb_id.split(":"), strict=True))
        yield Entry("usb", {"resourceName": usb_resource(usb_id), "selectors": [selector]})
    if any(guest.dedicated_cpus for guest in guests):
        yield Entry("featureGates", CPU_MANAGER_GATE)
