"""Snapshots, rollbacks, clones, renames and removals of one guest. Run in order."""

import json
import re

import pytest

from pyinfra_kubevirt.disks import volumes
from pyinfra_kubevirt.guests.copies import unfinished
from tests.rig.copies import (
    CONSENT,
    GUESTS,
    IMPORT,
    STORE,
    agent_log,
    content,
    disks,
    entry,
    guest,
    identity,
    install,
    instance_uid,
    is_unfinished,
    leftovers,
    machine,
    reflinks,
    refusal,
    untouched,
    write,
)
from tests.rig.expect import succeeded
from tests.rig.site import program, replaced

THEIR_DEPLOY = """
from pyinfra_kubevirt.operations import guest

guest.snapshot(name="Snapshot", guest_name="cad", label="from-a-deploy")
"""
seen = {}


@pytest.fixture(scope="module", autouse=True)
def _stack(rig):
    install(rig)
    write(rig, "first")


def labels(rig, name="cad"):
    return [
        row["label"] for row in json.loads(guest(rig, "snapshots", name, "--json"))["snapshots"]
    ]


def names(rig, kind):
    return sorted(each["metadata"]["name"] for each in rig.api.list(kind, "vms"))


def test_a_running_guest_is_not_stopped_without_consent_nor_by_a_preview(rig):
    before = len(rig.writes())
    with untouched(rig):
        assert "no reflinks" in refusal(rig, "shutdown-needed", "snapshot", "cad", "--as", "one")
        preview = guest(rig, "snapshot", "cad", "--as", "one", "--dry", **CONSENT)
    assert re.search("Would take snapshot one .*cad-disk .*cad-disk-data .*TPM.*shut down", preview)
    assert rig.writes()[before:] == []


def test_no_room_is_refused_before_the_guest_is_stopped(rig):
    nearly_full = replaced(rig.hosts[0], "/run/rig/filesystems", "/dev/sda 1000000 16 /\n")
    with untouched(rig), nearly_full:
        refusal(rig, "disk-short", "snapshot", "cad", "--as", "one", **CONSENT)


def test_a_copy_that_fails_leaves_no_snapshot_and_the_guest_starts_again(rig):
    full = 'case "$*" in *data/disk.img*) echo "cp: No space left on device" >&2; exit 1; esac'
    with program(rig, "cp", f'{full}\nexec /bin/cp "$@"'):
        output = refusal(rig, "command-failed", "snapshot", "cad", "--as", "one", **CONSENT)
    assert "No space left" in output and leftovers(rig) == []
    assert "needed no change" in guest(rig, "start", "cad")


def test_a_guest_whose_power_was_cut_is_not_copied(rig):
    rig.faults.set(guest_ignores_shutdown=0.5)
    refusal(rig, "shutdown-forced", "snapshot", "cad", "--as", "one", **CONSENT)
    assert not rig.hosts[0].path(f"{STORE}/snapshots/vms/cad/one").exists()


def test_after_a_slow_start_a_clean_shutdown_is_not_taken_for_a_crash(rig):
    rig.faults.set(guest_start_overruns=1)
    assert "guest-start-slow" in guest(rig, "restart", "cad")
    rig.faults.clear()
    slow = instance_uid(rig)
    assert "shutdown-" not in guest(rig, "restart", "cad")
    events = [e for e in rig.api.list("Event", "vms") if e["involvedObject"].get("uid") == slow]
    assert "The VirtualMachineInstance crashed." in [each["message"] for each in events]


def test_a_snapshot_stops_the_guest_for_its_copy_and_leaves_it_running(rig):
    earlier, seen["one"] = instance_uid(rig), content(rig)
    guest(rig, "snapshot", "cad", "--as", "one", **CONSENT)
    assert instance_uid(rig) not in (None, earlier)
    assert machine(rig)["spec"]["runStrategy"] == "RerunOnFailure"
    folder = rig.hosts[0].path(f"{STORE}/snapshots/vms/cad/one")
    assert (folder / "disks/disk-data.img").stat().st_blocks * 512 < 1 << 20
    assert "hunter2" not in (folder / "manifest.json").read_text()
    refusal(rig, "snapshot-exists", "snapshot", "cad", "--as", "one", **CONSENT)


def test_with_reflinks_the_guest_is_frozen_for_the_copy_and_never_stopped(rig, tmp_path):
    write(rig, "second")
    seen["from-a-deploy"] = content(rig)
    (deploy := tmp_path / "deploy.py").write_text(THEIR_DEPLOY)
    with untouched(rig), reflinks(rig, "tail -qn 1 /run/standin/*/agent.log >>/tmp/during"):
        assert "was frozen for" in succeeded(rig.pyinfra(deploy))
    assert rig.hosts[0].path("/tmp/during").read_text().split() == ["guest-fsfreeze-freeze"] * 2
    assert agent_log(rig) == ["freeze", "thaw"]


