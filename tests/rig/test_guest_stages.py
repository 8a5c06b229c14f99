"""Stages 07, 10, 11 and 14 through the real pyinfra command, on one cluster and in order."""

import os
import re
import signal
import subprocess

import pytest

from lab import xrdp
from lab.rig import make_qcow2, wait_until
from lab.standin.virt_handler import SCHEDULABLE
from pyinfra_kubevirt.disks.kept import STORED_SERIAL
from tests.rig.expect import quiet, refused, succeeded
from tests.rig.site import BEFORE_REBOOT

IMPORT, GUESTS = "deploys/s05_minio_cdi.py", "deploys/s07_windows_vm.py"
RUNTIME, CYCLES = "deploys/s10_windows_vm_runtime.py", "deploys/s11_lifecycle_validation.py"
REIMPORT = "deploys/s14_windows_vm_reimport.py"
CARD = "0000:01:00.0"
EARLIER_SERIAL = "0f0e0d0c-1111-4222-8333-444455556666"
ISO = (bytes(0x8000) + b"\x01CD001").ljust(2**16, b"\0")


def instance(rig):
    return rig.api.get("VirtualMachineInstance", "windows", "vms")


def running(rig):
    """The uid of the instance, if it runs."""
    vmi = instance(rig) or {}
    return vmi.get("status", {}).get("phase") == "Running" and vmi["metadata"]["uid"]


def power(rig, action):
    root = "/apis/subresources.kubevirt.io/v1/namespaces/vms/virtualmachines"
    rig.api.request("PUT", f"{root}/windows/{action}", {})
    wait_until(lambda: running(rig) if action == "start" else not instance(rig), action)


def disks(rig):
    names = (each["metadata"]["name"] for each in rig.api.list("DataVolume", "vms"))
    return [name for name in names if name.startswith("windows-")]


def machine(rig):
    return rig.api.get("VirtualMachine", "windows", "vms")


def firmware(rig):
    return machine(rig)["spec"]["template"]["spec"]["domain"]["firmware"]


def written(rig, disk, text=None):
    """Stands for what a guest writes to its disk."""
    with rig.volume(disk, "vms").open("r+b") as file:
        file.seek(2**24)
        return file.write(text) if text else file.read(6)


def kill_at(rig, write, stage, **data):
    before = len(rig.writes())
    run = rig.start("pyinfra", "-y", rig.inventory(**data), stage)
    wait_until(lambda: any(write in each for each in rig.writes()[before:]), write)
    os.kill(run.pid, signal.SIGKILL)
    run.communicate()


@pytest.fixture(scope="module", autouse=True)
def stack(rig):
    make_qcow2(rig.hosts[0].path("/srv/win.qcow2"))
    stages = ("s03_storage", "s04_kubevirt", "s06_gpu")
    succeeded(rig.pyinfra(*(f"deploys/{each}.py" for each in stages)))
    rig.data.update(
        windows_vm_image_remote_path="/srv/win.qcow2",
        windows_vm_timezone="Romance Standard Time",
        windows_vm_sysprep="<unattend>hunter2</unattend>",
        guest_boot_timeout=0,
    )


def test_a_preview_shows_the_guest_without_its_secrets(rig):
    before = len(rig.writes())
    output = succeeded(rig.pyinfra(IMPORT, GUESTS, "--dry", "-vvv"))
    assert "Would import /srv/win.qcow2" in output
    assert "timezone: Europe/Paris" in output
    assert "hunter2" not in output
    assert "aHVudGVy" not in output and "1bnRlcj" not in output and "odW50ZXI" not in output
    assert rig.writes()[before:] == []


def test_stage_10_needs_a_guest_in_the_settings_and_in_the_cluster(rig):
    refused(rig.pyinfra(RUNTIME), "guest-absent")
    unset = {key: None for key in rig.data if key.startswith("windows_vm_")}
    refused(rig.pyinfra(RUNTIME, **unset), "no-guest")


def test_a_guest_that_cannot_be_scheduled_is_reported_with_the_cause(rig):
    rig.faults.set(launcher_unschedulable=True)
    succeeded(rig.pyinfra(IMPORT))
    assert "Insufficient memory" in refused(
        rig.pyinfra(GUESTS, wait_timeout=8), "guest-not-started"
    )
    rig.faults.clear()
    power(rig, "stop")
    power(rig, "start")


