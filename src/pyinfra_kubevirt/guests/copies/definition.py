"""A guest's VM and inventory entry, under another name or with another identity."""

from collections.abc import Mapping
from copy import deepcopy
from secrets import token_bytes
from typing import Any
from uuid import uuid4

from pyinfra_kubevirt.disks.guest_identity import LAN, lan_mac_in
from pyinfra_kubevirt.disks.vm_volumes import volume_name
from pyinfra_kubevirt.guests.copies.manifest import Firmware, Identity
from pyinfra_kubevirt.guests.copies.names import renamed
from pyinfra_kubevirt.guests.network import NETWORK_DATA_MARK, network_data
from pyinfra_kubevirt.guests.vm import GUEST_LABEL
from pyinfra_kubevirt.objects import Object, Ref, dig
from pyinfra_kubevirt.objects.cluster import PCI_DEVICE_PREFIX, USB_DEVICE_PREFIX
from pyinfra_kubevirt.objects.labels import OUR_ENTRIES
from pyinfra_kubevirt.redaction import without_url_secrets
from pyinfra_kubevirt.settings.guests import Guest

_SECRET_KEYS = ("cloud_init", "sysprep", "unattended")
_SECRET_SOURCES = (("cloudInitNoCloud", "secretRef"), ("sysprep", "secret"))


def new_identity() -> Identity:
    """Return a random identity. One made from the name could be that of a guest since renamed."""
    mac, lan_mac = (f"{first}:{token_bytes(5).hex(':')}" for first in ("02", "06"))
    return Identity(uuid=str(uuid4()), serial=str(uuid4()), mac=mac, lan_mac=lan_mac)


def with_identity(vm: Object, identity: Identity, firmware: Firmware) -> Object:
    """Return the VM with an identity, and with the Secure Boot that its EFI state was made for."""
    vm = deepcopy(vm)
    spec = vm["spec"]["template"]["spec"]
    domain = spec["domain"]
    values = {"uuid": identity.uuid, "serial": identity.serial}
    domain.setdefault("firmware", {}).update({key: each for key, each in values.items() if each})
    on_pod = [each["name"] for each in spec.get("networks", []) if "pod" in each]
    for interface in dig(domain, "devices", "interfaces", default=[]):
        if interface["name"] in on_pod:
            interface["macAddress"] = identity.mac
        elif interface["name"] == LAN and identity.lan_mac:
            interface["macAddress"] = identity.lan_mac
    for volume in spec.get("volumes", []):
        if dig(volume, "cloudInitNoCloud", "networkData", default="").startswith(NETWORK_DATA_MARK):
            volume["cloudInitNoCloud"]["networkData"] = network_data(identity.mac, lan_mac_in(spec))
    if firmware.kind == "efi" and Firmware.of(vm).secure_boot != firmware.secure_boot:
        domain["firmware"]["bootloader"]["efi"]["secureBoot"] = firmware.secure_boot
        domain.setdefault("features", {})["smm"] = {"enabled": firmware.secure_boot}
    return vm


def as_clone(vm: Object, identity: Identity) -> Object:
    """Return the VM with a new identity, and without the original's USB and PCI devices.

    Networks that the user added get new addresses too.
    """
    vm = deepcopy(vm)
    devices = vm["spec"]["template"]["spec"]["domain"]["devices"]
    for interface in devices.get("interfaces", []):
        if interface.get("macAddress"):
            interface["macAddress"] = new_identity().mac
    of_original, listed = (PCI_DEVICE_PREFIX, USB_DEVICE_PREFIX), devices.pop("hostDevices", [])
    if shared := [
        each for each in listed if not each.get("deviceName", "").startswith(of_original)
    ]:
        devices["hostDevices"] = shared
    return with_identity(vm, identity, Firmware.of(vm))


def under_name(
    vm: Object, name: str, claims: Mapping[str, str], secrets: Mapping[str, str]
) -> Object:
    """Return a halted VM like this one, whose volumes and Secrets have the given new names."""
    ref, spec = Ref.of(vm), deepcopy(vm["spec"])
    for key in ("running", "dataVolumeTemplates"):
        spec.pop(key, None)
    template = spec["template"]
    template.setdefault("metadata", {}).setdefault("labels", {})[GUEST_LABEL] = name
    for entry in template["spec"].get("volumes", []):
        if claim := claims.get(volume_name(entry)):
            is_bare = "dataVolume" not in entry
            source, key = (
                ("persistentVolumeClaim", "claimName") if is_bare else ("dataVolume", "name")
            )
            entry[source][key] = claim
        for holder in filter(None, (dig(entry, *path) for path in _SECRET_SOURCES)):
            holder["name"] = secrets.get(holder["name"], holder["name"])
    notes = {
        key: value
        for key, value in dig(vm, "metadata", "annotations", default={}).items()
        if key == OUR_ENTRIES or not key.startswith(("pyinfra-kubevirt/", "kubevirt.io/"))
    }
    return Ref(ref.api_version, ref.kind, name, ref.namespace).stub(
        metadata={"labels": vm["metadata"]["labels"], "annotations": notes},
        spec=spec | {"runStrategy": "Halted"},
    )


def secret_under_name(secret: Object, old: str, new: str) -> Object:
    ref = Ref.of(secret)
    return Ref("v1", "Secret", renamed(ref.name, old, new), ref.namespace).stub(
        metadata={"labels": secret["metadata"]["labels"]}, data=secret.get("data", {})
    )


def entry_of(guest: Guest | None) -> Object:
    """Return a guest's entry for the inventory, with `...` in place of each secret."""
    if guest is None:
        return {}
    entry: Object = _masked(guest.model_dump(mode="json", exclude_defaults=True))
    return entry | {key: "..." for key in _SECRET_KEYS if key in entry}


def _masked(value: object) -> Any:
    if isinstance(value, dict):
        return {key: _masked(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_masked, value))
    return without_url_secrets(value) if isinstance(value, str) else value


def entry_shown(entry: Object, name: str) -> str:
    if not entry:
        return f"an entry like the one that it had, with the name {name!r}"
    shown = repr(entry | {"name": name})
    is_masked = "***" in shown or any(key in entry for key in _SECRET_KEYS)
    return shown + " (fill in the secrets that are left out here)" * is_masked