def test_a_freeze_that_does_not_hold_is_refused_and_the_guest_is_thawed(rig):
    with untouched(rig), reflinks(rig, 'touch "$3"'):
        assert "while frozen" in refusal(rig, "freeze-failed", "snapshot", "cad", "--as", "bad")
    assert agent_log(rig) == ["freeze", "thaw"] * 2


def test_a_failed_freeze_gives_way_to_a_shutdown_if_that_is_allowed(rig):
    rig.faults.set(freeze_error="failed to add C: to the snapshot set")
    with reflinks(rig):
        output = guest(rig, "snapshot", "cad", "--as", "three", **CONSENT)
    assert "Shutting down instead" in output and "snapshot set" in output
    assert labels(rig) == ["one", "from-a-deploy", "three"]


def test_a_rollback_needs_the_name_and_a_snapshot_that_is_whole(rig):
    rig.hosts[0].path(f"{STORE}/snapshots/vms/cad/three/disks/disk-data.img").write_text("cut")
    with untouched(rig):
        refusal(rig, "not-confirmed", "rollback", "cad", "--to", "one", exits=2)
        refusal(rig, "bad-name", "rollback", "cad", "--to", "../x", "--confirm", "cad", exits=2)
        refusal(rig, "copy-incomplete", "rollback", "cad", "--to", "three", "--confirm", "cad")
    guest(rig, "delete-snapshot", "cad", "three", "--confirm", "cad")
    output = refusal(rig, "snapshot-absent", "rollback", "cad", "--to", "three", "--confirm", "cad")
    assert "it has: from-a-deploy, one" in output


def test_a_rollback_brings_back_every_disk_the_state_and_the_identity(rig):
    own = identity(rig)
    other = {"firmware": {"serial": "another"}}
    rig.api.patch(
        "VirtualMachine", "cad", "vms", {"spec": {"template": {"spec": {"domain": other}}}}
    )
    with disks(rig)[1].open("r+b") as grown:
        grown.truncate(128 << 20)
    noted = {"metadata": {"annotations": {volumes.SIZE: "128Mi"}}}
    rig.api.patch("DataVolume", "cad-disk-data", "vms", noted)
    guest(rig, "rollback", "cad", "--to", "one", "--confirm", "cad")
    assert (content(rig), identity(rig)) == (seen["one"], own)
    assert instance_uid(rig) and leftovers(rig) == []
    assert volumes.note(rig.api.get("DataVolume", "cad-disk-data", "vms"), volumes.SIZE) == "64Mi"
    assert "Would " not in succeeded(rig.pyinfra(GUESTS, "--dry"))


def test_a_disk_on_other_storage_is_refused_by_name(rig):
    size = {"storage": "1Gi"}
    shared = {"accessModes": ["ReadWriteOnce"], "storageClassName": "nas"}
    volume = {**shared, "capacity": size, "nfs": {"server": "nas.invalid", "path": "/vms"}}
    claim = {**shared, "volumeName": "far", "resources": {"requests": size}}
    named = {"name": "far"}
    rig.install(
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": named, "spec": volume},
        {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": named | {"namespace": "vms"},
            "spec": claim,
        },
    )
    spec = machine(rig)["spec"]["template"]["spec"]

    def attach(volumes, drives):
        lists = {
            "volumes": spec["volumes"] + volumes,
            "domain": {"devices": {"disks": spec["domain"]["devices"]["disks"] + drives}},
        }
        rig.api.patch("VirtualMachine", "cad", "vms", {"spec": {"template": {"spec": lists}}})

    attach([named | {"persistentVolumeClaim": {"claimName": "far"}}], [named | {"disk": {}}])
    with untouched(rig):
        output = refusal(rig, "storage-unsupported", "snapshot", "cad", "--as", "x", **CONSENT)
    attach([], [])
    assert "volume far is not a folder on a host (StorageClass nas, nas.invalid:/vms)" in output


def test_a_clone_has_the_disks_and_efi_variables_but_its_own_identity_and_tpm(rig):
    output = guest(rig, "clone", "cad", "twin", **CONSENT)
    assert "'name': 'twin'" in output and "clone-new-tpm" in output and "hunter2" not in output
    without_tpm = {key: value for key, value in content(rig).items() if "swtpm" not in key}
    assert content(rig, "twin") == without_tpm != content(rig)
    assert not set(identity(rig)) & set(identity(rig, "twin"))
    assert instance_uid(rig) and not instance_uid(rig, "twin")
    write(rig, "only-the-clone", "twin")
    assert content(rig) == seen["one"]
    refusal(rig, "guest-name-taken", "clone", "cad", "twin", **CONSENT)


