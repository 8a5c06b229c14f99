"""Who owns which entry of the CR's atomic lists."""

import pytest

from pyinfra_kubevirt import Settings
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.manifests.kubevirt import (
    OWNED,
    custom_resource,
    feature_gates,
    permitted_device,
    permitted_devices,
)

PLAIN = Settings()
T4, L40S = (permitted_device(PLAIN, pci_id) for pci_id in ("10de:1eb8", "10de:26b9"))


def theirs(*entries, gates=()):
    configuration = {
        "developerConfiguration": {"featureGates": list(gates)},
        "permittedHostDevices": {"pciHostDevices": list(entries)},
    }
    metadata = {"name": "kubevirt", "namespace": "kubevirt"}
    identity = {"apiVersion": "kubevirt.io/v1", "kind": "KubeVirt", "metadata": metadata}
    return {**identity, "spec": {"configuration": configuration}}


def test_stage_04_keeps_the_cards_that_stage_06_permitted():
    live = custom_resource(PLAIN, None, {"a": [T4]})
    assert custom_resource(PLAIN, live) == live


def test_an_entry_goes_with_the_last_node_that_wants_it():
    both = custom_resource(PLAIN, None, {"a": [T4], "b": [T4]})
    moved = custom_resource(PLAIN, both, {"a": [L40S]})
    assert permitted_devices(moved) == [T4, L40S]
    assert permitted_devices(custom_resource(PLAIN, moved, {"b": []})) == [L40S]


def test_what_was_there_before_us_stays_even_if_we_wanted_it_too():
    live = theirs({**T4, "pciVendorSelector": "10DE:1EB8"}, gates=["Sidecar"])
    shared = custom_resource(Settings(kubevirt_feature_gates="Sidecar"), live, {"a": [T4]})
    after = custom_resource(PLAIN, shared, {"a": []})
    assert permitted_devices(after) == permitted_devices(live)
    assert feature_gates(after) == ["Sidecar", "HostDevices"]


@pytest.mark.parametrize("change", [{"resourceName": "a.b/c"}, {"externalResourceProvider": True}])
def test_their_entry_for_our_card_is_not_overridden(change):
    with pytest.raises(Refusal, match="selector-taken"):
        custom_resource(PLAIN, theirs({**T4, **change}), {"a": [T4]})


@pytest.mark.parametrize("text", ['{"version": 2, "gates": [], "pciHostDevices": []}', "{", "[]"])
def test_a_record_we_cannot_read_is_not_overwritten(text):
    live = theirs(T4)
    live["metadata"]["annotations"] = {OWNED: text}
    with pytest.raises(Refusal, match="record-unreadable"):
        custom_resource(PLAIN, live)