def test_the_guest_has_a_disk_of_its_own_and_a_rerun_is_quiet(rig):
    image, disk = rig.hosts[0].path("/srv/win.qcow2"), rig.volume("windows-disk", "vms")
    subprocess.run(["qemu-img", "compare", "-F", "raw", image, disk], check=True)
    assert "ownerReferences" not in rig.api.get("DataVolume", "windows-disk", "vms")["metadata"]
    written(rig, "windows-disk", b"my CAD")
    port = rig.api.get("Service", "windows-rdp", "vms")["spec"]["ports"][0]["nodePort"]
    assert f"RDP {rig.hosts[0].address}:{port}" in quiet(rig, IMPORT, GUESTS)


def test_the_serial_can_be_read_from_etcds_file_as_a_reset_would(rig):
    database = rig.server.folder / "etcd/member/snap/db"
    found = subprocess.check_output(["grep", "-aoE", STORED_SERIAL, database], text=True)
    assert set(re.findall(STORED_SERIAL, found)) == {
        (firmware(rig)["serial"], firmware(rig)["uuid"])
    }


def test_changes_that_only_a_first_boot_reads_are_named_and_ask_for_no_restart(rig):
    before = machine(rig)["spec"]
    rig.data.update(windows_vm_sysprep="<unattend>hunter3</unattend>")
    output = succeeded(rig.pyinfra(GUESTS, windows_vm_secure_boot=False))
    assert "warning [first-boot-only] guest windows keeps Secure Boot on" in output
    assert "warning [first-boot-only] the sysprep of guest windows has changed" in output
    assert "restart-required" not in output and "hunter" not in output
    assert machine(rig)["spec"] == before
    assert re.search(r"Guest +windows \(Running\): RDP ", output.partition("Summary")[2])


def test_a_guest_that_fits_the_host_but_not_beside_its_pods_imports_nothing(rig):
    before = len(rig.writes())
    guest = {"name": "big", "image_remote_path": "/srv/win.qcow2", "disk_size": "1Gi"}
    result = rig.pyinfra(IMPORT, guests=[guest | {"gpus": 0, "memory": "51Gi", "cpus": 155}])
    assert "other pods request" in refused(result, "memory-short", "cpu-short")
    assert rig.writes()[before:] == []


def test_stage_07_refuses_a_card_that_left_vfio_and_stage_10_sees_it_too(rig):
    rig.hosts[0].rebind(CARD, "nvidia")
    try:
        refused(rig.pyinfra(GUESTS), "wrong-driver")
        rig.faults.set(guest_timezone="Pacific Standard Time, -28800")
        result = rig.pyinfra(RUNTIME)
    finally:
        rig.hosts[0].rebind(CARD, "vfio-pci")
    # The port is open, but nothing behind it speaks RDP.
    refused(result, "guest-card-unbound", "timezone-mismatch", "guest-unreachable")


def test_stage_10_negotiates_with_a_real_server_and_says_what_it_could_not_check(rig):
    before = len(rig.writes())
    with xrdp.serving() as port:
        rig.faults.set(rdp_backend=f"127.0.0.1:{port}")
        output = succeeded(rig.pyinfra(RUNTIME, "--dry"))
        assert all(seen in output for seen in (CARD, "timezone is the RTC's", "answers, with TLS"))
        rig.faults.set(no_agent=True)
        wait_until(lambda: "AgentConnected" not in str(instance(rig)), "the agent to go")
        assert "unchecked [agent-absent]" in succeeded(rig.pyinfra(RUNTIME))
    assert [each for each in rig.writes()[before:] if "pods/exec" not in each] == []


def test_stage_10_does_not_judge_a_guest_by_another_nodes_cards(rig):
    rig.hosts[0].rebind(CARD, "nvidia")
    try:
        result = rig.pyinfra(RUNTIME, node_name="other", node_public_address=rig.hosts[0].address)
    finally:
        rig.hosts[0].rebind(CARD, "vfio-pci")
    assert "unchecked [cards-unseen]" in result.output
    refused(result, "guest-unreachable")


def test_a_changed_guest_is_not_restarted_and_its_node_port_is_closed(rig):
    uid = running(rig)
    refused(rig.pyinfra(GUESTS, metallb_addresses=rig.pool), "pool-absent")
    rig.data.update(
        windows_vm_cpus=6, metallb_addresses=rig.pool, windows_vm_source_ranges="192.0.2.0/24"
    )
    output = succeeded(rig.pyinfra("deploys/s13_metallb.py", GUESTS))
    assert "warning [restart-required]" in output
    assert f"RDP {rig.pool.partition('-')[0]}:3389" in output
    assert "nodePort" not in rig.api.get("Service", "windows-rdp", "vms")["spec"]["ports"][0]
    assert running(rig) == uid


