"""A guest gains, grows and loses disks. The tests run in order."""

import json
import os
import re
import subprocess

import pytest

from lab.rig import make_qcow2, wait_until
from tests.rig.expect import command, quiet, refused, succeeded

IMPORT, GUESTS = "deploys/s05_minio_cdi.py", "deploys/s07_windows_vm.py"
REIMPORT = "deploys/s14_windows_vm_reimport.py"
SYSTEM, DATA, PHOTOS = "windows-disk", "windows-disk-data", "windows-disk-photos"
MIB = 1 << 20


def declare(rig, *, system=None, data="32Mi", photos=True):
    disks = [{"name": "data", "size": data}] * bool(data)
    disks += [{"name": "photos", "image_remote_path": "/srv/photos.qcow2"}] * photos
    rig.data.update(windows_vm_disk_size=system, windows_vm_disks=disks)


def running(rig):
    """The uid of the instance, if it runs."""
    vmi = rig.api.get("VirtualMachineInstance", "windows", "vms") or {}
    return vmi.get("status", {}).get("phase") == "Running" and vmi["metadata"]["uid"]


def attached(rig):
    spec = rig.api.get("VirtualMachine", "windows", "vms")["spec"]["template"]["spec"]
    return [volume["dataVolume"]["name"] for volume in spec["volumes"]]


def mebibytes(rig, disk):
    return rig.volume(disk, "vms").stat().st_size / MIB


def mark(rig, disk):
    """Stands for what a guest writes to its disk."""
    with rig.volume(disk, "vms").open("r+b") as file:
        file.seek(16 * MIB)
        file.write(disk.encode())


def is_marked(rig, disk):
    return rig.volume(disk, "vms").read_bytes()[16 * MIB :].startswith(disk.encode())


def refused_untouched(rig, *codes, **data):
    before = len(rig.writes()), running(rig), mebibytes(rig, SYSTEM), mebibytes(rig, DATA)
    output = refused(rig.pyinfra(GUESTS, **data), *codes)
    assert (len(rig.writes()), running(rig), mebibytes(rig, SYSTEM), mebibytes(rig, DATA)) == before
    return output


@pytest.fixture(scope="module", autouse=True)
def _guest(rig):
    make_qcow2(rig.hosts[0].path("/srv/win.qcow2"))
    # It could not boot under the guest's firmware, which does not matter for a further disk.
    make_qcow2(rig.hosts[0].path("/srv/photos.qcow2"), "bios", 48)
    rig.data.update(windows_vm_image_remote_path="/srv/win.qcow2", windows_vm_gpus=0)
    stages = ("deploys/s03_storage.py", "deploys/s04_kubevirt.py", IMPORT, GUESTS)
    succeeded(rig.pyinfra(*stages))


def test_disks_that_cannot_be_made_are_refused_before_the_import(rig):
    disks = [
        {"name": "vast", "size": "900Ti"},
        {"name": "tight", "size": "8Mi", "image_remote_path": "/srv/photos.qcow2"},
        {"name": "lost", "image_remote_path": "/srv/absent.qcow2"},
    ]
    before = len(rig.writes())
    result = rig.pyinfra(IMPORT, windows_vm_disks=disks)
    refused(result, "disk-short", "disk-too-small", "image-missing")
    assert rig.writes()[before:] == []


def test_a_running_guest_gains_a_blank_disk_and_one_from_an_image(rig):
    uid = running(rig)
    declare(rig)
    assert "warning [restart-required]" in succeeded(rig.pyinfra(IMPORT, GUESTS))
    assert (attached(rig), running(rig)) == ([SYSTEM, DATA, PHOTOS], uid)
    assert rig.volume(DATA, "vms").read_bytes() == bytes(32 * MIB)
    image = rig.hosts[0].path("/srv/photos.qcow2")
    subprocess.run(["qemu-img", "compare", image, rig.volume(PHOTOS, "vms")], check=True)
    image.unlink()
    for disk in attached(rig):
        mark(rig, disk)


def test_a_smaller_size_and_growth_without_consent_are_refused_together(rig):
    declare(rig, system="96Mi", data="24Mi")
    output = refused_untouched(rig, "disk-would-shrink", "disk-in-use")
    assert "Set the size to 32Mi" in output


def test_growth_needs_room(rig):
    declare(rig, data="900Ti")
    assert "growth" in refused_untouched(rig, "disk-short", allow_guest_shutdown=True)


def test_a_disk_in_no_folder_of_this_host_is_refused_by_name(rig):
    declare(rig, data="40Mi")
    output = refused_untouched(rig, "disk-size-fixed", node_name="other")
    assert f"vms/{DATA}" in output and "StorageClass local-path" in output


def test_a_disk_of_an_earlier_release_never_stops_the_run_or_its_guest(rig):
    def follows(value):
        notes = {"annotations": {"pyinfra-kubevirt/follows-size": value}}
        rig.api.patch("DataVolume", SYSTEM, "vms", {"metadata": notes})

    follows(None)
    uid = running(rig)
    for size, code in (("96Mi", "disk-in-use"), ("32Mi", "disk-would-shrink")):
        declare(rig, system=size)
        assert f"warning [{code}]" in succeeded(rig.pyinfra(GUESTS, allow_guest_shutdown=True))
        assert (running(rig), mebibytes(rig, SYSTEM)) == (uid, 64)
    follows("true")


