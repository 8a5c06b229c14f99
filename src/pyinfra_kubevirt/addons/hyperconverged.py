"""A HyperConverged object seen as a KubeVirt CR, so that one function renders both.

Its operator owns the real CR, and would undo any change made there.
"""

import json
from typing import Any

from pyinfra_kubevirt.addons.kubevirt import OWNED
from pyinfra_kubevirt.addons.permitted_devices import LISTS, feature_gates, key_of, members
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.objects import Object, Ref, dig

API_VERSIONS = ("hco.kubevirt.io/v1beta1", "hco.kubevirt.io/v1")
KIND = "HyperConverged"
_DEVICE_LISTS = {
    name: parent for name, parent in LISTS.items() if name not in ("featureGates", "usb")
}
_THEIR_SELECTOR, _OUR_SELECTOR = "pciDeviceSelector", "pciVendorSelector"


def as_kubevirt(hco: Object, kubevirt: Object | None) -> Object:
    """Return a HyperConverged's device lists in the form of a KubeVirt CR.

    The feature gates are taken from the real CR, on which its operator has set them.
    """
    developer = dig(kubevirt, "spec", "configuration", "developerConfiguration", default={})
    gates = list(dict.fromkeys([*feature_gates(kubevirt), "HostDevices"]))
    configuration: Object = {"developerConfiguration": developer | {"featureGates": gates}}
    for name, parent in _DEVICE_LISTS.items():
        if entries := dig(hco, *_root(hco), parent, name):
            renamed = [_renamed(entry, _THEIR_SELECTOR, _OUR_SELECTOR) for entry in entries]
            configuration.setdefault(parent, {})[name] = renamed
    notes = dig(hco, "metadata", "annotations", default={})
    return Ref.of(hco).stub(metadata={"annotations": notes}, spec={"configuration": configuration})


def merge_patch(hco: Object, view: Object, wanted: Object) -> Object:
    """Return the HyperConverged patch that turns `view` into `wanted`; empty if they agree."""
    _require_no_more_gates(hco, view, wanted)
    record = wanted["metadata"]["annotations"][OWNED]
    change: Object = {}
    for name, parent in _DEVICE_LISTS.items():
        entries = members(wanted, name)
        if name in json.loads(record) and entries != members(view, name):
            renamed = [_renamed(entry, _OUR_SELECTOR, _THEIR_SELECTOR) for entry in entries]
            change.setdefault(parent, {})[name] = renamed or None
    for parent, lists in change.items():
        result = dig(hco, *_root(hco), parent, default={}) | lists
        _require_types_for_all_nodes(hco, result)
        # An empty mediatedDevicesConfiguration is refused.
        if not any(result.values()):
            change[parent] = None
    if not change and view["metadata"]["annotations"].get(OWNED, record) == record:
        return {}
    for key in reversed(_root(hco)):
        change = {key: change}
    return change | {"metadata": {"annotations": {OWNED: record}}}


def disabled(view: Object) -> set[str]:
    """Return the selectors of the disabled entries, which the operator keeps from KubeVirt."""
    entries = [entry for name in _DEVICE_LISTS for entry in members(view, name)]
    return {key_of(entry) for entry in entries if dig(entry, "disabled")}


def is_passed_on(view: Object, kubevirt: Object | None) -> bool:
    """Whether the real CR has caught up with the permitted devices."""

    def offers(cr: Object | None) -> set[tuple[str, str, bool]]:
        return {
            (key_of(entry), entry["resourceName"], bool(entry.get("externalResourceProvider")))
            for entry in [*members(cr, "pciHostDevices"), *members(cr, "mediatedDevices")]
            if not entry.get("disabled")
        }

    return kubevirt is not None and offers(view) <= offers(kubevirt)


def _root(hco: Object) -> tuple[str, ...]:
    return ("spec",) if hco["apiVersion"] == API_VERSIONS[0] else ("spec", "virtualization")


def _renamed(entry: Any, old: str, new: str) -> Any:
    if not isinstance(entry, dict):
        return entry
    return {new if key == old else key: value for key, value in entry.items()}


def _require_no_more_gates(hco: Object, view: Object, wanted: Object) -> None:
    path = ("spec", "configuration", "developerConfiguration", "useEmulation")
    lacking = [gate for gate in feature_gates(wanted) if gate not in feature_gates(view)]
    lacking += ["useEmulation"] if dig(wanted, *path) and not dig(view, *path) else []
    lacking += ["the USB devices that the guests name"] if members(wanted, "usb") else []
    if lacking:
        raise Refusal.of(
            "gate-unavailable",
            f"{Ref.of(hco)} owns the KubeVirt CR, and does not turn on {', '.join(lacking)}",
            "Turn that on through OpenShift Virtualization, or drop the setting that asks for it.",
        )


def _require_types_for_all_nodes(hco: Object, section: Object) -> None:
    """Refuse vGPU types for single nodes unless there is also a list of types for all nodes.

    We do not fill that list ourselves, because it would divide every other node's cards too.
    """
    for_all = section.get("mediatedDeviceTypes") or section.get("mediatedDevicesTypes")
    if section.get("nodeMediatedDeviceTypes") and not for_all:
        raise Refusal.of(
            "vgpu-default-needed",
            f"{Ref.of(hco)} takes vGPU types for one node only beside a list for all other nodes, "
            "and would have none",
            f"Put a type in its {'.'.join(_root(hco))}.mediatedDevicesConfiguration"
            ".mediatedDeviceTypes. Or run from @local with no node_name, to give your vGPU types "
            "to all nodes.",
        )
