"""Whether each guest can have the USB and PCI devices that it names, and only those."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.host.boot import never_bound
from pyinfra_kubevirt.host.cards import functions_of, select
from pyinfra_kubevirt.host.named_devices import named_devices
from pyinfra_kubevirt.host.pci import VFIO, PciDevice
from pyinfra_kubevirt.host.state import HostState
from pyinfra_kubevirt.host.usb import UsbDevice
from pyinfra_kubevirt.settings import Settings
from pyinfra_kubevirt.settings.guests import Guest

_POOL = "KubeVirt hands out devices by id, not by address or port"


def pci_devices_suit(state: HostState, settings: Settings) -> Iterator[Finding]:
    guests, named = settings.declared_guests, named_devices(state, settings)
    of_cards = functions_of(select(state, settings).cards)
    yield from never_bound(state, named)
    for guest in guests:
        for address in guest.pci_devices:
            if address not in named:
                yield Finding(
                    "device-missing",
                    f"guest {guest.name} names the PCI device {address}, and the host has none",
                    "Compare with `lspci -Dnn`. Addresses move when hardware is added.",
                    is_waivable=False,
                )
            elif named[address].has_gpu_class or address in of_cards:
                yield Finding(
                    "device-unsuitable",
                    f"guest {guest.name} names {named[address]} in pci_devices, and it is a "
                    "display or a part of a chosen card",
                    "Name a GPU in gpu_pci_addresses, and its audio or USB in gpu_functions.",
                    is_waivable=False,
                )
        own = [named[address] for address in guest.pci_devices if address in named]
        yield from _pci_pool_is_its_own(state, guest, own, named | of_cards)
        yield from _groups_are_its_own(guest, own, named | of_cards)
    yield from _one_user_at_a_time(guests, "pci_devices")
    controllers = sorted({each.controller for each in state.usb_devices if each.is_input})
    if state.root_is_encrypted and controllers and named.keys() >= {*controllers}:
        yield Finding(
            "keyboard-taken",
            f"the host's keyboards are all on {', '.join(controllers)}, which goes to a guest "
            "before the boot asks for the root disk's passphrase",
            "Plug a keyboard into another controller. If the disk unlocks by itself, add "
            "keyboard-taken to waived_findings.",
        )


def _pci_pool_is_its_own(
    state: HostState, guest: Guest, own: Sequence[PciDevice], wanted: dict[str, PciDevice]
) -> Iterator[Finding]:
    ids = {device.pci_id for device in own}
    for twin in (each for each in state.devices.values() if each.pci_id in ids and each not in own):
        problem = f"guest {guest.name} could be given {twin} in place of its own device: {_POOL}"
        if twin.address in wanted:
            remedy = "Give all devices of one model to one guest, or use different models."
            yield Finding("device-ambiguous", problem, remedy)
        elif twin.driver == VFIO:
            remedy = f"Undo whatever binds {twin.address} to {VFIO}, and reboot the host."
            yield Finding("device-twin-bound", problem, remedy)


def _groups_are_its_own(
    guest: Guest, own: Sequence[PciDevice], wanted: dict[str, PciDevice]
) -> Iterator[Finding]:
    for group in sorted({device.group for device in own if device.group is not None}):
        members = [each for each in own if each.group == group]
        if others := [str(d) for d in wanted.values() if d.group == group and d not in own]:
            yield Finding(
                "group-shared",
                f"{members[0]} of guest {guest.name} is in IOMMU group {group} with "
                f"{', '.join(others)}, and only one guest at a time can use a group",
                "Move one of them to another slot, or enable ACS in the firmware.",
            )
        if len({each.pci_id for each in members}) < len(members):
            yield Finding(
                "devices-share-group",
                f"{', '.join(map(str, members))} are in one IOMMU group, so guest {guest.name} "
                "gets only one device of each id among them",
                "Enable ACS in the firmware, or use a card whose functions are isolated.",
                Severity.WARNING,
            )


def usb_devices_suit(state: HostState, settings: Settings) -> Iterator[Finding]:
    guests = [guest for guest in settings.declared_guests if not guest.is_kept_off]
    for guest in guests:
        for usb_id, count in Counter(guest.usb_devices).items():
            found = [each for each in state.usb_devices if each.usb_id == usb_id]
            if len(found) < count:
                yield _usb_missing(state, guest, usb_id, len(found), count)
            elif len(found) > count:
                yield Finding(
                    "device-ambiguous",
                    f"the host has {len(found)} of {found[0]}, and guest {guest.name} names "
                    f"{count}: {_POOL}",
                    "Unplug the others, name the id once for each device, or give the guest a "
                    "whole USB controller in pci_devices.",
                )
            for device in found:
                yield from _usb_is_free(state, settings, device)
    yield from _one_user_at_a_time(guests, "usb_devices")


def _usb_missing(state: HostState, guest: Guest, usb_id: str, found: int, count: int) -> Finding:
    has = f"has only {found} of the {count}" if found else "does not have it"
    listed = [f"{d.usb_id} {d.name}".strip() for d in state.usb_devices if not d.is_hub]
    return Finding(
        "device-missing",
        "\n".join(
            [
                f"guest {guest.name} cannot start without USB device {usb_id}, and the host {has}",
                *(f"plugged in: {each}" for each in listed),
            ]
        ),
        "Plug it in, or take it out of usb_devices. Then run deploys/site.py.",
    )


def _usb_is_free(state: HostState, settings: Settings, device: UsbDevice) -> Iterator[Finding]:
    if uses := state.uses.get(device.port):
        yield Finding(
            "host-needs-device",
            f"{device} carries {' and '.join(uses)}, so it is never given to a guest",
            "Choose another device.",
            is_waivable=False,
        )
    if device.is_hub:
        yield Finding(
            "device-unsuitable",
            f"{device} is a hub, which cannot be passed through",
            "Name the devices behind it, or give the guest the whole controller in pci_devices.",
        )
    if device.controller in named_devices(state, settings):
        yield Finding(
            "device-unsuitable",
            f"{device} is on the controller {device.controller}, which pci_devices gives away",
            "Take it out of usb_devices, since it goes with its controller, or use another port.",
        )


def _one_user_at_a_time(guests: Sequence[Guest], key: str) -> Iterator[Finding]:
    users = defaultdict(list)
    for guest in (each for each in guests if not each.is_kept_off):
        for device in dict.fromkeys(getattr(guest, key)):
            users[device].append(guest.name)
    for device, names in users.items():
        if len(names) > 1:
            yield Finding(
                "device-shared",
                f"guests {' and '.join(names)} all name {device} in {key}",
                'Give it to one guest. To take turns, give the others the state "stopped".',
            )


def drives_left_out(state: HostState, guest: Guest) -> Iterator[Finding]:
    """Warn of the guest's devices that are drives or may have some, which no copy holds."""
    pci = (state.devices.get(address) for address in guest.pci_devices)
    drives = [str(each) for each in pci if each and each.may_have_drives]
    drives += (str(d) for d in state.usb_devices if d.usb_id in guest.usb_devices and d.is_storage)
    if drives:
        yield Finding(
            "drive-left-out",
            f"this copy of guest {guest.name} leaves out the data on {', '.join(drives)}",
            "Back that data up from within the guest. A rollback or a restore leaves it as it is.",
            Severity.WARNING,
        )
