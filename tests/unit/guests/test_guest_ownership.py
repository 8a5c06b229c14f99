"""What a change of settings, or an addition by hand, does to a guest that exists."""

from copy import deepcopy
from types import SimpleNamespace

import pytest

from pyinfra_kubevirt.addons import metallb
from pyinfra_kubevirt.cli.render_objects import own_objects
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.gpu.holders import holders_in_the_way
from pyinfra_kubevirt.gpu.providers import View
from pyinfra_kubevirt.guests.check_changes import (
    harmful_changes,
    ignored_class,
    ignored_installer,
    ignored_keys,
)
from pyinfra_kubevirt.guests.check_undeclared import (
    cards_are_left,
    declared_names,
    undeclared_guests,
)
from pyinfra_kubevirt.guests.vm_additions import with_additions
from pyinfra_kubevirt.host.state import HostState
from pyinfra_kubevirt.objects import Ref, merged
from pyinfra_kubevirt.objects.cluster import STATE_OF, ClusterState
from pyinfra_kubevirt.operations.guests.system_disks import refused_changes
from pyinfra_kubevirt.settings import Settings
from pyinfra_kubevirt.settings.agreement import namesakes

CARD = "nvidia.com/gpu-10de-26b9"
STATE = Ref("v1", "PersistentVolumeClaim", "persistent-state-for-windows-x", "vms").stub()


def settings(vm_namespace="vms", **guest):
    given = {"name": "windows", "image_remote_path": "/srv/w.qcow2", **guest}
    return Settings(expected_gpu_pci_id="10de:26b9", vm_namespace=vm_namespace, guests=[given])


def guest(**given):
    return settings(**given).guests[0]


def made(kind, **given):
    return [each for each in own_objects({"gpu1": settings(**given)}) if each["kind"] == kind]


def vm(**given):
    return made("VirtualMachine", **given)[0]


def spec_of(machine):
    return machine["spec"]["template"]["spec"]


def codes(findings):
    return [(each.code, each.is_error) for each in findings]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({}, {"memory": "16Gi"}, []),
        ({}, {"firmware": "bios"}, [("firmware-changed", True)]),
        ({"firmware": "bios"}, {}, [("firmware-changed", True)]),
        ({}, {"tpm": False}, [("tpm-dropped", True)]),
        ({}, {"os": "linux"}, [("tpm-dropped", True)]),
        ({}, {"virtio": True}, [("disk-bus-changed", False)]),
    ],
)
def test_a_change_that_would_harm_a_guest_is_named(before, after, expected):
    assert codes(harmful_changes(guest(**after), vm(**before), None, STATE)) == expected


@pytest.mark.parametrize(
    ("manager", "expected"), [("kubectl-edit", []), ("pyinfra-kubevirt", [("tpm-dropped", True)])]
)
def test_only_a_tpm_that_we_gave_would_be_dropped(manager, expected):
    live, fields = vm(os="linux", tpm=True), {}
    for key in ("tpm", "devices", "domain", "spec", "template", "spec"):
        fields = {f"f:{key}": fields}
    entry = {"manager": manager, "operation": "Apply", "fieldsV1": fields}
    live["metadata"]["managedFields"] = [entry]
    state = merged(
        STATE, {"metadata": {"labels": {STATE_OF: "windows"}}, "status": {"phase": "Bound"}}
    )
    held = SimpleNamespace(machines={"windows": live}, volumes={}, claims={"": state}, disk=str)
    held.guests = settings(os="linux").declared_guests
    assert codes(refused_changes(held)) == expected


def test_settings_that_cannot_reach_a_disk_that_exists_are_named():
    iso = {"image_remote_path": "/srv/setup.iso", "disk_size": "64Gi"}
    golden, disk, cd = made("DataVolume", **iso)
    assert codes(ignored_installer(guest(**iso), disk, cd, golden)) == []
    for image in ("/srv/other.iso", "/srv/w.qcow2"):
        other = made("DataVolume", image_remote_path=image)[0]
        found = ignored_installer(guest(image_remote_path=image), disk, cd, other)
        assert codes(found) == [("disk-from-other-image", False)]

    claim = {"spec": {"storageClassName": "local-path"}}
    assert codes(ignored_class(guest(), claim, "fast")) == [("disk-class-fixed", False)]
    assert [*ignored_class(guest(), claim, None), *ignored_class(guest(), None, "fast")] == []


