"""What a guest keeps from its first boot, whatever the settings say later.

Its VirtualMachine holds these values. Notes on its disk carry them over to the next one.
"""

from hashlib import sha256
from uuid import NAMESPACE_URL, uuid5

from pyinfra_kubevirt.disks.volumes import note
from pyinfra_kubevirt.objects import Object, dig
from pyinfra_kubevirt.objects.stragglers import pinned_node

SERIAL = "pyinfra-kubevirt/serial"
UUID = "pyinfra-kubevirt/uuid"
MAC = "pyinfra-kubevirt/mac-address"
LAN = "lan"
"""The name of a VM's interface on the host's LAN."""
LAN_MAC = "pyinfra-kubevirt/lan-mac-address"
SECURE_BOOT = "pyinfra-kubevirt/secure-boot"
SYSTEM_DISK = "pyinfra-kubevirt/system-disk"
"""The volume that the guest booted from when a reset deleted its VirtualMachine."""


def identity(namespace: str, guest: str) -> str:
    return f"pyinfra-kubevirt/{namespace}/{guest}"


def firmware_uuid(namespace: str, guest: str) -> str:
    return str(uuid5(NAMESPACE_URL, identity(namespace, guest)))


def serial_of(namespace: str, guest: str, vm: Object | None, disk: Object | None) -> str:
    """The SMBIOS serial: the VM's own, else the one noted on its disk, else one from its name.

    It is empty for a VM that has none, which must not gain one either.
    """
    if vm is not None:
        return str(_firmware(vm).get("serial", ""))
    return note(disk, SERIAL) or str(uuid5(NAMESPACE_URL, f"{identity(namespace, guest)}/serial"))


def serial_note(vm: Object | None, disk: Object | None) -> dict[str, str]:
    """Return the note that the disk needs to pass this VM's serial to a later VM; often empty."""
    if vm is None:
        return {}
    names = vm["metadata"]["namespace"], vm["metadata"]["name"]
    serial = serial_of(*names, vm, disk)
    return {} if serial in ("", serial_of(*names, None, disk)) else {SERIAL: serial}


def uuid_of(namespace: str, guest: str, vm: Object | None, disk: Object | None) -> str:
    """Return the firmware UUID: the VM's own, the one noted on its disk, or one from its name."""
    if vm is not None:
        return str(_firmware(vm).get("uuid", ""))
    return note(disk, UUID) or firmware_uuid(namespace, guest)


def mac_of(namespace: str, guest: str, vm: Object | None, disk: Object | None) -> str:
    """The MAC address on the pod network: the VM's own, the noted one, or one from its name."""
    spec = dig(vm, "spec", "template", "spec")
    on_pod = [each["name"] for each in dig(spec, "networks", default=[]) if "pod" in each]
    for interface in dig(spec, "domain", "devices", "interfaces", default=[]):
        if interface["name"] in on_pod and interface.get("macAddress"):
            return str(interface["macAddress"])
    digest = sha256(identity(namespace, guest).encode()).digest()
    return note(disk, MAC) or f"02:{digest[:5].hex(':')}"


def lan_mac_in(spec: Object | None) -> str:
    """Return the MAC address of an instance's interface on the LAN; empty if it has none."""
    interfaces = dig(spec, "domain", "devices", "interfaces", default=[])
    return next((each.get("macAddress", "") for each in interfaces if each["name"] == LAN), "")


def first_lan_mac(mac: str, node: str | None, disk: Object | None) -> str:
    """Return the LAN's MAC address for a VM that has none: the noted one, or a derived one.

    The node goes into it, because two clusters on one LAN may each have a guest of the same name.
    """
    return note(disk, LAN_MAC) or f"06:{sha256(f'{mac}/{node}'.encode()).digest()[:5].hex(':')}"


def identity_notes(vm: Object | None, disk: Object | None) -> dict[str, str]:
    """Return the notes that the disk needs to pass on this VM's serial, UUID and MAC address."""
    if vm is None:
        return {}
    names = vm["metadata"]["namespace"], vm["metadata"]["name"]
    spec = dig(vm, "spec", "template", "spec")
    unnoted = first_lan_mac(mac_of(*names, vm, disk), pinned_node(spec), disk)
    lan = {} if lan_mac_in(spec) in ("", unnoted) else {LAN_MAC: lan_mac_in(spec)}
    return (
        serial_note(vm, disk)
        | lan
        | {
            key: value
            for key, choose in ((UUID, uuid_of), (MAC, mac_of))
            if (value := choose(*names, vm, disk)) not in ("", choose(*names, None, disk))
        }
    )


def secure_boot_of(vm: Object | None, disk: Object | None) -> bool | None:
    """Whether the guest's EFI state was made for Secure Boot. None where nothing tells."""
    if vm is None:
        return {"true": True, "false": False}.get(note(disk, SECURE_BOOT))
    efi = dig(_firmware(vm), "bootloader", "efi")
    return None if efi is None else bool(efi.get("secureBoot", True))


def parting_notes(vm: Object) -> dict[str, str]:
    """The notes for the disk of a VM that is about to be deleted while its EFI state stays."""
    is_secure = secure_boot_of(vm, None)
    notes = {
        SERIAL: _firmware(vm).get("serial"),
        SECURE_BOOT: None if is_secure is None else str(is_secure).lower(),
    }
    return identity_notes(vm, None) | {key: value for key, value in notes.items() if value}


def _firmware(vm: Object) -> Object:
    firmware: Object = dig(vm, "spec", "template", "spec", "domain", "firmware", default={})
    return firmware