def test_stages_11_and_14_do_nothing_unless_told(rig):
    before = len(rig.writes())
    refused(rig.pyinfra(CYCLES), "cycles-not-set")
    refused(rig.pyinfra(REIMPORT, confirm_reimport="window"), "reimport-not-confirmed")
    told = {"lifecycle_cycles": 2, "confirm_reimport": "windows"}
    output = succeeded(rig.pyinfra(CYCLES, REIMPORT, "--dry", **told))
    assert "Would stop and start windows 2 times" in output
    assert "DELETE DataVolume vms/windows-disk" in output
    assert rig.writes()[before:] == []


def test_a_stopped_guest_stays_stopped_through_reruns_and_cycles(rig):
    power(rig, "stop")
    assert "RestartRequired" in str(machine(rig)["status"])
    # From here on, it is a guest whose serial KubeVirt made up.
    domain = {"domain": {"firmware": {"serial": EARLIER_SERIAL}}}
    rig.api.patch("VirtualMachine", "windows", "vms", {"spec": {"template": {"spec": domain}}})
    output = succeeded(rig.pyinfra(GUESTS, CYCLES, windows_vm_cpus=8, lifecycle_cycles=1))
    assert "is stopped, and stays so" in output
    assert "restart-required" not in output
    assert re.search(rf"\n +1( +[\d.]+ s){{3}} +{CARD}", output)
    assert instance(rig) is None
    refused(rig.pyinfra(RUNTIME), "guest-not-running")
    rig.faults.set(no_agent=True)
    kill_at(rig, "virtualmachines/start", CYCLES, lifecycle_cycles=1, guest_boot_timeout=600)
    rig.faults.clear()
    wait_until(lambda: running(rig), "the guest that the killed run started")
    assert "leave windows stopped" in succeeded(rig.pyinfra(CYCLES, lifecycle_cycles=1))
    assert instance(rig) is None
    power(rig, "start")


def test_stage_11_owes_a_start_only_around_each_stop_and_wants_to_see_how_it_ended(rig):
    before = len(rig.writes())
    succeeded(rig.pyinfra(CYCLES, lifecycle_cycles=2))
    steps = [each.split()[1] for each in rig.writes()[before:] if "virtualmachines" in each]
    cycle = [f"virtualmachines{each}" for each in ("", "/stop", "/start", "")]
    assert steps == cycle * 2
    rig.faults.set(guest_vanishes=True, stop_conflicts=True)
    refused(rig.pyinfra(CYCLES, lifecycle_cycles=1), "shutdown-unconfirmed")
    wait_until(lambda: running(rig), "the guest to be back, as it was found")


def test_stage_11_sees_a_kill_a_dead_card_and_a_card_that_is_not_released(rig):
    host = rig.hosts[0]
    device = host.path(f"/sys/bus/pci/devices/{CARD}")
    config, holder = (device / "config").read_bytes(), host.path("/proc/4242/fd/9")
    holder.parent.mkdir(parents=True)
    holder.symlink_to(f"/dev/vfio/{(device / 'iommu_group').resolve().name}")
    rig.faults.set(guest_ignores_shutdown=0.5, card_dead_after_reset=True)
    try:
        result = rig.pyinfra(CYCLES, lifecycle_cycles=1)
    finally:
        rig.faults.clear()
        holder.unlink()
        (device / "config").write_bytes(config)
    refused(result, "shutdown-forced", "card-lost-in-reset", "card-not-released")
    wait_until(lambda: running(rig), "the guest to be back, as it was found")


def test_stage_11_sees_a_card_that_does_not_come_back_to_the_guest(rig):
    rig.faults.set(launcher_without_env=True)
    refused(rig.pyinfra(CYCLES, lifecycle_cycles=1), "guest-without-card")


def test_stage_14_leaves_alone_what_has_the_new_disks_name(rig):
    size = {"requests": {"storage": "1Mi"}}
    claim = {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": "windows-disk-2", "namespace": "vms"},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": size},
    }
    rig.api.create(claim)
    before = len(rig.writes())
    result = rig.pyinfra(REIMPORT, confirm_reimport="windows")
    rig.api.delete("PersistentVolumeClaim", "windows-disk-2", "vms")
    assert "is not ours" in refused(result, "disk-name-taken")
    assert rig.writes()[before:] == []


