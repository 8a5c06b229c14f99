"""The manifest, restic's output and the backup settings, and what they decide."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyinfra_kubevirt import Settings
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.guests.copies import restic_output
from pyinfra_kubevirt.guests.copies.backups import (
    Backup,
    last_taken,
    newest,
    overdue,
    parse_backups,
)
from pyinfra_kubevirt.guests.copies.definition import entry_of, entry_shown
from pyinfra_kubevirt.guests.copies.destinations import Destinations, misfits
from pyinfra_kubevirt.guests.copies.manifest import Manifest
from pyinfra_kubevirt.guests.copies.names import checked_label
from pyinfra_kubevirt.guests.copies.storage import GuestStorage
from pyinfra_kubevirt.guests.vm import virtual_machine
from pyinfra_kubevirt.objects import Ref
from pyinfra_kubevirt.objects.labels import CDI_API, MANAGED
from pyinfra_kubevirt.settings.guests import Guest

quick = settings(max_examples=150, derandomize=True, database=None, deadline=None)
NOW = datetime(2026, 3, 1, tzinfo=UTC)
# As the first release with backups wrote it. Later releases must go on reading this.
FORMAT_1 = {
    "format": 1,
    "guest": "cad",
    "namespace": "vms",
    "taken": "2026-03-01T02:30:00Z",
    "consistency": "off",
    "identity": {"uuid": "u-1", "serial": "s-1", "mac": "02:00:00:00:00:01"},
    "firmware": {"kind": "efi", "secure_boot": True, "tpm": True},
    "disks": [
        {
            "name": "system",
            "claim": "cad-disk",
            "is_system": True,
            "file": {"bytes": 4096, "allocated": 512, "owner": "107:107", "mode": "660"},
            "size": "64Gi",
            "capacity": "72842645341",
            "labels": MANAGED,
            "notes": {},
        }
    ],
    "has_state": True,
    "entry": {},
}
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


def code_of(function, *arguments):
    with pytest.raises(Refusal) as refusal:
        function(*arguments)
    return refusal.value.findings[0].code


def parsed(**changes):
    return Manifest.parse(json.dumps(FORMAT_1 | changes), "a backup")


def storage(name="cad", *, nodes=("gpu1",), **keys):
    """A guest whose system disk is a folder on gpu1."""
    guest = Guest(name=name, image_remote_path="/a.qcow2", **keys)
    disk, meta = f"{name}-disk", {"labels": MANAGED}
    pin = {"nodeSelectorTerms": [{"matchExpressions": [{"values": ["gpu1"]}]}]}
    volume = {"hostPath": {"path": "/v/pvc-1"}, "nodeAffinity": {"required": pin}}
    return GuestStorage(
        name=name,
        namespace="vms",
        nodes={node: Ref("v1", "Node", node).stub() for node in nodes},
        machines={name: virtual_machine(Settings(), guest, disk, {})},
        instances={},
        data_volumes={
            disk: Ref(CDI_API, "DataVolume", disk).stub(
                metadata=meta, status={"phase": "Succeeded"}
            )
        },
        claims={disk: Ref("v1", "PersistentVolumeClaim", disk).stub(spec={"volumeName": "pvc-1"})},
        persistent_volumes={"pvc-1": {"spec": volume}},
    )


def test_the_first_format_is_read_and_written_unchanged():
    assert json.loads(parsed(added_later=1).dump()) == FORMAT_1


@pytest.mark.parametrize("changes", [{"format": 2}, {"disks": []}, {"guest": "../cad"}])
def test_a_newer_manifest_or_one_with_no_disk_is_refused(changes):
    assert code_of(lambda: parsed(**changes)) == "copy-unreadable"


@quick
@given(st.sampled_from(["name", "claim", "owner", "mode"]), anything | st.just("a\n"))
def test_no_manifest_puts_anything_but_plain_words_into_a_path_or_a_command(key, value):
    [disk] = FORMAT_1["disks"]
    try:
        [read] = parsed(disks=[disk | {key: value, "file": disk["file"] | {key: value}}]).disks
    except Refusal:
        return
    words = read.name + read.claim + read.file.owner + read.file.mode
    assert set(words) <= set("abcdefghijklmnopqrstuvwxyz0123456789-.:")


@quick
@given(st.text())
def test_a_label_is_one_plain_folder_name(label):
    try:
        checked_label(label)
    except Refusal:
        return
    assert label.isascii() and label[0].isalnum() and not set(label) & set("/ \n$'\"*")


@quick
@given(st.sampled_from(["id", "time", "tags", "hostname"]), anything)
def test_a_strange_listing_gives_backups_or_a_refusal(key, value):
    row = {"id": "a" * 64, "time": NOW.isoformat(), "tags": ["pyinfra-kubevirt", "guest:vms/cad"]}
    try:
        backups = parse_backups(json.dumps([row | {key: value}]))
    except Refusal:
        return
    assert all(isinstance(each.id, str) and each.taken.tzinfo for each in backups)


def test_only_our_backups_are_listed_and_their_zones_do_not_decide_their_order():
    ours = ["pyinfra-kubevirt", "guest:vms/cad"]
    rows = [
        {"id": "b", "time": "2026-03-01T01:00:00.123456789-08:00", "tags": ours},
        {"id": "a", "time": "2026-03-01T09:30:00+01:00", "tags": ours},
        {"id": "theirs", "time": "2026-03-01T00:00:00Z"},
    ]
    assert [each.id for each in parse_backups(json.dumps(rows))] == ["a", "b"]


def test_a_namesake_on_another_host_is_neither_restored_nor_counted():
    here = Backup("a", "vms/cad", "gpu1", NOW - timedelta(days=3))
    there = Backup("b", "vms/cad", "gpu2", NOW)
    assert newest([here], "vms/cad", "new-host") == here
    assert code_of(newest, [here, there], "vms/cad", "gpu1") == "backup-ambiguous"
    blank = Backup("c", "vms/cad", "gpu1", NOW, "pvc-new")
    assert code_of(newest, [here, blank], "vms/cad", "gpu1") == "backup-ambiguous"
    taken = last_taken([here, there], "vms/cad", "gpu1")
    [late] = overdue("vms/cad", taken, timedelta(hours=26), NOW)
    assert "72.0 hours ago" in late.problem
    assert list(overdue("vms/cad", taken, timedelta(days=4), NOW)) == []


@quick
@given(st.text(), st.text(), st.text("abcXYZ$'\n", min_size=6))
def test_no_secret_gets_from_restic_into_a_finding(before, after, secret):
    assert secret not in restic_output.failure("it", before + secret + after, [secret]).problem


@quick
@given(st.text() | anything.map(json.dumps))
def test_a_summary_is_found_after_any_other_output(noise):
    summary = {"message_type": "summary", "snapshot_id": "abc"}
    assert (
        restic_output.last_message(f"{noise}\n{json.dumps(summary)}\n{noise}", "summary") == summary
    )


def test_backup_settings_take_short_forms_and_hide_their_secrets():
    read = Settings.from_data(
        {
            "backup_repository": "rest:https://studio:hush-1@nas/vms",
            "backup_password": "hush-2",
            "backup_environment": {"B2_ACCOUNT_KEY": "hush-3"},
            "backup_keep": 3,
            "backup_max_age": "2d",
        }
    )
    assert (read.backup_keep, read.backup_max_age) == ({"last": 3}, timedelta(days=2))
    assert "hush" not in repr(read)


@pytest.mark.parametrize(
    "data",
    [
        {"backup_repository": "https://studio:hush@nas/vms"},
        {"backup_repository": "backups"},
        {"backup_password": ""},
        {"backup_environment": {"A B": "hush"}},
        {"backup_environment": {"RESTIC_PASSWORD": "hush"}},
        {"backup_environment": "KEY=hush"},
        {"backup_keep": 0},
        {"backup_keep": True},
        {"backup_keep": {"days": 7}},
        {"backup_max_age": 26},
    ],
)
def test_a_bad_backup_setting_is_refused_without_its_secret(data):
    with pytest.raises(Refusal, match=f"bad-setting. {next(iter(data))}") as refusal:
        Settings.from_data(data)
    assert "hush" not in str(refusal.value)


def test_the_printed_entry_has_no_secret():
    disk = {"name": "data", "image_url": "https://nas/b.qcow2?signature=hush"}
    guest = Guest(
        name="cad",
        os="linux",
        image_url="https://nas/a.qcow2?token=hush",
        cloud_init="#cloud-config\npassword: hush\n",
        disks=[disk],
    )
    shown = entry_shown(entry_of(guest), "twin")
    assert "hush" not in shown and "'name': 'twin'" in shown and "fill in the secrets" in shown


def test_what_a_copy_could_not_hold_is_refused_by_name():
    guest = storage(nodes=("gpu1", "gpu2"))
    assert guest.disks("gpu1")["system"].image == "/v/pvc-1/disk.img"
    assert code_of(guest.disks, "gpu2") == "guest-elsewhere"
    guest.machines["other"] = guest.vm
    guest.vm["spec"]["template"]["spec"]["volumes"].append({"name": "raw", "hostDisk": {}})
    plugged = {"name": "usb", "dataVolume": {"name": "stick", "hotpluggable": True}}
    guest.instances["cad"] = {"spec": {"volumes": [plugged]}}
    with pytest.raises(Refusal, match=r"(?s)raw is a hostDisk.*stick .*cad-disk is also attached"):
        guest.disks("gpu1")
    assert guest.own_claims == []


def test_a_copy_is_not_put_into_a_guest_that_would_lose_its_state_or_get_a_twin():
    def codes(guest, manifest):
        places = Destinations.of(manifest, guest, "gpu1")
        return [finding.code for finding in misfits(manifest, guest, places, "a backup")]

    assert codes(storage(), parsed()) == []
    assert codes(storage(firmware="bios"), parsed()) == ["copy-firmware-differs"]
    assert codes(storage(disks=[{"name": "new", "size": "1Gi"}]), parsed()) == ["copy-disks-differ"]
    guest, twin = storage(), storage("twin").vm
    twin["spec"]["template"]["spec"]["domain"]["firmware"]["uuid"] = "u-1"
    guest.machines["twin"] = twin
    assert codes(guest, parsed()) == ["identity-taken"]