def test_keys_of_a_guest_that_has_no_image_are_named():
    listed = {"guests": [{"name": "cad", "image_remote_path": "/srv/w.qcow2"}]}
    [found] = ignored_keys(Settings(windows_vm_memory="32Gi", **listed))
    assert "uses windows_vm_memory:" in found.problem
    whole = Settings(windows_vm_memory="32Gi", windows_vm_image_remote_path="/srv/w", **listed)
    assert [*ignored_keys(whole), *ignored_keys(Settings(**listed))] == []


OLD, NEW, THEIRS = "192.0.2.8/29", "192.0.2.32/29", "2001:db8::/124"


@pytest.mark.parametrize(
    ("has_record", "present", "expected"),
    [
        (True, [OLD, THEIRS], [THEIRS, NEW]),
        (True, [OLD, "192.0.2.30 - 192.0.2.33"], [NEW]),
        (False, [OLD], [NEW]),
        (False, [THEIRS, NEW], [THEIRS, NEW]),
    ],
)
def test_ranges_that_others_added_to_our_pool_stay(has_record, present, expected):
    live, wanted = (metallb.pool(Settings(metallb_addresses=[each]))[0] for each in (OLD, NEW))
    live = metallb.with_additions(live, None, is_untouched=False) if has_record else live
    live["spec"]["addresses"] = present
    pool = metallb.with_additions(wanted, live, is_untouched=present == [OLD])
    assert pool["spec"]["addresses"] == expected


ADDED = {
    "disks": {"name": "data", "disk": {"bus": "sata"}},
    "interfaces": {"name": "lan", "bridge": {}},
    "hostDevices": {"name": "dongle", "deviceName": "example.com/dongle"},
    "gpus": {"name": "second", "deviceName": CARD},
    "volumes": {"name": "data", "persistentVolumeClaim": {"claimName": "data"}},
    "networks": {"name": "lan", "multus": {"networkName": "lan"}},
}


def lists_of(machine):
    spec = spec_of(machine)
    return {
        key: (spec if key in ("volumes", "networks") else spec["domain"]["devices"]).setdefault(
            key, []
        )
        for key in ADDED
    }


@pytest.mark.parametrize("is_released", [True, False], ids=["with no record", "with its record"])
def test_what_others_added_stays_and_what_we_no_longer_want_goes(is_released):
    live = vm(sysprep="<unattend/>")
    live = live if is_released else with_additions(live, None)
    for key, entries in lists_of(live).items():
        entries.append(ADDED[key])
    assert spec_of(with_additions(vm(sysprep="<unattend/>"), live)) == spec_of(live)
    after = lists_of(with_additions(vm(gpus=0), live))
    assert {key: [each["name"] for each in after[key]] for key in ("volumes", "gpus")} == {
        "volumes": ["system", "data"],
        "gpus": ["second"],
    }
    assert all(ADDED[key] in entries for key, entries in after.items())


def test_a_volume_that_was_attached_under_a_name_that_we_now_need_is_not_replaced():
    live = with_additions(vm(), None)
    spec_of(live)["volumes"].append({"name": "sysprep", "configMap": {"name": "mine"}})
    with pytest.raises(Refusal, match="name-taken"):
        with_additions(vm(sysprep="<unattend/>"), live)


def cards_of(machine):
    devices = spec_of(machine)["domain"]["devices"]
    return {
        key: [(each["name"], each["deviceName"]) for each in devices[key]]
        for key in ("gpus", "hostDevices")
        if key in devices
    }


def handed_over(key, *cards):
    live = vm(gpus=0)
    del live["spec"]["template"]["metadata"]
    live["metadata"].pop("annotations", None)
    lists_of(live)[key].extend({"name": name, "deviceName": resource} for name, resource in cards)
    return live


@pytest.mark.parametrize(
    ("key", "names", "count", "expected"),
    [
        ("gpus", ["gpu1"], 1, ["gpu0"]),
        ("gpus", ["gpu1", "gpu2"], 2, ["gpu1", "gpu0"]),
        ("gpus", ["spare", "gpu0"], 1, ["spare", "gpu0"]),
        ("gpus", ["card"], 2, ["gpu0", "gpu1"]),
        ("hostDevices", ["card"], 1, ["gpu0"]),
    ],
)
def test_the_cards_of_a_vm_that_is_handed_over_are_not_doubled(key, names, count, expected):
    after = with_additions(vm(gpus=count), handed_over(key, *((name, CARD) for name in names)))
    emptied = {key: []} if key == "hostDevices" else {}
    assert cards_of(after) == {"gpus": [(name, CARD) for name in expected], **emptied}
    assert cards_of(with_additions(vm(gpus=count), after))["gpus"] == cards_of(after)["gpus"]


