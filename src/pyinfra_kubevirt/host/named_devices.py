"""The host's PCI devices that guests name in `pci_devices`."""

from typing import TYPE_CHECKING

from pyinfra_kubevirt.host.cards import Card
from pyinfra_kubevirt.host.pci import PciDevice
from pyinfra_kubevirt.host.state import HostState

if TYPE_CHECKING:
    from pyinfra_kubevirt.settings import Settings


def named_devices(state: HostState, settings: "Settings") -> dict[str, PciDevice]:
    """Return those of the guests' devices that the host has. Stopped guests keep theirs."""
    addresses = {address for guest in settings.declared_guests for address in guest.pci_devices}
    return {at: state.devices[at] for at in sorted(addresses) if at in state.devices}


def as_cards(devices: dict[str, PciDevice]) -> list[Card]:
    """Present each device as a card, so that it gets the checks that a GPU gets."""
    return [Card(device, (device,)) for device in devices.values()]


def sysfs_place(device: PciDevice) -> str:
    """Return the device's path below the first bridge that leads to it.

    Adding hardware can move another device to this address, but not to this path.
    """
    return "/".join(["/sys/bus/pci/devices", *device.parents, device.address])
