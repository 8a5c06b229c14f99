"""Site and reset, killed at every change, end where an undisturbed run does."""

import json
import subprocess

import pytest

from lab.rig import Card, make_qcow2
from pyinfra_kubevirt.hostplan import paths
from tests.rig.apt_repository import bare_rig
from tests.rig.expect import succeeded
from tests.rig.killing import killed_at_each_change

SITE, RESET, IMAGE = "deploys/site.py", "deploys/reset.py", "/srv/windows.qcow2"
NAMED = """ConfigMap DaemonSet DataVolume Deployment KubeVirt Namespace Service StorageClass
VirtualMachine VirtualMachineInstance"""
COUNTED = ("PersistentVolume", "PersistentVolumeClaim", "Secret")


@pytest.fixture(scope="module")
def rigs():
    hosts = {"gpu1": [Card(driver="nouveau")]}
    with bare_rig(hosts) as calm, bare_rig(hosts) as troubled:
        for rig in (calm, troubled):
            make_qcow2(rig.hosts[0].path(IMAGE))
            rig.data |= {"allow_reboot": True, "windows_vm_image_remote_path": IMAGE}
        yield calm, troubled


def host_state(rig):
    host = rig.hosts[0]
    names = {f"/{path.relative_to(host.root)}" for path in host.contents()}
    record = json.loads(host.path(paths.RECORD).read_text())
    return (
        {
            name
            for name in names
            if not name.startswith(("/opt/local-path", "/var/lib/apt", "/var/log"))
        },
        {path: entry["origin"] for path, entry in record["files"].items()},
        [record[key] for key in ("functions", "packages", "enabled_before", "swap")],
        record["cluster"] and (record["cluster"]["origin"], len(record["cluster"]["authorities"])),
        (host.bound_by(), host.reboots),
    )


def cluster_state(rig):
    named = {
        (
            kind,
            each["metadata"].get("namespace"),
            each["metadata"]["name"],
            each.get("status", {}).get("phase"),
        )
        for kind in NAMED.split()
        for each in rig.api.list(kind)
    }
    return named, {kind: len(rig.api.list(kind)) for kind in COUNTED}


def killed(rig, deploy, **data):
    return killed_at_each_change(
        lambda: rig.start("pyinfra", "-y", rig.inventory(**data), deploy),
        lambda: rig.pyinfra(deploy, **data),
    )


def test_site(rigs):
    calm, troubled = rigs
    undisturbed = succeeded(calm.pyinfra(SITE))
    assert len(killed(troubled, SITE)) >= undisturbed.count("] Will ") > 15
    image = troubled.hosts[0].path(IMAGE)
    subprocess.run(
        ["qemu-img", "compare", image, troubled.volume("windows-disk", "vms")], check=True
    )
    assert host_state(troubled) == host_state(calm)
    assert cluster_state(troubled) == cluster_state(calm)
    assert troubled.api.list("Pod", "pyinfra-kubevirt") == []


def test_reset(rigs):
    calm, troubled = rigs
    disk = troubled.volume("windows-disk", "vms")
    content = disk.read_bytes()
    succeeded(calm.pyinfra(RESET, confirm_reset="gpu1"))
    assert len(killed(troubled, RESET, confirm_reset="gpu1")) >= 7
    assert host_state(troubled) == host_state(calm)
    assert disk.read_bytes() == content
    for kind in ("KubeVirt", "DataVolume", "PersistentVolume"):
        assert troubled.api.list(kind) == calm.api.list(kind) == []
    kept = json.loads(troubled.hosts[0].path(paths.KEPT_DISKS).read_text())["disks"]
    assert sorted(each["name"][:7] for each in kept) == ["golden-", "persist", "windows"]
