"""CDI's install restarts part of KubeVirt, and its operator edits its own CRD. In order."""

from lab.rig import wait_until
from lab.rig.running import finish
from lab.standin.objects import holds, name_of, uid_of
from tests.rig.expect import quiet, refused, succeeded

CDI, VALIDATION = "deploys/s05_minio_cdi.py", "deploys/s08_validation.py"


def is_available(rig):
    return holds(rig.api.get("KubeVirt", "kubevirt", "kubevirt"), "Available")


def controllers(rig):
    return rig.api.list("Pod", "kubevirt", "kubevirt.io=virt-controller")


def test_stage_05_leaves_kubevirt_ready_and_a_rerun_writes_nothing(rig):
    earlier = "deploys/s03_storage.py", "deploys/s04_kubevirt.py", "deploys/s06_gpu.py"
    succeeded(rig.pyinfra(*earlier))
    before = set(map(uid_of, controllers(rig)))
    rig.faults.set(kubevirt_restart_seconds=4)
    succeeded(rig.pyinfra(CDI))
    assert is_available(rig)
    assert len(before) == 2 and before.isdisjoint(map(uid_of, controllers(rig)))
    quiet(rig, CDI)


def test_validation_waits_for_a_restart_and_names_one_that_does_not_end(rig):
    rig.faults.set(crash_loop="virt-controller")
    for pod in controllers(rig):
        rig.api.delete("Pod", name_of(pod), "kubevirt")
    wait_until(lambda: not is_available(rig), "KubeVirt to notice")
    refused(rig.pyinfra(VALIDATION, wait_timeout=1), "kubevirt-not-ready", "workload-not-ready")

    run = rig.start("pyinfra", "-y", rig.inventory(), VALIDATION)
    assert any("waiting for the add-ons" in line for line in run.stdout)
    rig.faults.clear()
    assert "with its BARs assigned" in succeeded(finish(run))
