"""Stages 03 to 08 without a guest, in order, on one cluster."""

import json
import signal

import pytest

from lab.rig import Card, wait_until
from lab.rig.running import finish
from tests.rig.expect import quiet, refused, succeeded

STORAGE, KUBEVIRT, CDI, GPU, VALIDATION = STAGES = [
    f"deploys/{name}.py"
    for name in ("s03_storage", "s04_kubevirt", "s05_minio_cdi", "s06_gpu", "s08_validation")
]
RESOURCE = "nvidia.com/gpu-10de-1eb8"
PROOFS = "pyinfra-kubevirt"


def configuration(rig):
    return rig.api.get("KubeVirt", "kubevirt", "kubevirt")["spec"]["configuration"]


def proof_record(rig):
    record = rig.api.get("ConfigMap", "proof-gpu1", PROOFS)
    return record and json.loads(record["data"]["proof.json"])


def assert_no_proof_guest(rig):
    assert rig.api.list("VirtualMachineInstance", PROOFS) == []
    assert rig.api.list("Pod", PROOFS) == []


def test_a_stage_run_too_early_names_the_one_it_needs(rig):
    assert "s04_kubevirt.py" in refused(rig.pyinfra(GPU), "kubevirt-absent")
    assert rig.writes() == []


def test_preview_lists_the_plan_and_touches_nothing(rig):
    output = succeeded(rig.pyinfra(*STAGES, "--dry", "-y"))
    assert "create StorageClass local-path" in output
    assert "create KubeVirt kubevirt/kubevirt" in output
    assert f"resourceName: {RESOURCE}" in output
    assert "disposable guest" in output
    assert rig.writes() == []
    assert not rig.hosts[0].path("/usr/local/bin/virtctl").exists()


def test_an_image_that_cannot_be_pulled_stops_the_run_with_that_cause(rig):
    rig.faults.set(image_pull="local-path")
    output = refused(rig.pyinfra(STORAGE), "not-ready")
    assert "stopped waiting" in output
    assert "ImagePull" in output
    rig.faults.clear()
    wait_until(
        lambda: rig.api.list("Deployment", "local-path-storage")[0]["status"].get("readyReplicas"),
        "the pull",
    )


def test_install_ends_with_a_proof_and_a_summary(rig):
    output = succeeded(rig.pyinfra(*STAGES, kubevirt_feature_gates="Sidecar"))
    assert f"{RESOURCE} (1 on gpu1)" in output
    assert "a guest reported 10de:1eb8 with its BARs assigned" in output
    assert "06 GPU" in output.partition("Time in each stage")[2]
    assert proof_record(rig)["cards"].keys() == {"0000:01:00.0"}
    assert_no_proof_guest(rig)
    assert configuration(rig)["developerConfiguration"]["featureGates"] == [
        "HostDevices",
        "Sidecar",
    ]
    assert rig.hosts[0].ssh("virtctl version").returncode == 0
    annotations = rig.api.get("StorageClass", "local-path")["metadata"]["annotations"]
    assert annotations["storageclass.kubernetes.io/is-default-class"] == "true"
    quiet(rig, *STAGES, kubevirt_feature_gates="Sidecar")


def test_hand_edits_are_shown_and_mended_and_what_others_added_is_kept(rig):
    theirs = {"pciVendorSelector": "8086:6F50", "resourceName": "intel.com/qat"}
    edited = {"pciVendorSelector": "10de:1eb8", "resourceName": "example.com/edited"}
    edit = {
        "developerConfiguration": {"featureGates": ["Snapshot", "Sidecar"]},
        "permittedHostDevices": {"pciHostDevices": [theirs, edited]},
    }
    rig.api.patch("KubeVirt", "kubevirt", "kubevirt", {"spec": {"configuration": edit}})
    rig.hosts[0].write("/usr/local/bin/virtctl", "edited")

    preview = succeeded(rig.pyinfra(KUBEVIRT, GPU, VALIDATION, "--dry"))
    assert "-        resourceName: example.com/edited" in preview
    assert "+      - HostDevices" in preview
    assert "Would install" in preview

    succeeded(rig.pyinfra(KUBEVIRT, GPU))
    assert configuration(rig)["developerConfiguration"]["featureGates"] == [
        "Snapshot",
        "HostDevices",
    ]
    assert configuration(rig)["permittedHostDevices"]["pciHostDevices"] == [
        theirs,
        {"pciVendorSelector": "10de:1eb8", "resourceName": RESOURCE},
    ]


def test_a_card_off_vfio_is_refused_before_any_write(rig):
    before = len(rig.writes())
    rig.hosts[0].rebind("0000:01:00.0", "nvidia")
    try:
        refused(rig.pyinfra(GPU), "wrong-driver")
    finally:
        rig.hosts[0].rebind("0000:01:00.0", "vfio-pci")
    assert rig.writes()[before:] == []


NO_BOOT = "BdsDxe: No bootable option or device was found.\r\n"


