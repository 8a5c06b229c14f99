"""Site while an add-on is slow to come up. The tests run in order."""

import subprocess

import pytest

from lab.rig import wait_until
from lab.rig.running import finish
from tests.rig.apt_repository import bare_rig
from tests.rig.expect import refused, succeeded

SITE = "deploys/site.py"
STORAGE = ("Deployment", "local-path-provisioner", "local-path-storage")


@pytest.fixture(scope="module")
def rig():
    with bare_rig() as rig:
        yield rig


def is_up(rig):
    return rig.api.get(*STORAGE)["status"].get("readyReplicas")


def test_kubevirt_and_cdi_start_while_storage_is_not_ready(rig):
    rig.faults.set(crash_loop="local-path")
    run = rig.start("pyinfra", "-y", rig.inventory(), SITE)
    wait_until(lambda: rig.api.list("KubeVirt") and rig.api.list("CDI"), "the later add-ons")
    assert not is_up(rig)
    rig.faults.clear()
    succeeded(finish(run))


def test_the_preview_before_the_prompt_leaves_a_rollout_to_the_run(rig):
    rig.faults.set(crash_loop="local-path")
    [pod] = rig.api.list("Pod", STORAGE[2])
    rig.api.delete("Pod", pod["metadata"]["name"], STORAGE[2])
    wait_until(lambda: not is_up(rig), "the new pod")
    refused(rig.pyinfra(SITE, "--dry"), "workload-not-ready")
    refused(rig.run("pyinfra", "--json", rig.inventory(), SITE), "workload-not-ready")

    run = rig.start("pyinfra", rig.inventory(), SITE, stdin=subprocess.PIPE)
    print(file=run.stdin, flush=True)
    assert any("... waiting for" in line for line in run.stdout)
    rig.faults.clear()
    assert "Summary" in succeeded(finish(run))
