"""The KubeVirt CR, rendered whole: its lists are atomic, so partial writers undo each other.

An annotation records which entries are ours, and for which nodes. The rest are kept as they are.
It also records which of the rest the stages rely on, so that a user's apply does not drop them.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pyinfra_kubevirt.addons.permitted_devices import (
    LISTS,
    OWNED,
    Entry,
    feature_gates,
    key_of,
    members,
    permitted_devices,
    selector_of,
)
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.objects import Object, Ref, dig, merged
from pyinfra_kubevirt.objects.cluster import PCI_DEVICE_PREFIX, USB_DEVICE_PREFIX
from pyinfra_kubevirt.objects.labels import KUBEVIRT_API, MANAGED, is_ours
from pyinfra_kubevirt.settings import Settings

__all__ = [
    "OWNED",
    "REF",
    "SHARED_LISTS",
    "Shares",
    "custom_resource",
    "feature_gates",
    "guard_uninstall",
    "permitted_device",
    "permitted_devices",
    "selector_of",
    "with_stage_entries",
]

REF = Ref(KUBEVIRT_API, "KubeVirt", "kubevirt", "kubevirt")
SHARED_LISTS = {f"spec.configuration.{parent}.{name}" for name, parent in LISTS.items()}
_FORMAT = 1
_ALL_NODES = ""
_USER_LISTS = "pyinfra-kubevirt/user-lists"
# By default, deleting the CR takes every VM with it.
_GUARDED = "BlockUninstallIfWorkloadsExist"

Shares = Mapping[str, Sequence[Entry | Object]]
"""What each node wants. A plain dict is an entry of pciHostDevices."""


def permitted_device(settings: Settings, pci_id: str) -> Object:
    return {"pciVendorSelector": pci_id, "resourceName": settings.resource_name(pci_id)}


def custom_resource(
    settings: Settings, live: Object | None = None, devices: Shares | None = None
) -> Object:
    """Return the KubeVirt CR to apply, keeping the entries that others added to `live`.

    `devices` replaces the entries of the nodes that it names. Other nodes keep their entries.
    """
    owned = _read_owned(live)
    shares = {
        node: [each if isinstance(each, Entry) else Entry("pciHostDevices", each) for each in share]
        for node, share in (devices or {}).items()
    }
    record: Object = {"version": _FORMAT}
    configuration: Object = {}
    for name, parent in LISTS.items():
        recorded, present = owned.get(name, []), members(live, name)
        was_ours = {key_of(each["entry"]) for each in recorded}
        was_ours |= set(owned["gates"]) if name == "featureGates" else set()
        theirs = [member for member in present if key_of(member) not in was_ours]
        ours = _our_members(name, recorded, shares, theirs)
        wanted = theirs + [each["entry"] for each in ours]
        needed = dig(owned, "needed", name, default={}) | _needed(name, shares, theirs)
        if name == "featureGates":
            needed[_ALL_NODES] = sorted({*settings.kubevirt_feature_gates} & {*theirs})
            for_all = dict.fromkeys(["HostDevices", *settings.kubevirt_feature_gates])
            record["gates"] = [gate for gate in for_all if gate not in theirs]
            wanted = list(dict.fromkeys([*wanted, *for_all]))
        if needed := {node: keys for node, keys in needed.items() if keys}:
            record.setdefault("needed", {})[name] = needed
        # Always send a list that we once wrote: leaving it out would delete others' entries too.
        if ours or needed or name in owned:
            record[name] = ours
        if wanted and (name in record or name == "featureGates"):
            configuration.setdefault(parent, {})[name] = _in_order(present, wanted)
    if settings.allow_emulation:
        configuration["developerConfiguration"]["useEmulation"] = True

    metadata: Object = {"annotations": {OWNED: json.dumps(record, sort_keys=True)}}
    spec: Object = {"configuration": configuration}
    if live is None or is_ours(live):
        metadata["labels"] = MANAGED
        spec["uninstallStrategy"] = _GUARDED
    return (Ref.of(live) if live else REF).stub(metadata=metadata, spec=spec)


def guard_uninstall(wanted: Object, live: Object) -> None:
    """Block uninstalls on a CR that lacks our label, unless someone chose another strategy."""
    if dig(live, "spec", "uninstallStrategy") in (None, _GUARDED):
        wanted["spec"]["uninstallStrategy"] = _GUARDED


def with_stage_entries(wanted: Object, live: Object | None) -> Object:
    """Return a user's CR with the stages' entries added to each list that it gives, or gave.

    An annotation names the lists that it gives, so that dropping a list drops its entries.
    """
    given = [name for name in LISTS if _given_list(wanted, name) is not None]
    earlier = dig(live, "metadata", "annotations", _USER_LISTS, default="").split(",")
    if given or any(earlier):
        wanted = merged(wanted, {"metadata": {"annotations": {_USER_LISTS: ",".join(given)}}})
    if dig(live, "metadata", "annotations", OWNED) is None:
        return wanted
    owned = _read_owned(live)
    for name in (name for name in LISTS if name in given or name in earlier):
        keys = {key_of(each["entry"]) for each in owned.get(name, [])}
        keys |= {"HostDevices", *owned["gates"]} if name == "featureGates" else set()
        keys = keys.union(*dig(owned, "needed", name, default={}).values())
        present, theirs = members(live, name), _given_list(wanted, name) or []
        ours = {key_of(member): member for member in present if key_of(member) in keys}
        for member in theirs:
            if (entry := ours.get(key_of(member))) and dig(entry, "resourceName"):
                _require_agreement(entry, member)
        together = [*ours.values(), *(each for each in theirs if key_of(each) not in ours)]
        # Once a list has had an entry from a stage, the stages always send that list.
        if together or (present and owned.get(name) == []):
            lists = {LISTS[name]: {name: _in_order(present, together)}}
            wanted = merged(wanted, {"spec": {"configuration": lists}})
    return wanted


def _given_list(resource: Object, name: str) -> list[Any] | None:
    parent = dig(resource, "spec", "configuration", LISTS[name])
    if not isinstance(parent, dict) or name not in parent:
        return None
    given = parent[name] or []
    with suppress(LookupError, TypeError):
        if isinstance(given, list) and all(map(key_of, given)):
            return given
    raise Refusal.of(
        "manifest-invalid",
        f"{Ref.of(resource)}: {LISTS[name]}.{name} is not a list of complete entries",
        "Give each device a resourceName and a selector, and each gate as text.",
    )


def _needed(
    name: str, shares: Mapping[str, list[Entry]], theirs: list[Any]
) -> dict[str, list[str]]:
    """Return, for each node, the keys of others' entries that the node would otherwise add."""
    foreign = set(map(key_of, theirs))
    return {
        node: sorted(foreign & {e.key for e in share if e.list_name == name and not e.is_spare})
        for node, share in shares.items()
    }


