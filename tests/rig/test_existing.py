"""A cluster that is someone else's, reached by a kubeconfig alone. The tests run in order."""

import json
import subprocess
import sys

import pytest
import yaml

from lab import xrdp
from lab.rig import Card, Rig, make_qcow2
from lab.rig.gate import gate, wait_for_watch
from lab.standin.processes import end
from tests.rig import theirs
from tests.rig.expect import lifecycle, refused, succeeded
from tests.rig.remote import Remote, inventory

SITE, STORAGE = "deploys/site.py", "deploys/s03_storage.py"
QAT = {"pciVendorSelector": "8086:6f50", "resourceName": "intel.com/qat"}
PLUGIN = """
import json, sys
open(sys.argv[2], "a").write("asked\\n")
status = {"token": sys.argv[1]}
print(json.dumps({"apiVersion": "client.authentication.k8s.io/v1", "status": status}))
"""


@pytest.fixture(scope="module")
def rig():
    with Rig({"plane": [], "gpu1": [Card()]}) as rig:
        theirs.storage(rig)
        theirs.cdi(rig)
        theirs.kubevirt(
            rig,
            "v1.9.0",
            developerConfiguration={"featureGates": ["Snapshot"]},
            permittedHostDevices={"pciHostDevices": [QAT]},
        )
        yield rig


@pytest.fixture(scope="module")
def remote(rig):
    image = make_qcow2(rig.folder / "an image é.qcow2")
    return Remote(rig, expected_gpu_pci_id="10de:1eb8", windows_vm_image_local_path=str(image))


def kubeconfig_with(rig, path, user):
    config = yaml.safe_load(rig.server.kubeconfig.read_text())
    config["users"].append({"name": "other", "user": user})
    config["contexts"].append(
        {"name": "other", "context": {"cluster": "kubernetes", "user": "other"}}
    )
    path.write_text(yaml.safe_dump(config))
    return {"kubeconfig": str(path), "kube_context": "other"}


def test_a_second_run_from_this_controller_names_the_first(rig, remote, tmp_path):
    run = rig.start("pyinfra", "-y", inventory(rig), gate(tmp_path, "unserved"))
    wait_for_watch(rig, run, "unserved")
    assert f"pid {run.pid}" in refused(remote.pyinfra(STORAGE), "host-locked")
    end(run)
    rig.api.delete("Service", "unserved", "default")
    succeeded(remote.pyinfra(STORAGE))


def test_site_uses_what_is_there_and_streams_the_image(rig, remote):
    preview, output = lifecycle(remote, SITE)
    assert "+        resourceName: nvidia.com/gpu-10de-1eb8" in preview
    for said in (
        "[host-unseen]",
        "KubeVirt is already installed",
        "fast is the default",
        "driver not checked",
    ):
        assert said in output
    assert "a guest reported 10de:1eb8" in output
    assert [host.commands() for host in rig.hosts] == [[], []]
    assert not [write for write in rig.writes() if "deployments" in write or "cdis" in write]
    assert theirs.configuration(rig)["developerConfiguration"]["featureGates"] == [
        "Snapshot",
        "HostDevices",
    ]
    assert theirs.permitted(rig)[0] == QAT
    disk = rig.volume("windows-disk", "vms")
    assert disk.is_relative_to(rig.hosts[1].root)
    image = remote.data["windows_vm_image_local_path"]
    subprocess.run(["qemu-img", "compare", "-q", "-F", "raw", image, disk], check=True)


def test_the_later_stages_work_without_ssh(rig, remote):
    stages = ("s09_metrics_server", "s13_metallb", "s10_windows_vm_runtime")
    stages += ("s11_lifecycle_validation", "s14_windows_vm_reimport")
    data = {"lifecycle_cycles": 1, "confirm_reimport": "windows", "metallb_addresses": rig.pool}
    with xrdp.serving() as port:
        rig.faults.set(rdp_backend=f"127.0.0.1:{port}")
        output = succeeded(remote.pyinfra(*(f"deploys/{name}.py" for name in stages), **data))
    assert "whose driver was not checked" in output
    assert rig.volume("windows-disk-2", "vms").exists()
    assert rig.api.get("DataVolume", "windows-disk", "vms") is None


def test_the_doctor_shows_the_hosts_links_as_not_checked(remote):
    [host] = json.loads(succeeded(remote.command("doctor", "--json")))["hosts"]
    assert {host["links"][link] for link in ("firmware", "drivers", "KVM")} == {"not checked"}
    assert host["links"]["permitted"] == "good"


def test_a_token_and_an_exec_plugin_both_log_in(rig, remote, tmp_path):
    token, asked = rig.server.token, tmp_path / "asked"
    plugin = {
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": sys.executable,
        "args": ["-c", PLUGIN, token, str(asked)],
    }
    for user in ({"token": token}, {"exec": plugin}):
        data = kubeconfig_with(rig, tmp_path / "config", user)
        assert token not in succeeded(remote.pyinfra(STORAGE, "-vvv", "--debug", **data))
    assert asked.read_text() == "asked\n"


@pytest.mark.parametrize(
    ("user", "code"),
    [
        ({"token": "wrong"}, "api-denied"),
        ({"exec": {"command": "false"}}, "credential-plugin-failed"),
        ({"client-certificate": "absent.pem"}, "kubeconfig-invalid"),
    ],
)
def test_bad_credentials_are_named(rig, remote, tmp_path, user, code):
    refused(remote.pyinfra(STORAGE, **kubeconfig_with(rig, tmp_path / "config", user)), code)


def test_what_the_nodes_have_no_room_for_is_refused_before_any_change(rig, remote):
    before = len(rig.writes())
    greedy = {"windows_vm_name": "greedy", "windows_vm_gpus": 2}
    refused(remote.pyinfra("deploys/s07_windows_vm.py", **greedy), "too-few-cards")
    [inside] = rig.api.get("Service", "kubernetes", "default")["spec"]["clusterIPs"]
    result = remote.pyinfra("deploys/s13_metallb.py", metallb_addresses=inside)
    assert "the service range" in refused(result, "pool-overlap")
    assert rig.writes()[before:] == []


def test_a_card_that_no_node_has_is_not_advertised(remote):
    result = remote.pyinfra("deploys/s06_gpu.py", expected_gpu_pci_id="10de:26b9", wait_timeout=10)
    assert "offers 0 of nvidia.com/gpu-10de-26b9" in refused(result, "not-advertised")


def test_a_reset_leaves_such_a_cluster_alone(remote):
    refused(remote.pyinfra("deploys/reset.py", confirm_reset="@local"), "cluster-not-ours")
