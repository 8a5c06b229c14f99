"""Keeps the disks, networks and devices that others have added to one of our VirtualMachines.

The server replaces these lists whole, so every apply must send the others' entries again.
An annotation records which entries we wrote.
"""

import re
from collections.abc import Callable
from copy import deepcopy

from pyinfra_kubevirt.disks.vm_volumes import SYSTEM, system_volume, volume_name
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.guests.network import NETWORK_DATA_MARK
from pyinfra_kubevirt.guests.vm import GUEST_LABEL
from pyinfra_kubevirt.objects import Object, Ref, dig, merged
from pyinfra_kubevirt.objects.labels import OUR_ENTRIES, read_annotation, recording_entries

_DEVICES = ("domain", "devices")
# Each list, and the path to its parent in an instance's spec.
_LISTS = {
    "volumes": (),
    "networks": (),
    "resourceClaims": (),
    **dict.fromkeys(("disks", "interfaces", "inputs", "gpus", "hostDevices"), _DEVICES),
}
# KubeVirt takes a card from either list.
_CARD_LISTS = ("gpus", "hostDevices")
_DERIVED_RESOURCE = re.compile(r".*\b(gpu|function)-[0-9a-f]{4}-[0-9a-f]{4}")


def with_additions(
    wanted: Object, live: Object | None, is_untouched: Callable[..., bool] = lambda *_: False
) -> Object:
    """Return `wanted` with the entries that others added to `live`, and the record of ours.

    `is_untouched(live, *path)` tells whether a field is still as we applied it.
    """
    ours = wanted["spec"]["template"]["spec"]
    record = {key: [each["name"] for each in _entries(ours, key)] for key in _LISTS}
    vm = deepcopy(recording_entries(wanted, {key: names for key, names in record.items() if names}))
    spec = vm["spec"]["template"]["spec"]
    if live is None:
        return vm
    present, earlier = _under_our_names(live), _written_by_us(live, ours, is_untouched)
    if _is_handed_over(live):
        _take_over_cards(spec, present)
    _require_free_names(vm, present, earlier)
    _follow_boot_order(spec, present, earlier)
    for source in (each.get("cloudInitNoCloud", {}) for each in _entries(present, "volumes")):
        if source.get("networkData", "").startswith(NETWORK_DATA_MARK):
            del source["networkData"]  # It is ours, so it must not outlast `lan`.
    for key, path in _LISTS.items():
        if entries := _joined(_entries(spec, key), _entries(present, key), earlier.get(key, [])):
            dig(spec, *path)[key] = entries
    return vm


def _entries(spec: Object, key: str) -> list[Object]:
    entries: list[Object] = dig(spec, *_LISTS[key], key, default=[])
    return entries


def _joined(ours: list[Object], present: list[Object], earlier: list[str]) -> list[Object]:
    """Merge our entries into the live list, keeping others' and dropping those we no longer want.

    The live order is kept, since the guest would see another order as another machine.
    """
    wanted = {each["name"]: each for each in ours}
    joined = []
    for entry in present:
        if entry["name"] in wanted:
            joined.append(_updated(entry, wanted.pop(entry["name"])))
        elif entry["name"] not in earlier:
            joined.append(entry)
    return [*joined, *wanted.values()]


def _updated(entry: Object, wanted: Object) -> Object:
    """Return a live entry with our values applied.

    Options that others added to it stay, unless the entry becomes another kind of device.
    """
    kind = {key for key, value in wanted.items() if isinstance(value, dict)}
    is_same = kind <= entry.keys() and entry.get("deviceName") == wanted.get("deviceName")
    return merged(entry, wanted) if is_same else wanted


def _under_our_names(live: Object) -> Object:
    """Return a VM's instance spec, with its boot disk and pod network renamed to our names.

    A VM that was handed over has its own names for them.
    """
    spec: Object = deepcopy(live["spec"]["template"]["spec"])
    pod_network = next((each for each in _entries(spec, "networks") if "pod" in each), {})
    for keys, theirs, ours in (
        (("volumes", "disks"), system_volume(live).get("name"), SYSTEM),
        (("networks", "interfaces"), pod_network.get("name"), "default"),
    ):
        for entry in (each for key in keys for each in _entries(spec, key)):
            if entry["name"] == theirs:
                entry["name"] = ours
    return spec


def _is_handed_over(live: Object) -> bool:
    """Whether we have yet to write this VM for the first time."""
    labels = dig(live, "spec", "template", "metadata", "labels", default={})
    return GUEST_LABEL not in labels and not read_annotation(live, OUR_ENTRIES)


def _take_over_cards(spec: Object, present: Object) -> None:
    """Adopt the cards that a handed-over VM already asks for, so they are not asked for twice."""
    wanted = [(key, each) for key in _CARD_LISTS for each in _entries(spec, key)]
    free = [(key, each) for key in _CARD_LISTS for each in _entries(present, key)]
    # Entries that have our names already go first, or renaming another could repeat a name.
    settled = [(key, each["name"], each.get("deviceName")) for key, each in free]
    wanted.sort(key=lambda w: (w[0], w[1]["name"], w[1].get("deviceName")) not in settled)
    for key, ours in wanted:
        resource = ours.get("deviceName")
        alike = [each for each in free if resource and each[1].get("deviceName") == resource]
        if not alike:
            continue
        found = min(alike, key=lambda each: (each[0] != key, each[1]["name"] != ours["name"]))
        free.remove(found)
        its_list, entry = found
        if its_list == key:
            entry["name"] = ours["name"]
        else:
            _entries(present, its_list).remove(entry)
            # Send the list even if empty: another manager owns it, so omitting it would not clear
            # it.
            dig(spec, *_DEVICES).setdefault(its_list, [])