def _our_members(
    name: str, recorded: list[Object], shares: Mapping[str, list[Entry]], theirs: list[Any]
) -> list[Object]:
    ours = {
        key_of(each["entry"]): {**each, "nodes": users}
        for each in recorded
        if (users := sorted(set(each["nodes"]) - set(shares)))
    }
    foreign = {key_of(member): member for member in theirs}
    for node, share in shares.items():
        for entry in (each for each in share if each.list_name == name):
            if entry.key in foreign:
                if not entry.is_spare and isinstance(entry.value, dict):
                    _require_agreement(entry.value, foreign[entry.key])
                continue
            earlier = ours.get(entry.key, {"nodes": [], "spare": True})
            was_spare = earlier.get("spare", False)
            if entry.is_spare and not was_spare:
                continue
            users = earlier["nodes"] if entry.is_spare == was_spare else []
            # Nodes that disagree on a spare entry must not take turns to rewrite it.
            if entry.is_spare and users and earlier["entry"] != entry.value:
                continue
            spare = {"spare": True} if entry.is_spare else {}
            ours[entry.key] = {"entry": entry.value, "nodes": sorted({*users, node}), **spare}
    return [ours[key] for key in sorted(ours)]


def _require_agreement(ours: Object, theirs: Object) -> None:
    """Refuse if someone else's entry has our selector but offers the device differently.

    Of two entries with one selector the later wins, and the other's guests lose their card.
    """

    def offer(entry: Object) -> str:
        external = " from an external plugin" if entry.get("externalResourceProvider") else ""
        return f"{entry.get('resourceName')}{external}"

    if offer(ours) != offer(theirs):
        provider = "nvidia-plugin" if theirs.get("externalResourceProvider") else "kubevirt"
        adopt = f'Set gpu_resource_name="{theirs["resourceName"]}" and gpu_provider="{provider}"'
        if ours["resourceName"].startswith((PCI_DEVICE_PREFIX, USB_DEVICE_PREFIX)):
            adopt = "Take the device out of the guest's settings"
        raise Refusal.of(
            "selector-taken",
            f"someone else permits {selector_of(ours)} as {offer(theirs)}; the settings ask for "
            f"{offer(ours)}",
            f"{adopt}, or remove that entry with `kubectl -n kubevirt edit kubevirt`.",
        )


def _in_order(live: Sequence[object], wanted: Sequence[object]) -> list[object]:
    """Sort `wanted` into the live order, so that a list with the right members is no change."""
    return sorted(wanted, key=lambda item: live.index(item) if item in live else len(live))


def _read_owned(live: Object | None) -> Object:
    text = dig(live, "metadata", "annotations", OWNED)
    if text is None:
        return {"gates": [], "pciHostDevices": []}
    try:
        owned: Object = json.loads(text)
        if owned["version"] == _FORMAT and {"gates", "pciHostDevices"} <= owned.keys():
            return owned
    except (ValueError, LookupError, TypeError):
        pass
    raise Refusal.of(
        "record-unreadable",
        f"the KubeVirt CR's annotation {OWNED} is damaged, or from a newer release",
        "Upgrade pyinfra-kubevirt. Or delete the annotation: all entries then count as "
        "someone else's.",
    )
