import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyinfra_kubevirt import Settings
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.hostplan import kept
from pyinfra_kubevirt.hostplan.belongings import Belongings
from pyinfra_kubevirt.hostplan.files import File

SETTINGS = Settings(windows_vm_image_remote_path="/a.qcow2")
FOLDERS = {
    "pvc-1a_vms_windows-disk-2": 1 << 30,
    "pvc-2b_vms_persistent-state-for-windows-x7k2p": 0,
    "pvc-3c_vms_windows-disk": 0,
    "pvc-4d_vms_windows-disk-scratch": 5,
    "pvc-5e_other_windows-disk": 5,
    "pvc-6f_vms_database": 5,
}


def disks():
    return list(kept.in_folders(FOLDERS, SETTINGS, "old"))


def test_only_the_guests_own_folders_count_and_not_an_empty_disk():
    disk, state = disks()
    assert (disk.name, disk.size) == ("windows-disk-2", "1Gi")
    assert disk.folder == "/opt/local-path-provisioner/pvc-1a_vms_windows-disk-2"
    assert state.claim()["metadata"]["labels"] == {"persistent-state-for": "windows"}
    assert state.data_volume("old") is None


def test_a_volume_follows_a_renamed_node_and_is_retained_until_bound():
    spec = disks()[0].volume("new")["spec"]
    assert spec["persistentVolumeReclaimPolicy"] == "Retain"
    assert "'new'" in str(spec["nodeAffinity"]) and "'old'" not in str(spec["nodeAffinity"])


def test_a_folder_that_was_not_made_for_the_volume_is_never_one_to_delete():
    disk = disks()[0]
    disk.volume_spec["hostPath"]["path"] = "/srv"
    assert disk.folder is None


def test_the_record_reads_back():
    assert kept.parse(kept.dump(disks())) == disks()


@settings(derandomize=True, deadline=None, max_examples=50)
@given(
    st.one_of(
        st.binary(),
        st.just(b'{"format": 2, "disks": []}'),
        st.just(b'{"format": 1, "disks": [{}]}'),
    )
)
def test_a_damaged_or_newer_record_is_refused(content):
    with pytest.raises(Refusal, match="record-unreadable"):
        kept.parse(File(content))


def pair(number, earlier=()):
    folders = {
        f"pvc-d{number}_vms_windows-disk": 1 << 30,
        f"pvc-s{number}_vms_persistent-state-for-windows-x{number}": 0,
    }
    return kept.unrecorded(list(earlier), list(kept.in_folders(folders, SETTINGS, "old")))


def test_a_state_is_attached_only_with_its_own_disk_and_never_beside_another():
    (disk, state), (new_disk, new_state) = pair(1), pair(2)
    assert kept.attachable([disk, state, new_disk, new_state], []) == [new_disk, new_state]
    assert kept.attachable([disk, state, new_state], []) == [disk, state]
    assert kept.attachable([disk, state], [new_disk.claim()]) == []
    assert kept.attachable([disk, state], [new_state.claim()]) == [disk]
    assert kept.attachable([state], [disk.claim(), state.claim()]) == [state]


def test_a_claim_that_is_being_deleted_is_not_taken_for_the_disk():
    disk, _ = pair(1)
    claim = disk.claim()
    claim["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    assert kept.attachable([disk], [claim]) == []


def belongings(node, phase="Succeeded", *, is_worker=True):
    """A guest's disk and state on the node `old`, with no VirtualMachine."""
    disk, state = pair(1)
    return Belongings(
        node=node,
        is_worker=is_worker,
        nodes=[{"apiVersion": "v1", "kind": "Node", "metadata": {"name": node}}],
        volumes=[disk.volume("old"), state.volume("old")],
        claims=[disk.claim(), state.claim()],
        data_volumes=[disk.data_volume("old") | {"status": {"phase": phase}}],
        machines=[],
    )


def test_a_state_is_kept_with_its_disk_though_the_guest_is_gone():
    assert [disk.volume_name for disk in belongings("old").disks] == ["pvc-d1", "pvc-s1"]
    assert belongings("old").half_made == []


def test_half_an_import_is_not_kept_and_its_data_is_not_deleted_either():
    found = belongings("old", "ImportInProgress")
    assert [disk.volume_name for disk in found.disks] == ["pvc-s1"]
    assert (found.half_made, found.at_stake) == (found.data_volumes, found.volumes)


def test_the_folders_of_a_node_that_is_gone_are_not_the_control_planes():
    found = belongings("plane", is_worker=False)
    assert found.disks == found.half_made == found.at_stake == []