def test_a_failed_reimport_loses_nothing(rig):
    uid = running(rig)
    make_qcow2(rig.hosts[0].path("/srv/win.qcow2"))
    rig.faults.set(disk_full=True)
    refused(rig.pyinfra(REIMPORT, confirm_reimport="windows"), "upload-failed")
    assert (running(rig), written(rig, "windows-disk")) == (uid, b"my CAD")


def test_a_reimport_killed_after_the_stop_keeps_the_old_disk_and_the_guest(rig):
    rig.faults.set(guest_ignores_shutdown=2)
    kill_at(rig, "virtualmachines/stop", REIMPORT, confirm_reimport="windows")
    output = succeeded(rig.pyinfra(GUESTS))
    assert "left off by an interrupted run" in output
    assert "warning [disk-from-other-image]" in output
    assert disks(rig) == ["windows-disk", "windows-disk-2"]
    assert instance(rig)["spec"]["volumes"][0]["dataVolume"]["name"] == "windows-disk"
    assert running(rig) and written(rig, "windows-disk") == b"my CAD"


def test_a_reimport_killed_after_the_swap_is_finished_and_not_repeated(rig):
    # The finalizer holds the run at this step until it is killed.
    old = ("DataVolume", "windows-disk", "vms")
    rig.api.patch(*old, {"metadata": {"finalizers": ["example.com/held"]}})
    kill_at(rig, "delete datavolumes vms/windows-disk", REIMPORT, confirm_reimport="windows")
    rig.api.patch(*old, {"metadata": {"finalizers": None}})
    assert "finish rebuilding" in succeeded(rig.pyinfra(REIMPORT, confirm_reimport="windows"))
    assert disks(rig) == ["windows-disk-2"]
    image, disk = rig.hosts[0].path("/srv/win.qcow2"), rig.volume("windows-disk-2", "vms")
    subprocess.run(["qemu-img", "compare", "-F", "raw", image, disk], check=True)
    assert running(rig)


def test_later_runs_keep_the_new_disk_even_without_the_vm(rig):
    written(rig, "windows-disk-2", b"my new")
    rig.api.delete("VirtualMachine", "windows", "vms")
    wait_until(lambda: not rig.api.get("VirtualMachine", "windows", "vms"), "the VM to go")
    assert "warning [" not in succeeded(rig.pyinfra(IMPORT, GUESTS))
    assert disks(rig) == ["windows-disk-2"]
    assert running(rig) and written(rig, "windows-disk-2") == b"my new"
    assert firmware(rig)["serial"] == EARLIER_SERIAL


def test_failed_starts_count_only_while_they_grow_and_do_not_hide_a_stop(rig):
    rig.faults.set(guest_fails_to_start=True)
    result = rig.pyinfra(REIMPORT, confirm_reimport="windows")
    assert "times in a row" in refused(result, "guest-not-started")
    assert "replaced-disk" not in str(machine(rig)["metadata"].get("annotations"))

    def failures():
        return machine(rig)["status"]["startFailure"]["consecutiveFailCount"]

    # In two steps, or a launcher that was made just before could still start.
    rig.faults.set(launcher_unschedulable=True)
    before = failures()
    wait_until(lambda: failures() > before + 1, "an attempt that was made since")
    rig.faults.set(guest_fails_to_start=False)
    wait_until(lambda: "Unschedulable" in str(instance(rig)), "the next attempt")
    assert "times in a row" not in refused(rig.pyinfra(GUESTS, wait_timeout=2), "guest-not-started")

    power(rig, "stop")
    wait_until(lambda: machine(rig)["status"]["printableStatus"] == "CrashLoopBackOff", "its name")
    assert "is stopped, and stays so" in succeeded(rig.pyinfra(GUESTS))
    rig.faults.clear()
    power(rig, "start")
    wait_until(lambda: "startFailure" not in machine(rig)["status"], "the count to be cleared")


def test_an_image_that_is_gone_is_only_a_warning_for_a_guest_that_has_its_disk(rig):
    output = succeeded(rig.pyinfra(IMPORT, windows_vm_image_remote_path="/srv/gone.qcow2"))
    assert "warning [image-gone]" in output