def test_with_consent_both_disks_grow_in_one_restart_and_nothing_is_imported(rig):
    declare(rig, system="96Mi", data="40Mi")
    uid, used, before = running(rig), rig.volume(DATA, "vms").stat().st_blocks, len(rig.writes())
    preview = succeeded(rig.pyinfra(GUESTS, "--dry", allow_guest_shutdown=True))
    assert f"Would shut down guest windows, grow DataVolume vms/{SYSTEM} from 64Mi to 96" in preview
    assert (rig.writes()[before:], mebibytes(rig, SYSTEM)) == ([], 64)

    rig.data.update(windows_vm_memory="3Gi")
    output = succeeded(rig.pyinfra(IMPORT, GUESTS, allow_guest_shutdown=True))
    domain = rig.api.get("VirtualMachineInstance", "windows", "vms")["spec"]["domain"]
    assert domain["memory"]["guest"] == "3Gi"
    assert "warning [" not in output and "Now: import" not in output
    assert sum("virtualmachines/stop" in each for each in rig.writes()[before:]) == 1
    assert running(rig) not in (False, uid)
    assert (mebibytes(rig, SYSTEM), mebibytes(rig, DATA)) == (96, 40)
    assert is_marked(rig, SYSTEM) and is_marked(rig, DATA)
    assert rig.volume(DATA, "vms").stat().st_blocks == used
    assert "warning [" not in quiet(rig, IMPORT, GUESTS)


def test_status_gives_the_grown_sizes(rig):
    (cluster,) = json.loads(command(rig, "status", rig.inventory(), "--json").stdout)["clusters"]
    sizes = {disk["name"]: disk["bytes"] for disk in cluster["guests"][0]["disks"]}
    assert list(sizes) == [SYSTEM, DATA, PHOTOS]
    assert (sizes[SYSTEM], sizes[DATA]) == (96 * MIB, 40 * MIB)


def test_a_run_killed_after_the_stop_is_finished_by_the_next(rig):
    declare(rig, system="96Mi", data="48Mi")
    rig.faults.set(guest_ignores_shutdown=600)  # This holds the run there until it is killed.
    before = len(rig.writes())
    run = rig.start("pyinfra", "-y", rig.inventory(allow_guest_shutdown=True), GUESTS)
    wait_until(lambda: "virtualmachines/stop" in str(rig.writes()[before:]), "the stop")
    run.kill()
    run.communicate()
    rig.faults.clear()
    wait_until(lambda: not running(rig), "the guest to stop")
    succeeded(rig.pyinfra(GUESTS))
    assert running(rig) and mebibytes(rig, DATA) == 48 and is_marked(rig, DATA)


def test_a_failure_to_grow_leaves_the_guest_running(rig):
    declare(rig, system="96Mi", data="56Mi")
    failing = rig.hosts[0].path("/usr/local/sbin/truncate")
    failing.write_text("#!/bin/sh\necho 'truncate: File too large' >&2; exit 1\n")
    failing.chmod(0o755)
    try:
        result = rig.pyinfra(GUESTS, allow_guest_shutdown=True)
    finally:
        failing.unlink()
    assert "File too large" in refused(result, "command-failed")
    wait_until(lambda: running(rig), "the guest to be back")
    assert mebibytes(rig, DATA) == 48


def test_a_file_that_grew_before_its_note_was_written_needs_no_shutdown(rig):
    os.truncate(rig.volume(DATA, "vms"), 56 * MIB)
    uid = running(rig)
    assert f"note that DataVolume vms/{DATA} has 56Mi" in succeeded(rig.pyinfra(GUESTS))
    assert running(rig) == uid


def test_a_dropped_disk_is_detached_and_kept_and_a_stopped_guest_grows_unasked(rig):
    declare(rig, system="104Mi", data=None)
    output = succeeded(rig.pyinfra(GUESTS, windows_vm_state="stopped"))
    assert "warning [disk-detached]" in output and f"vms/{DATA} (56Mi)" in output
    assert attached(rig) == [SYSTEM, PHOTOS] and is_marked(rig, DATA)
    assert mebibytes(rig, SYSTEM) == 104 and not running(rig)


def test_a_disk_comes_back_with_its_data_and_stage_14_rebuilds_only_the_system_disk(rig):
    declare(rig, system="104Mi", data="56Mi")
    output = succeeded(rig.pyinfra(GUESTS, REIMPORT, confirm_reimport="windows"))
    assert "warning [" not in output
    assert attached(rig) == [f"{SYSTEM}-2", PHOTOS, DATA]
    assert is_marked(rig, DATA) and is_marked(rig, PHOTOS)
    assert (mebibytes(rig, f"{SYSTEM}-2"), mebibytes(rig, DATA)) == (104, 56)


def test_the_summary_gives_the_way_to_a_guest_that_has_no_address(rig):
    summary = succeeded(rig.pyinfra(GUESTS, windows_vm_expose="none")).partition("Summary")[2]
    assert re.search(r"windows \(\w+\): pyinfra-kubevirt guest connect /\S+ windows --rdp", summary)
