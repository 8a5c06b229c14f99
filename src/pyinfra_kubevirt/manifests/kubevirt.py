"""The KubeVirt CR, rendered whole: its lists are atomic, so partial writers undo each other.

An annotation records which entries are ours, and for which nodes. The rest are kept as they are.
"""

import json
from collections.abc import Mapping, Sequence

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.manifests.common import MANAGED
from pyinfra_kubevirt.objects import Object, Ref, dig
from pyinfra_kubevirt.settings import Settings

REF = Ref("kubevirt.io/v1", "KubeVirt", "kubevirt", "kubevirt")
OWNED = "pyinfra-kubevirt/owned"
_FORMAT = 1


def permitted_device(settings: Settings, pci_id: str) -> Object:
    return {"pciVendorSelector": pci_id, "resourceName": settings.resource_name(pci_id)}


def permitted_devices(cr: Object | None) -> list[Object]:
    path = ("spec", "configuration", "permittedHostDevices", "pciHostDevices")
    return list(dig(cr, *path, default=[]))


def feature_gates(cr: Object | None) -> list[str]:
    path = ("spec", "configuration", "developerConfiguration", "featureGates")
    return list(dig(cr, *path, default=[]))


def selector_of(entry: Object) -> str:
    return str(entry["pciVendorSelector"]).lower()


def custom_resource(
    settings: Settings,
    live: Object | None = None,
    devices: Mapping[str, Sequence[Object]] | None = None,
) -> Object:
    """`devices` replaces the entries of the nodes that it names. Other nodes keep theirs."""
    owned = _read_owned(live)
    their_gates = [gate for gate in feature_gates(live) if gate not in owned["gates"]]
    wanted_gates = dict.fromkeys(["HostDevices", *settings.kubevirt_feature_gates])
    our_gates = [gate for gate in wanted_gates if gate not in their_gates]

    was_ours = {selector_of(each["entry"]) for each in owned["pciHostDevices"]}
    theirs = [entry for entry in permitted_devices(live) if selector_of(entry) not in was_ours]
    ours = _our_devices(owned["pciHostDevices"], devices or {}, theirs)

    developer: Object = {"featureGates": _in_order(feature_gates(live), their_gates + our_gates)}
    if settings.allow_emulation:
        developer["useEmulation"] = True
    configuration: Object = {"developerConfiguration": developer}
    if entries := theirs + [each["entry"] for each in ours]:
        in_order = _in_order(permitted_devices(live), entries)
        configuration["permittedHostDevices"] = {"pciHostDevices": in_order}

    record = {"version": _FORMAT, "gates": our_gates, "pciHostDevices": ours}
    return (Ref.of(live) if live else REF).stub(
        metadata={"labels": MANAGED, "annotations": {OWNED: json.dumps(record, sort_keys=True)}},
        spec={
            "configuration": configuration,
            # By default, deleting this object takes every VM with it.
            "uninstallStrategy": "BlockUninstallIfWorkloadsExist",
        },
    )


def _our_devices(
    recorded: list[Object], devices: Mapping[str, Sequence[Object]], theirs: list[Object]
) -> list[Object]:
    entries = {selector_of(each["entry"]): each["entry"] for each in recorded}
    nodes = {selector_of(each["entry"]): set(each["nodes"]) - set(devices) for each in recorded}
    foreign = {selector_of(entry): entry for entry in theirs}
    for node, wanted in devices.items():
        for entry in wanted:
            selector = selector_of(entry)
            if selector in foreign:
                _require_agreement(entry, foreign[selector])
            else:
                entries[selector] = entry
                nodes.setdefault(selector, set()).add(node)
    return [
        {"entry": entries[selector], "nodes": sorted(users)}
        for selector, users in sorted(nodes.items())
        if users
    ]


def _require_agreement(ours: Object, theirs: Object) -> None:
    """Of two entries with one selector the later wins, and the other's guests lose their card."""

    def offer(entry: Object) -> str:
        external = " from an external plugin" if entry.get("externalResourceProvider") else ""
        return f"{entry['resourceName']}{external}"

    if offer(ours) != offer(theirs):
        raise Refusal.of(
            "selector-taken",
            f"someone else permits {selector_of(ours)} as {offer(theirs)}; we want {offer(ours)}",
            f'Set gpu_resource_name="{theirs["resourceName"]}", or remove that entry with '
            "`kubectl -n kubevirt edit kubevirt`.",
        )


def _in_order(live: Sequence[object], wanted: Sequence[object]) -> list[object]:
    """Keep the live order, so that a list with the right members is no change."""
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
        "Upgrade pyinfra-kubevirt. Or delete the annotation: all entries then count as another's.",
    )