def test_an_install_cd_and_a_linux_guest_join_without_disturbing_the_first(rig):
    uid = running(rig)
    rig.hosts[0].path("/srv/setup.iso").write_bytes(ISO)
    guests = [
        {"name": "fresh", "image_remote_path": "/srv/setup.iso", "disk_size": "32Mi"},
        {"name": "linux", "image_remote_path": "/srv/win.qcow2", "os": "linux"},
    ]
    guests = [each | {"gpus": 0, "memory": "1Gi", "expose": "node-port"} for each in guests]
    guests[1]["cloud_init"] = "#cloud-config"
    refused(rig.pyinfra(GUESTS, guests=guests), "golden-image-absent")
    output = succeeded(rig.pyinfra(IMPORT, GUESTS, guests=guests))
    assert "Guest fresh runs: RDP" in output and "Guest linux runs: SSH" in output
    assert rig.volume("fresh-installer", "vms").read_bytes()[: len(ISO)] == ISO
    assert not any(rig.volume("fresh-disk", "vms").read_bytes()[: len(ISO)])
    assert running(rig) == uid
    refused(rig.pyinfra(REIMPORT, guests=guests, confirm_reimport="fresh"), "no-golden-disk")


def test_a_disk_or_a_name_that_another_vm_has_is_left_alone(rig):
    volumes = rig.api.get("VirtualMachine", "linux", "vms")["spec"]["template"]["spec"]["volumes"]
    volumes[0]["dataVolume"]["name"] = "windows-disk-3"
    patch = {"spec": {"runStrategy": "Halted", "template": {"spec": {"volumes": volumes}}}}
    rig.api.patch("VirtualMachine", "linux", "vms", patch)
    before = len(rig.writes())
    refused(rig.pyinfra(REIMPORT, confirm_reimport="windows"), "disk-shared")
    refused(rig.pyinfra(GUESTS, windows_vm_name="linux"), "guest-name-taken")
    assert rig.writes()[before:] == []
    rig.api.patch("VirtualMachine", "fresh", "vms", {"spec": {"runStrategy": "Halted"}})
    wait_until(
        lambda: len(rig.api.list("VirtualMachineInstance", "vms")) == 1, "the others to stop"
    )


def restart_virt_handler(rig):
    """It sends a heartbeat as it starts, and the next a minute later."""
    unschedulable = {"metadata": {"labels": {SCHEDULABLE: "false"}}}
    rig.api.patch("Node", "gpu1", None, unschedulable)
    for pod in rig.api.list("Pod", "kubevirt", "kubevirt.io=virt-handler"):
        rig.api.delete("Pod", pod["metadata"]["name"], "kubevirt")
    wait_until(
        lambda: rig.api.get("Node", "gpu1")["metadata"]["labels"][SCHEDULABLE] == "true",
        "a heartbeat",
    )


def test_guests_shut_down_for_a_reboot_come_back_with_no_run(rig, tmp_path):
    restart_virt_handler(rig)  # so that no heartbeat falls between the run and the reboot
    uid = running(rig)
    (tmp_path / "before_reboot.py").write_text(BEFORE_REBOOT)
    before = len(rig.writes())
    output = succeeded(rig.pyinfra(tmp_path / "before_reboot.py"))
    steps = [each.split()[1] for each in rig.writes()[before:]]
    assert steps[1:4] == ["virtualmachines/stop", "nodes", "virtualmachines/start"]
    assert "vms/windows" in output and "warning [" not in output
    rig.hosts[0].reboot()
    restart_virt_handler(rig)
    assert wait_until(lambda: running(rig), "the guest to come back") != uid


def test_a_reboot_is_refused_for_a_guest_that_has_no_vm_or_does_not_stop(rig, tmp_path):
    (tmp_path / "before_reboot.py").write_text(BEFORE_REBOOT)
    power(rig, "stop")
    spec = {
        "domain": {"memory": {"guest": "64Mi"}, "devices": {}},
        "terminationGracePeriodSeconds": 1,
    }
    names = {"name": "windows", "namespace": "default"}
    kind = {"apiVersion": "kubevirt.io/v1", "kind": "VirtualMachineInstance"}
    rig.api.create(kind | {"metadata": names | {"finalizers": ["example.com/held"]}, "spec": spec})
    wait_until(
        lambda: rig.api.get(kind["kind"], *names.values()).get("status", {}).get("nodeName"),
        "the instance",
    )
    refused(rig.pyinfra(tmp_path / "before_reboot.py"), "guest-unmanaged")
    vm = {"runStrategy": "Manual", "template": {"spec": spec}}
    rig.api.create(kind | {"kind": "VirtualMachine", "metadata": names, "spec": vm})
    refused(rig.pyinfra(tmp_path / "before_reboot.py", wait_timeout=2), "guest-not-stopped")