def _written_by_us(
    live: Object, wanted: Object, is_untouched: Callable[..., bool]
) -> dict[str, list[str]]:
    if record := read_annotation(live, OUR_ENTRIES):
        return dict(record.get("entries", {}))
    if _is_handed_over(live):
        return {}
    # A VM from before the record: these are all the entries that were written then.
    spec, guest = live["spec"]["template"]["spec"], live["metadata"]["name"]
    drives = [each["name"] for each in _entries(spec, "volumes") if _is_our_drive(each, guest)]
    return {
        "volumes": drives,
        "disks": drives,
        "inputs": ["tablet"],
        **{
            key: _our_cards(live, wanted, key, is_untouched)
            for key in (*_CARD_LISTS, "resourceClaims")
        },
    }


def _our_cards(
    live: Object, wanted: Object, key: str, is_untouched: Callable[..., bool]
) -> list[str]:
    """Return the names of the card entries that we wrote, in a VM from before the record.

    In a list that was edited since, a name alone proves nothing, so the resource must match too.
    """
    spec = live["spec"]["template"]["spec"]
    pattern = r"function\d+" if key == "hostDevices" else r"gpu\d+"
    named = {
        each["name"]: _resource(each, spec)
        for each in _entries(spec, key)
        if re.fullmatch(pattern, each["name"])
    }
    if is_untouched(live, "spec", "template", "spec", *_LISTS[key], key):
        return list(named)
    asked_for = {_resource(each, wanted) for each in _entries(wanted, key)}
    return [
        name
        for name, resource in named.items()
        if resource in asked_for or _DERIVED_RESOURCE.fullmatch(resource)
        # We give a guest cards of one model.
        if key == "hostDevices" or resource == named.get("gpu0")
    ]


def _resource(entry: Object, spec: Object) -> str:
    """What a device or a claim asks for: a resource, or the template of a claim."""
    claims = (e for e in _entries(spec, "resourceClaims") if e["name"] == entry.get("claimName"))
    return str(entry.get("deviceName") or next(claims, entry).get("resourceClaimTemplateName", ""))


def _is_our_drive(volume: Object, guest: str) -> bool:
    image = str(dig(volume, "containerDisk", "image", default=""))
    by_name: dict[str, bool] = {
        SYSTEM: True,
        "installer": volume_name(volume) == f"{guest}-installer",
        "virtio-drivers": image.startswith("quay.io/kubevirt/virtio-container-disk:"),
        "sysprep": dig(volume, "sysprep", "secret", "name") == f"{guest}-sysprep",
        "cloud-init": dig(volume, "cloudInitNoCloud", "secretRef", "name") == f"{guest}-cloud-init",
    }
    return by_name.get(volume["name"], False)


def _require_free_names(vm: Object, present: Object, earlier: dict[str, list[str]]) -> None:
    spec, ref = vm["spec"]["template"]["spec"], Ref.of(vm)
    for key in _CARD_LISTS:
        cards = {each["name"]: _resource(each, spec) for each in _entries(spec, key)}
        for entry in (each for each in _entries(present, key) if each["name"] in cards):
            name, resource = entry["name"], _resource(entry, present)
            if name not in earlier.get(key, []) and resource != cards[name]:
                raise Refusal.of(
                    "name-taken",
                    f"someone has given {ref} the device {resource} as {name}, and the settings "
                    f"now need that name for {cards[name]}",
                    f"Rename it under {key}, or remove it there if it is the same card: "
                    f"kubectl -n {ref.namespace} edit vm {ref.name}",
                )
    wanted = {each["name"]: volume_name(each) for each in _entries(spec, "volumes")}
    for volume in _entries(present, "volumes"):
        is_ours = volume["name"] in earlier.get("volumes", []) or _is_our_drive(volume, ref.name)
        is_same = volume_name(volume) and volume_name(volume) == wanted.get(volume["name"])
        if volume["name"] in wanted and not (is_ours or is_same):
            raise Refusal.of(
                "name-taken",
                f"someone has attached a volume to {ref} as {volume['name']}, and the settings "
                "now need that name for another volume",
                f"Rename it under disks and volumes: kubectl -n {ref.namespace} edit vm {ref.name}",
            )


def _follow_boot_order(spec: Object, present: Object, earlier: dict[str, list[str]]) -> None:
    """Renumber our disks' boot order if it clashes with a device that someone else added.

    KubeVirt refuses two devices with one place in the boot order, so the live places stay.
    """
    ours = {each["name"]: each for each in _entries(spec, "disks")}
    live = {each["name"]: each.get("bootOrder") for each in _entries(present, "disks")}
    known = {*ours, *earlier.get("disks", [])}
    taken = {place for name, place in live.items() if name not in known}
    taken |= {each.get("bootOrder") for each in _entries(present, "interfaces")}
    ordered = [disk for disk in ours.values() if "bootOrder" in disk]
    if any(disk["bootOrder"] in taken for disk in ordered):
        last = max(filter(None, [*taken, *live.values()]))
        for number, disk in enumerate(ordered, 1):
            disk["bootOrder"] = live.get(disk["name"]) or last + number