def test_a_rename_keeps_the_data_the_identity_the_snapshots_and_what_was_added_by_hand(rig):
    by_hand = {"spec": {"template": {"spec": {"hostname": "studio"}}}}
    rig.api.patch("VirtualMachine", "cad", "vms", by_hand)
    own = identity(rig)
    refusal(rig, "shutdown-needed", "rename", "cad", "draw")
    assert "'name': 'draw'" in guest(rig, "rename", "cad", "draw", **CONSENT)
    assert (content(rig, "draw"), identity(rig, "draw")) == (seen["one"], own)
    assert instance_uid(rig, "draw")
    for kind in ("VirtualMachine", "PersistentVolumeClaim", "Secret", "Service"):
        assert [name for name in names(rig, kind) if "cad" in name] == []

    twin = identity(rig, "twin")
    rig.data["guests"] = [entry("draw"), entry("twin", state="stopped")]
    before = len(rig.writes())
    succeeded(rig.pyinfra(IMPORT, GUESTS))
    assert sorted(rig.writes()[before:]) == [
        f"patch services vms/{n}-ssh" for n in ("draw", "twin")
    ]
    assert (identity(rig, "draw"), identity(rig, "twin")) == (own, twin)
    assert machine(rig, "draw")["spec"]["template"]["spec"]["hostname"] == "studio"
    guest(rig, "rollback", "draw", "--to", "from-a-deploy", "--confirm", "draw")
    assert content(rig, "draw") == seen["from-a-deploy"]


def test_a_new_guest_with_the_name_from_before_a_rename_is_another_machine(rig):
    succeeded(rig.pyinfra(GUESTS, guests=[entry(state="stopped")]))
    assert not set(identity(rig)) & set(identity(rig, "draw"))


def test_a_rename_that_died_at_its_last_step_is_finished_although_the_old_name_is_in_use(rig):
    noted = {"metadata": {"annotations": unfinished.note("rename", "cad draw")}}
    rig.api.patch("VirtualMachine", "draw", "vms", noted)
    before = identity(rig), identity(rig, "draw"), content(rig, "draw")
    assert "finish the interrupted rename" in guest(rig, "rename", "cad", "draw")
    assert (identity(rig), identity(rig, "draw"), content(rig, "draw")) == before
    assert not is_unfinished(rig, "draw")
    guest(rig, "remove", "cad", "--confirm", "cad", "--delete-disks")


def test_a_removed_guest_keeps_its_data_and_comes_back_as_the_same_machine(rig):
    own = identity(rig, "draw")
    assert "guest-still-declared" in guest(rig, "remove", "draw", "--confirm", "draw")
    assert names(rig, "VirtualMachine") == ["twin"] and names(rig, "Service") == ["twin-ssh"]
    succeeded(rig.pyinfra(GUESTS))
    assert (content(rig, "draw"), identity(rig, "draw")) == (seen["from-a-deploy"], own)


def test_a_system_disk_that_another_vm_has_attached_keeps_its_tpm(rig):
    own = machine(rig, "twin")["spec"]["template"]["spec"]
    borrowed = {"name": "borrowed", "persistentVolumeClaim": {"claimName": "draw-disk"}}

    def give_twin(lists):
        rig.api.patch("VirtualMachine", "twin", "vms", {"spec": {"template": {"spec": lists}}})

    give_twin({"volumes": [*own["volumes"], borrowed]})
    before = instance_uid(rig, "draw"), content(rig, "draw")
    refusal(rig, "disk-shared", "remove", "draw", "--confirm", "draw", "--delete-disks")
    give_twin({"volumes": own["volumes"]})
    assert (instance_uid(rig, "draw"), content(rig, "draw")) == before


def test_deleting_the_disks_takes_that_guest_and_nothing_else(rig):
    rig.data["guests"], twin = [entry("twin", state="stopped")], content(rig, "twin")
    arguments = "remove", "draw", "--confirm", "draw", "--delete-disks"
    assert re.search(r"DELETE for good:\s+draw-disk\b", guest(rig, *arguments, "--dry"))
    rig.hosts[0].path(f"{STORE}/work/copy/left-by-a-killed-backup").mkdir(parents=True)
    guest(rig, *arguments)
    assert leftovers(rig) == []
    assert [name for name in names(rig, "PersistentVolumeClaim") if "draw" in name] == []
    assert list(rig.hosts[0].path(f"{STORE}/snapshots/vms").iterdir()) == []
    assert content(rig, "twin") == twin


def test_only_a_golden_volume_that_nothing_uses_can_be_deleted(rig):
    [image] = json.loads(guest(rig, "images", "--json"))["images"]
    assert image["used_by"] == ["guest twin"]
    output = refusal(rig, "image-in-use", "delete-images", image["name"], "twin-disk")
    assert "used by guest twin" in output and "twin-disk is not one of" in output
    guest(rig, "delete-images", image["name"], guests=None)
    assert names(rig, "DataVolume") == ["twin-disk", "twin-disk-data"]
