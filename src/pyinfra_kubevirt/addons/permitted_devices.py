"""The lists of the KubeVirt CR that decide which devices reach guests, and their entries."""

from dataclasses import dataclass
from json import dumps, loads
from typing import Any

from pyinfra_kubevirt.objects import Object, dig

OWNED = "pyinfra-kubevirt/owned"
_PERMITTED, _MEDIATED = "permittedHostDevices", "mediatedDevicesConfiguration"
# Each list's parent in spec.configuration.
LISTS = {
    "featureGates": "developerConfiguration",
    "pciHostDevices": _PERMITTED,
    "mediatedDevices": _PERMITTED,
    "usb": _PERMITTED,
    "mediatedDeviceTypes": _MEDIATED,
    "nodeMediatedDeviceTypes": _MEDIATED,
}


@dataclass(frozen=True)
class Entry:
    """A member of one of `LISTS`. A spare entry gives way to any other entry with the same key."""

    list_name: str
    value: Any
    is_spare: bool = False

    @property
    def key(self) -> str:
        return key_of(self.value)


def members(cr: Object | None, list_name: str) -> list[Any]:
    return list(dig(cr, "spec", "configuration", LISTS[list_name], list_name, default=[]))


def permitted_devices(cr: Object | None) -> list[Object]:
    return members(cr, "pciHostDevices")


def feature_gates(cr: Object | None) -> list[str]:
    return members(cr, "featureGates")


def selector_of(entry: Object) -> str:
    """Return an entry's selector in the form in which KubeVirt compares it."""
    if "mdevNameSelector" in entry:
        return str(entry["mdevNameSelector"]).replace(" ", "_")
    if "selectors" in entry:
        return ",".join(f"{e['vendor']}:{e['product']}" for e in entry["selectors"]).lower()
    if "pciVendorSelector" not in entry and entry.get("externalResourceProvider"):
        return str(entry["resourceName"])  # USB devices that another plugin chooses
    return str(entry["pciVendorSelector"]).lower()


def entries_by_selector(cr: Object | None) -> dict[str, Object]:
    """Return the CR's device entries by selector. As in KubeVirt, the later of two entries wins."""
    entries = [*permitted_devices(cr), *members(cr, "mediatedDevices")]
    return {selector_of(entry): entry for entry in entries}


def key_of(member: Any) -> str:
    """Return a list member's key. Two members with one key contradict or repeat each other."""
    if isinstance(member, str):
        return member
    return selector_of(member) if "resourceName" in member else dumps(member, sort_keys=True)


def our_keys(cr: Object | None, list_name: str) -> set[str] | None:
    """Return the keys of our entries in one of the CR's lists.

    Return None if the CR has no record of them, as when a HyperConverged object owns it.
    """
    try:
        record = loads(dig(cr, "metadata", "annotations", OWNED))
        return {key_of(each["entry"]) for each in record.get(list_name, [])}
    except (AttributeError, LookupError, TypeError, ValueError):
        return None
