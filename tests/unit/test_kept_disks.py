import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyinfra_kubevirt import Settings
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.hostplan import kept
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


@settings(derandomize=True, max_examples=50)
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
