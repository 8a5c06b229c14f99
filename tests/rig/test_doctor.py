"""`doctor` and `init`, as commands, over real SSH to a host of the cluster rig."""

import json
import re
import runpy

import pytest

from lab.rig import Card, wait_until
from lab.standin.processes import free_port
from tests.rig.expect import command, succeeded

GPU = "0000:01:00.0"
# The rig's user always looks like root. This one does only once sudo has run.
PLAIN_USER_ID = '#!/bin/sh\n[ "$USER" = root ] && echo 0 || echo 1000\n'


def doctor(rig, **data):
    result = command(rig, "doctor", rig.inventory(**data), "--json")
    (host,) = json.loads(result.stdout)["hosts"]
    assert result.returncode == (0 if host["ready"] else 1)
    return host | {"codes": {finding["code"] for finding in host["findings"]}}


def login(host):
    return [f"--data={key}={value}" for key, value in host.data.items() if key != "ssh_user"]


def files_of(host):
    files = (path for path in host.root.rglob("*") if "rig" not in path.parent.name)
    return {path: path.lstat().st_mtime_ns for path in files}


@pytest.fixture
def host(rig):
    return rig.hosts[0]


@pytest.fixture
def sudo_user(host):
    host.write("/usr/local/bin/id", PLAIN_USER_ID)
    host.path("/usr/local/bin/id").chmod(0o755)
    host.require_sudo_password("it's $(secret)")
    yield
    host.path("/usr/local/bin/id").unlink()
    host.path("/run/rig/sudo-password").unlink()


def test_it_names_the_first_broken_link_in_two_commands_and_writes_nothing(rig, host):
    before = len(host.commands()), len(rig.writes()), files_of(host)
    result = command(rig, "doctor", rig.inventory())
    assert result.returncode == 1
    assert result.stdout.startswith("gpu1: the first broken link is KubeVirt\n")
    assert re.search(r"persistence +good.*\n +KVM +good.*\n +cluster +warning", result.stdout)
    assert "[support-ending]" in result.stdout
    assert re.search(r"permitted +not checked", result.stdout)
    assert (len(host.commands()) - 2, len(rig.writes()), files_of(host)) == before


def test_a_sudo_password_is_used_without_a_trace_and_never_asked_for(rig, host, sudo_user):
    for password in (None, "wrong"):
        found = doctor(rig, _sudo=True, _sudo_password=password)
        assert "needs-root" in found["codes"]
        assert found["links"]["persistence"] == "not checked"
    before = len(host.commands()), files_of(host)
    assert "needs-root" not in doctor(rig, _sudo_password="it's $(secret)")["codes"]
    assert (len(host.commands()) - 2, files_of(host)) == before
    assert not any("secret" in each for each in host.commands())


def test_a_cluster_that_someone_else_built_is_read_too(rig, host):
    theirs = host.path("/etc/rancher/k3s/k3s.yaml")
    theirs.parent.mkdir(parents=True)
    host.path("/etc/kubernetes/admin.conf").rename(theirs)
    try:
        found = doctor(rig)
    finally:
        theirs.rename(host.path("/etc/kubernetes/admin.conf"))
        theirs.parent.rmdir()
    assert found["links"]["cluster"] == "warning"
    assert {"kubernetes-residue", "kubevirt-absent"} <= found["codes"]


def test_a_dead_api_server_breaks_the_cluster_link_and_the_host_is_still_judged(rig, host):
    path = host.path("/etc/kubernetes/admin.conf")
    original = path.read_text()
    path.write_text(
        re.sub(
            r"(https://[\d.]+):\d+", rf"https://{host.address}:{free_port(host.address)}", original
        )
    )
    try:
        links = doctor(rig)["links"]
    finally:
        path.write_text(original)
    assert (links["drivers"], links["cluster"], links["KubeVirt"]) == (
        "good",
        "broken",
        "not checked",
    )