@pytest.mark.parametrize(
    ("fault", "code", "cause"),
    [
        ({"guest_without_card": True}, "guest-without-card", "sees no 10de:1eb8"),
        ({"guest_unassigned_bar": True}, "guest-bar-unassigned", "has no address"),
        ({"launcher_without_env": True}, "launcher-without-card", "PCI_RESOURCE_NVIDIA_COM_GPU-"),
        ({"request_dropped": True}, "request-dropped", "no longer does"),
        ({"guest_silent": True}, "guest-silent", "a silent console"),
        ({"guest_console": NO_BOOT}, "guest-silent", "console: BdsDxe: No bootable option"),
        ({"launcher_unschedulable": True}, "not-ready", "Insufficient memory"),
    ],
)
def test_a_failed_proof_names_its_cause_and_leaves_nothing(rig, fault, code, cause):
    rig.api.delete("ConfigMap", "proof-gpu1", PROOFS)
    rig.faults.set(**fault)
    times_out = code in ("guest-silent", "not-ready")
    assert cause in refused(rig.pyinfra(GPU, wait_timeout=12 if times_out else 60), code)
    assert_no_proof_guest(rig)
    assert proof_record(rig) is None


def test_validation_does_not_pass_without_a_proof(rig):
    refused(rig.pyinfra(VALIDATION), "proof-missing")


def start_stalled_proof(rig, **data):
    rig.faults.set(guest_silent=True)
    run = rig.start("pyinfra", "-y", rig.inventory(**data), GPU)
    wait_until(lambda: rig.api.list("Pod", PROOFS), "the proof's launcher")
    return run


def test_ctrl_c_removes_the_proof_guest_and_exits_non_zero(rig):
    run = start_stalled_proof(rig)
    run.send_signal(signal.SIGINT)
    output = run.communicate(timeout=60)[0]
    assert run.returncode != 0
    assert "[interrupted]" in output
    assert "Traceback" not in output
    assert_no_proof_guest(rig)


def test_a_host_that_restarts_during_the_proof_is_named_as_the_cause(rig):
    run = start_stalled_proof(rig, wait_timeout=12)
    rig.hosts[0].reboot()
    assert "journalctl -k -b -1" in refused(finish(run), "host-restarted")
    assert_no_proof_guest(rig)


def test_a_second_run_names_the_first_and_cleans_up_once_that_is_killed(rig):
    run = start_stalled_proof(rig)
    assert f"pid {run.pid}" in refused(rig.pyinfra(GPU), "host-locked")
    run.kill()
    run.wait()
    rig.faults.clear()
    assert "interrupted proof" in succeeded(rig.pyinfra(GPU))
    assert_no_proof_guest(rig)
    assert proof_record(rig)


def test_another_card_under_the_same_name_restarts_the_stale_handler(rig):
    rig.hosts[0].add_card(Card("0000:03:00.0", "10de:2204"))
    for address in ("0000:03:00.0", "0000:01:00.0"):
        output = succeeded(rig.pyinfra(GPU, gpu_pci_addresses=address, gpu_resource_name=RESOURCE))
        assert output.count("Now: restart the node's virt-handler") == 1
        assert f"in place of {address}" in output
        assert proof_record(rig)["cards"].keys() == {address}
    rig.hosts[0].remove_card("0000:03:00.0")


def test_a_further_card_restarts_the_stale_handler_and_is_proven(rig):
    rig.hosts[0].add_card(Card("0000:02:00.0"))
    rig.data["gpu_pci_addresses"] = ["01:00.0", "02:00.0"]
    output = succeeded(rig.pyinfra(GPU, wait_timeout=20))
    assert "restart the node's virt-handler" in output
    assert rig.api.get("Node", "gpu1")["status"]["allocatable"][RESOURCE] == "2"
    assert proof_record(rig)["cards"].keys() == {"0000:01:00.0", "0000:02:00.0"}


def test_after_a_reboot_only_the_free_card_is_proven_again(rig):
    earlier = proof_record(rig)["cards"]
    rig.hosts[0].reboot()
    domain = {
        "memory": {"guest": "64Mi"},
        "devices": {"gpus": [{"name": "g", "deviceName": RESOURCE}]},
    }
    theirs = rig.api.create(
        {
            "apiVersion": "kubevirt.io/v1",
            "kind": "VirtualMachineInstance",
            "metadata": {"name": "theirs", "namespace": "default"},
            "spec": {"domain": domain},
        }
    )

    def running():
        vmi = rig.api.get("VirtualMachineInstance", "theirs", "default")
        return vmi.get("status", {}).get("phase") == "Running" and vmi

    wait_until(running, "the user's guest")
    output = succeeded(rig.pyinfra(GPU, VALIDATION))
    now = proof_record(rig)["cards"]
    assert sorted(now[address] == earlier[address] for address in now) == [False, True]
    assert "held by default/theirs" in output
    assert "outdated, as the host has rebooted" in output
    assert running()["metadata"]["uid"] == theirs["metadata"]["uid"]
    assert "taken by default/theirs" in quiet(rig, GPU)


def test_a_card_that_dies_in_its_reset_is_not_recorded_as_proven(rig):
    rig.api.delete("ConfigMap", "proof-gpu1", PROOFS)
    rig.faults.set(card_dead_after_reset=True)
    refused(rig.pyinfra(GPU), "card-dead")
    assert proof_record(rig) is None
