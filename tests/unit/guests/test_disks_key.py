"""The `disks` key: what it accepts, and the volumes and drives that it leads to."""

from copy import deepcopy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from pyinfra_kubevirt.cli.render_objects import own_objects
from pyinfra_kubevirt.disks import volumes
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.guests.check_further_disks import disks_are_unshared, dropped_disks
from pyinfra_kubevirt.guests.check_undeclared import undeclared_guests
from pyinfra_kubevirt.guests.vm_additions import with_additions
from pyinfra_kubevirt.objects.cluster import ClusterState
from pyinfra_kubevirt.settings import Settings
from pyinfra_kubevirt.settings.further_disks import FurtherDisk

quick = settings(derandomize=True, max_examples=200, deadline=None)
DATA = {"name": "data", "size": "500G"}
PHOTOS = {"name": "photos", "image_url": "https://example.org/p.qcow2?signature=hunter2"}
BY_HAND = {"name": "mine", "dataVolume": {"name": "windows-disk-data"}}


def configured(*disks, **data):
    base = {"expected_gpu_pci_id": "10de:26b9", "windows_vm_image_remote_path": "/srv/w.qcow2"}
    return Settings.from_data({**base, "windows_vm_disks": list(disks), **data})


def made(kind, *disks, **data):
    objects = own_objects({"gpu1": configured(*disks, **data)})
    return {each["metadata"]["name"]: each for each in objects if each["kind"] == kind}


def vm(*disks, **data):
    return made("VirtualMachine", *disks, **data)["windows"]


def spec_of(machine):
    return machine["spec"]["template"]["spec"]


@pytest.mark.parametrize(
    ("disks", "expected"),
    [
        (DATA, "expected a list such as"),
        ("data", "expected a list such as"),
        (["data"], "expected a dict such as"),
        ([{"name": "data"}], "needs a size"),
        ([{"size": "1Gi"}], "name"),
        ([DATA | {"size": 500}], "a size with its unit"),
        ([DATA | {"disk_size": "1Gi"}], "disk_size: not a key of a disk"),
        ([DATA | {"name": "My Data"}], "lower-case letters"),
        ([DATA | {"name": "a" * 17}], "at most 16"),
        ([DATA | {"name": "system"}], "disk_size gives its size"),
        ([DATA | {"name": "data-disk"}], "without the words"),
        ([DATA | {"image_sha256": "ab" * 32}], "but no image"),
        ([PHOTOS | {"image_remote_path": "/a"}], "only one of"),
        ([PHOTOS | {"image_url": "https://me:hunter2@example.org/a"}], "no user or password"),
        ([DATA, DATA], "more than one disk is named data"),
    ],
)
def test_bad_disks_are_refused_under_either_key(disks, expected):
    guest = {"name": "cad", "image_remote_path": "/a", "disks": disks}
    for data in ({"windows_vm_disks": disks}, {"guests": [guest]}):
        with pytest.raises(Refusal) as refusal:
            Settings.from_data(data)
        assert expected in str(refusal.value) and "hunter2" not in str(refusal.value)


WORDS = st.lists(st.sampled_from(["a", "b2", "2", "disk", "installer"]), min_size=1, max_size=3)


@quick
@given(WORDS.map("-".join), WORDS.map("-".join))
def test_a_volumes_name_leads_back_to_one_guest_and_one_role(guest, name):
    for other in (f"{guest}-disk", f"{guest}-disk-2", f"{guest}-installer"):
        assert volumes.further_disk_of(other) is None
    try:
        disk = FurtherDisk(name=name, size="1Gi")
    except ValidationError:
        return
    volume = volumes.further_name(guest, disk.name)
    assert volumes.further_disk_of(volume) == (guest, name)
    assert volumes.guest_of_disk(volume) is None


@pytest.mark.parametrize(("virtio", "bus"), [(None, "sata"), (True, "virtio")])
def test_a_further_disk_adds_one_drive_and_changes_nothing_else(virtio, bus):
    machine = vm(DATA, windows_vm_virtio=virtio)
    drive = spec_of(machine)["domain"]["devices"]["disks"].pop()
    assert drive == {"name": "disk-data", "disk": {"bus": bus}, "serial": "data"}
    assert spec_of(machine)["volumes"].pop()["dataVolume"] == {"name": "windows-disk-data"}
    assert machine == vm(windows_vm_virtio=virtio)


def test_render_has_each_disk_and_its_image_without_the_signature():
    found = made("DataVolume", DATA, PHOTOS, storage_class="fast")
    blank, copy = found["windows-disk-data"], found["windows-disk-photos"]
    assert (blank["spec"]["source"], volumes.size_of(blank)) == ({"blank": {}}, "500Gi")
    assert blank["spec"]["storage"]["storageClassName"] == "fast"
    golden = found[copy["spec"]["source"]["pvc"]["name"]]
    assert golden["spec"]["source"]["http"]["url"].startswith("https://example.org/p.qcow2")
    assert "hunter2" not in str(found) + repr(configured(PHOTOS))


def test_only_a_disks_image_on_the_host_can_call_for_minio():
    data = {"windows_vm_image_url": "https://example.org/a", "image_import_route": "minio"}
    data["windows_vm_image_remote_path"] = None
    assert not configured(DATA, PHOTOS, **data).uses_minio
    assert configured({"name": "old", "image_remote_path": "/a"}, **data).uses_minio


def test_a_dropped_disk_leaves_the_vm_and_one_attached_by_hand_stays():
    live = with_additions(vm(DATA), None)
    spec_of(live)["volumes"].append({"name": "data", "dataVolume": {"name": "theirs"}})
    names = [each["name"] for each in spec_of(with_additions(vm(), live))["volumes"]]
    assert names == ["system", "data"]


def test_a_dropped_disk_is_reported_unless_it_is_in_use_or_not_ours():
    (guest,), held = configured(PHOTOS).declared_guests, made("DataVolume", DATA, PHOTOS)
    (finding,) = dropped_disks(guest, held, {"windows": vm(DATA, PHOTOS)})
    assert "vms/windows-disk-data (500Gi)" in finding.problem and not finding.is_error
    other = vm()
    spec_of(other)["volumes"].append(BY_HAND)
    assert not list(dropped_disks(guest, held, {"other": other}))
    del held["windows-disk-data"]["metadata"]["labels"]
    assert not list(dropped_disks(guest, held, {}))


def test_a_disk_that_is_attached_by_hand_is_not_attached_a_second_time():
    (guest,), ours = configured(DATA).declared_guests, vm(DATA)
    assert not list(disks_are_unshared(guest, {"windows": ours}))
    edited = deepcopy(ours)
    spec_of(edited)["volumes"][-1] = BY_HAND
    for machines in ({"windows": edited}, {"other": ours}):
        assert [each.code for each in disks_are_unshared(guest, machines)] == ["disk-shared"]


def test_the_further_disks_of_an_undeclared_guest_are_listed():
    cluster = ClusterState(data_volumes=tuple(made("DataVolume", DATA).values()))
    (finding,) = undeclared_guests(cluster, [])
    assert "vms/windows-disk, vms/windows-disk-data" in finding.problem
