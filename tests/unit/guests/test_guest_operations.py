"""Decisions about guests that follow from a few objects, with no API server to ask."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from pydantic import SecretStr

from pyinfra_kubevirt.cli.render_objects import own_objects
from pyinfra_kubevirt.disks import volumes
from pyinfra_kubevirt.findings import Refusal, Severity
from pyinfra_kubevirt.guests.service import service
from pyinfra_kubevirt.guests.vm import boot_secrets, virtual_machine
from pyinfra_kubevirt.host.state import HostState
from pyinfra_kubevirt.objects import Ref, merged
from pyinfra_kubevirt.objects.cluster import SELECTED_NODE, ClusterState
from pyinfra_kubevirt.objects.labels import KUBEVIRT_API
from pyinfra_kubevirt.objects.run_state import is_stopped
from pyinfra_kubevirt.operations.common.ownership import name_conflicts
from pyinfra_kubevirt.operations.disks.sources import examine
from pyinfra_kubevirt.operations.disks.volumes import Holdings
from pyinfra_kubevirt.operations.guests.probe import examine_guest, wait_for_agent
from pyinfra_kubevirt.operations.guests.reimport import plan_rebuild
from pyinfra_kubevirt.remote.connect import Cluster
from pyinfra_kubevirt.settings import Settings

SETTINGS = Settings(
    expected_gpu_pci_id="10de:26b9", windows_vm_image_url="https://images.invalid/w.qcow2"
)
(GUEST,) = SETTINGS.declared_guests
OURS = [
    each | {"status": {"phase": "Succeeded"}}
    for each in own_objects({"gpu1": SETTINGS})
    if each["kind"] in ("DataVolume", "VirtualMachine")
]
(VM,) = (each for each in OURS if each["kind"] == "VirtualMachine")
NEXT = volumes.volume_ref("vms", "windows-disk-2")
WITH_NEXT = {"volumes": [{"dataVolume": {"name": name}} for name in ("windows-disk", NEXT.name)]}


def judge(findings):
    """As a session does, refuse errors."""
    if errors := [each for each in findings if each.is_error]:
        raise Refusal(*errors)


def session_with(*objects):
    """For a cluster of two nodes that is reached without SSH."""
    known = {Ref.of(each): each for each in [*OURS, *objects]}
    cluster = SimpleNamespace(
        get=known.get, list=lambda _, kind, *__: [v for k, v in known.items() if k.kind == kind]
    )
    return SimpleNamespace(
        settings=SETTINGS,
        cluster=cluster,
        objects=cluster,
        cluster_handle=Cluster(cluster, 0, judge),
        is_worker=False,
        node_names=("a", "b"),
        sees_host=False,
        host_state=HostState(is_seen=False),
        previewing=False,
        is_planned=lambda _: False,
        judge=judge,
        progress=print,
    )


def instance(**spec):
    long_ago = (datetime.now(UTC) - timedelta(days=1)).isoformat()
    status = {
        "phase": "Running",
        "nodeName": "b",
        "conditions": [{"type": "Ready", "status": "True"}],
        "phaseTransitionTimestamps": [{"phaseTransitionTimestamp": long_ago}],
    }
    return Ref(KUBEVIRT_API, "VirtualMachineInstance", "windows", "vms").stub(
        spec=spec, status=status
    )


def rebuild(*objects):
    session = session_with(*objects)
    return plan_rebuild(session, Holdings(session, [GUEST]), GUEST)


@pytest.mark.parametrize(("claim_phase", "is_made_again"), [("Pending", True), ("Lost", False)])
def test_a_failed_disk_is_made_again_unless_it_has_held_data(claim_phase, is_made_again):
    disk = volumes.volume_ref("vms", "windows-disk-data")
    claim = Ref("v1", "PersistentVolumeClaim", disk.name, "vms").stub(status={"phase": claim_phase})
    session = session_with(disk.stub(status={"phase": "Failed"}), claim)
    assert Holdings(session, [GUEST]).is_to_be_made(GUEST, disk.name) is is_made_again


@pytest.mark.parametrize(
    "taker",
    [
        NEXT.stub(),
        merged(VM, {"spec": {"template": {"spec": WITH_NEXT}}}),
        instance(**WITH_NEXT),
    ],
    ids=["not ours", "attached", "detached but still in use"],
)
def test_a_rebuild_refuses_a_new_disk_that_is_not_its_own_spare_copy(taker):
    spare = volumes.clone(NEXT, OURS[0], None)
    assert Ref.of(rebuild(spare).new) == NEXT
    with pytest.raises(Refusal, match="disk-name-taken"):
        rebuild(spare, taker)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"firmware": "bios"}),
        ({}, {"virtio": True}),
        ({"tpm": False}, {"tpm": True}),
        ({}, {"sysprep": SecretStr("<unattend/>")}),
        ({"cloud_init": SecretStr("#cloud-config")}, {"cloud_init": None}),
    ],
)
def test_a_rebuild_waits_until_the_vm_has_what_the_first_boot_needs(before, after):
    vm = virtual_machine(SETTINGS, GUEST.model_copy(update=before), "windows-disk", {})
    session, findings = session_with(vm), []
    session.judge = findings.extend
    plan_rebuild(session, Holdings(session, [GUEST]), GUEST.model_copy(update=after))
    (error,) = (each for each in findings if each.code == "guest-outdated")
    assert error.is_error and f"in {next(iter(after))}," in error.problem


def test_a_rebuild_stores_the_present_user_data_and_does_not_show_it():
    old, new = (
        GUEST.model_copy(update={"cloud_init": SecretStr(f"#cloud-config\npassword: {word}")})
        for word in ("old", "hunter2")
    )
    vm = virtual_machine(SETTINGS, old, "windows-disk", {})
    session = session_with(vm, *boot_secrets(SETTINGS, old))
    assert plan_rebuild(session, Holdings(session, [GUEST]), old).secrets == []
    plan = plan_rebuild(session, Holdings(session, [GUEST]), new)
    assert plan.secrets == boot_secrets(SETTINGS, new)
    assert "vms/windows-cloud-init" in str(plan) and "hunter2" not in str(plan)


def test_the_new_disk_never_waits_for_its_guest_and_is_made_where_that_lives():
    claim = Ref("v1", "PersistentVolumeClaim", "windows-disk", "vms").stub(
        metadata={"annotations": {SELECTED_NODE: "a"}}
    )
    for objects, node in (([claim, instance()], "a"), ([instance()], "b"), ([], "")):
        new = rebuild(*objects).new
        assert volumes.note(new, SELECTED_NODE) == node
        assert not volumes.awaits_guest(new | {"status": {"phase": "WaitForFirstConsumer"}})


@pytest.mark.parametrize(("queued", "stopped"), [([{"action": "Start"}], False), ([], True)])
def test_a_crash_loop_with_no_start_queued_has_been_stopped(queued, stopped):
    status = {
        "printableStatus": "CrashLoopBackOff",
        "runStrategy": VM["spec"]["runStrategy"],
        "stateChangeRequests": queued,
    }
    vm = VM | {"status": status}
    assert is_stopped(vm, None) == stopped
    resource = SETTINGS.resource_name("10de:26b9")
    assert bool(ClusterState(vms=(vm,)).waiting_for(resource)) != stopped


def test_a_guest_that_has_run_for_long_gets_no_time_to_boot():
    session = session_with(instance())
    session.progress = pytest.fail
    assert SETTINGS.guest_boot_timeout and not wait_for_agent(session, instance())


def test_a_guest_with_no_service_is_not_exposed():
    findings = examine_guest(session_with(instance()), GUEST)
    assert "guest-not-exposed" in [each.code for each in findings if each.is_error]


def test_an_image_at_a_url_is_not_called_good_without_a_host_to_look_from():
    (finding,) = examine(session_with(), GUEST).findings
    assert (finding.code, finding.severity) == ("image-uninspected", Severity.UNCHECKED)


@pytest.mark.parametrize(("manager", "is_taken"), [("pyinfra-kubevirt", False), ("kubectl", True)])
def test_what_an_earlier_apply_left_unlabelled_is_ours_only_if_it_serves_our_vm(manager, is_taken):
    guest = GUEST.model_copy(update={"cloud_init": SecretStr("#cloud-config")})
    vm = virtual_machine(SETTINGS, guest, "windows-disk", {})
    wanted = [service(SETTINGS, guest), *boot_secrets(SETTINGS, guest)]
    applied = {"managedFields": [{"manager": manager, "operation": "Apply"}]}
    live = [each | {"metadata": Ref.of(each).stub(metadata=applied)["metadata"]} for each in wanted]
    assert len(name_conflicts(session_with(vm, *live), wanted)) == 2 * is_taken
    live[0] = live[0] | {"spec": {"selector": {"app": "theirs"}}}
    assert len(name_conflicts(session_with(*live), wanted)) == 2