def test_an_unreachable_host_is_a_problem_with_no_good_link(rig, host):
    found = doctor(rig, ssh_port=free_port(host.address))
    assert (found["ready"], found["codes"]) == (False, {"host-unreachable"})
    assert "good" not in found["links"].values()


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (None, "bad-inventory"),
        ("hosts = []", "bad-inventory"),
        ("hosts = [", "bad-inventory"),
        ("hosts = [undefined]", "bad-inventory"),
        ("hosts = [('@local', {'gpu_pci_addresses': 'first'})]", "bad-setting"),
    ],
)
def test_a_bad_inventory_is_bad_input(rig, tmp_path, text, code):
    if text:
        (tmp_path / "hosts.py").write_text(text)
    result = command(rig, "doctor", tmp_path / "hosts.py")
    assert (result.returncode, result.stdout) == (2, "")
    assert f"[{code}]" in result.stderr


def test_init_writes_an_inventory_that_runs_and_never_overwrites_it(rig, host, tmp_path):
    host.add_card(Card("0000:02:00.0", "1002:73bf", driver="amdgpu", boot_vga=True))
    network = host.path("/run/rig/network").read_text()
    host.write("/run/rig/network", f"{network}route add 10.0.0.0/8 dev eno1\n")
    host.plug_usb(1, "0529:0001", "HASP HL")
    arguments = "init", "ubuntu@gpu1", *login(host), "--data=_sudo_password=hunter2"
    try:
        result = command(rig, *arguments, cwd=tmp_path)
        assert result.returncode == 0, result
        succeeded(rig.run("pyinfra", "-y", tmp_path / "inventory.py", "deploys/s01_preflight.py"))
    finally:
        host.remove_card("0000:02:00.0")
        host.write("/run/rig/network", network)
        host.plug_usb(1, None)
    assert "1002:73bf" in result.stdout and "HASP HL" in result.stdout
    text = (tmp_path / "inventory.py").read_text()
    ((name, data),) = runpy.run_path(str(tmp_path / "inventory.py"))["hosts"]
    assert (name, data["ssh_user"], data["gpu_pci_addresses"]) == ("gpu1", "ubuntu", [GPU])
    assert (data["allow_reboot"], data["pod_cidr"]) == (False, "172.28.0.0/16")
    assert "hunter2" not in text

    again = command(rig, *arguments, cwd=tmp_path)
    assert (again.returncode, (tmp_path / "inventory.py").read_text()) == (2, text)


def test_init_does_not_pick_the_boot_display(rig, host, tmp_path):
    host.remove_card(GPU)
    host.add_card(Card(GPU, driver="nouveau", boot_vga=True))
    try:
        result = command(rig, "init", "ubuntu@gpu1", *login(host), cwd=tmp_path)
    finally:
        host.remove_card(GPU)
        host.add_card(Card())
    assert result.returncode == 1
    assert "[gpu-not-chosen]" in result.stdout
    ((_, data),) = runpy.run_path(str(tmp_path / "inventory.py"))["hosts"]
    assert "gpu_pci_addresses" not in data


def test_on_a_built_host_it_names_the_vm_that_holds_the_card(rig, host):
    stages = "deploys/s03_storage.py", "deploys/s04_kubevirt.py", "deploys/s06_gpu.py"
    succeeded(rig.pyinfra(*stages))
    found = doctor(rig)
    assert (found["ready"], found["links"]["allocated"], found["links"]["VM"]) == (
        True,
        "good",
        "not checked",
    )

    gpus = [{"name": "gpu", "deviceName": "nvidia.com/gpu-10de-1eb8"}]
    domain = {"devices": {"gpus": gpus}, "memory": {"guest": "1Gi"}}
    metadata = {"name": "theirs", "namespace": "default"}
    kind = {"apiVersion": "kubevirt.io/v1", "kind": "VirtualMachineInstance"}
    rig.api.create(kind | {"metadata": metadata, "spec": {"domain": domain}})

    def phase():
        return rig.api.get(kind["kind"], "theirs", "default").get("status", {}).get("phase")

    wait_until(lambda: phase() == "Running", "the instance")
    assert doctor(rig)["cards"][0]["held_by"] == ["VM default/theirs"]

    host.rebind(GPU, "nouveau")
    found = doctor(rig)
    assert (found["links"]["drivers"], found["links"]["advertised"]) == ("broken", "broken")