@pytest.mark.parametrize("other", ["amd.com/other", "nvidia.com/gpu-10de-1eb8"])
def test_a_card_of_another_model_is_not_ours_by_its_name(other):
    live = vm()
    live["metadata"].pop("annotations", None)
    lists_of(live)["gpus"].append({"name": "gpu1", "deviceName": other})
    lists_of(live)["hostDevices"].append({"name": "function0", "deviceName": "a.b/dongle"})
    assert cards_of(with_additions(vm(), live)) == cards_of(live)
    for present in (live, with_additions(vm(), live), handed_over("gpus", ("gpu0", other))):
        with pytest.raises(Refusal, match="name-taken"):
            with_additions(vm(gpus=2), present)


def test_in_a_list_that_nobody_has_edited_a_card_is_ours_whatever_its_resource():
    live = vm()
    live["metadata"].pop("annotations", None)
    lists_of(live)["gpus"][0]["deviceName"] = "example.org/earlier-name"
    assert cards_of(with_additions(vm(), live, lambda *_: True))["gpus"] == [("gpu0", CARD)]


def test_only_guests_that_differ_may_not_share_a_name():
    assert list(namesakes({"one": [guest()], "two": [guest(), guest(name="b", cpus=2)]})) == []
    [found] = namesakes({"one": [guest()], "two": [guest(cpus=2)]})
    assert found.is_error and "one and two" in found.problem and "differ in cpus" in found.problem


def cluster(cards=1, *, is_running=True, labels=None):
    """The guest vms/windows, on a node with this many cards."""
    machine = vm()
    if labels is not None:
        machine["metadata"]["labels"] = labels
    launcher = Ref("v1", "Pod", "launcher", "vms").stub(
        metadata={"ownerReferences": [{"name": "windows"}]},
        spec={"nodeName": "gpu1", "containers": [{"resources": {"limits": {CARD: "1"}}}]},
    )
    return ClusterState(
        nodes=(Ref("v1", "Node", "gpu1").stub(status={"allocatable": {CARD: str(cards)}}),),
        vms=(machine,),
        launchers=(launcher,) * is_running,
        data_volumes=tuple(made("DataVolume")),
    )


@pytest.mark.parametrize("now", [[settings(name="cad")], [settings("desktops")], []])
def test_a_guest_that_was_renamed_moved_or_dropped_is_named_with_its_disks_and_cards(now):
    [found] = undeclared_guests(cluster(), declared_names(now))
    heading, line = found.problem.splitlines()
    assert "1 guest " in heading
    assert line == f"vms/windows: new; disks: vms/windows-disk; 1 card ({CARD})"


def test_a_declared_guest_and_anothers_vm_are_not_named_but_a_disk_with_no_vm_is():
    assert list(undeclared_guests(cluster(), declared_names([settings()]))) == []
    assert list(undeclared_guests(cluster(labels={}), [])) == []
    [found] = undeclared_guests(ClusterState(data_volumes=cluster().data_volumes), [])
    assert found.problem.endswith("vms/windows: no VM; disks: vms/windows-disk")


def test_the_card_of_an_undeclared_guest_counts_only_while_it_is_held():
    def shortages(state):
        renamed = settings(name="cad")
        view = View(renamed, HostState(is_seen=False), state)
        return list(cards_are_left(view, renamed.declared_guests, declared_names([renamed])))

    [found] = shortages(cluster())
    assert found.code == "too-few-cards" and "1 held by vms/windows" in found.problem
    assert shortages(cluster(cards=2)) == shortages(cluster(is_running=False)) == []


def test_a_holder_is_blamed_only_if_no_card_is_left():
    waiting = {"metadata": {"name": "cad", "namespace": "vms"}, "spec": deepcopy(spec_of(vm()))}
    assert holders_in_the_way(cluster(), waiting) == ["vms/windows"]
    assert holders_in_the_way(cluster(cards=2), waiting) == []
