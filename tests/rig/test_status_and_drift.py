"""`status`, `drift`, `init` and a run's summary, on two hosts. The tests run in order."""

import json
import re
import runpy

import pytest

from lab.rig import Card, make_qcow2
from lab.standin.processes import free_port
from tests.rig.apt_repository import bare_rig
from tests.rig.expect import command, refused, succeeded
from tests.rig.site import IMAGE, SITE

GPU, T4, L40S = "0000:01:00.0", "10de:1eb8", "10de:26b9"
HOSTS = {"plane": [Card(pci_id=T4)], "left": [Card(pci_id=L40S)]}


@pytest.fixture(scope="module")
def rig():
    with bare_rig(HOSTS) as rig:
        make_qcow2(rig.hosts[1].path(IMAGE))
        rig.data |= {"allow_reboot": True, "windows_vm_image_remote_path": IMAGE}
        yield rig


def ask(rig, name, *arguments, exits, **data):
    """The JSON of a command that must write nothing to the cluster."""
    before = len(rig.writes())
    result = command(rig, name, rig.inventory(**data), "--json", *arguments)
    assert result.returncode == exits, result
    assert rig.writes()[before:] == []
    return json.loads(result.stdout)


def summary(output):
    assert output.count("Summary") == 1
    return output.partition("Summary")[2]


def test_init_makes_one_cluster_of_several_hosts_with_ranges_that_are_free_on_all(
    rig, tmp_path, monkeypatch
):
    monkeypatch.setenv("LAB_COLD_START", "1")
    left = rig.hosts[1]
    network = left.path("/run/rig/network").read_text()
    left.write("/run/rig/network", f"{network}route add 10.0.0.0/8 dev eno1\n")
    config = rig.home / ".ssh/config"
    config.parent.mkdir(exist_ok=True)
    config.write_text(
        "".join(
            f"Host {host.name}\n HostName {host.data['ssh_hostname']}\n"
            f" Port {host.data['ssh_port']}\n IdentityFile {host.data['ssh_key']}\n"
            f" UserKnownHostsFile {host.data['ssh_known_hosts_file']}\n"
            for host in rig.hosts
        )
    )
    hosts = ("ubuntu@plane", "ubuntu@left")
    try:
        result = command(rig, "init", *hosts, cwd=tmp_path)
    finally:
        left.write("/run/rig/network", network)
    assert result.returncode == 0, result
    assert f"{GPU} on plane and {GPU} on left" in result.stdout
    groups = runpy.run_path(str(tmp_path / "inventory.py"))
    [(first, of_plane)], [(second, of_worker)] = groups["control_plane"], groups["workers"]
    assert (first, second) == ("plane", "left")
    assert (of_plane["expected_gpu_pci_id"], of_worker["expected_gpu_pci_id"]) == (T4, L40S)
    assert of_plane["pod_cidr"] == of_worker["pod_cidr"] == "172.28.0.0/16"
    succeeded(rig.run("pyinfra", "-y", tmp_path / "inventory.py", "deploys/s01_preflight.py"))
    config.unlink()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [(["a@plane", "b@plane"], "given twice"), (["plane", "left", "--gpu", GPU], "one host")],
)
def test_init_refuses_what_is_ambiguous_for_several_hosts(rig, tmp_path, arguments, said):
    result = command(rig, "init", *arguments, cwd=tmp_path)
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert said in result.stderr


def test_on_bare_hosts_drift_lists_what_a_preview_does_and_status_finds_no_cluster(rig):
    before = [host.contents() for host in rig.hosts]
    answer = ask(rig, "drift", exits=3)
    assert [host.contents() for host in rig.hosts] == before
    preview = succeeded(rig.pyinfra(SITE, "--dry"))
    assert {
        (each["host"], each["description"].split("\n")[0]) for each in answer["changes"]
    } == set(re.findall(r"\[(\w+)\] +Would (.*)", preview))
    assert re.search(r"To change +02 Kubernetes: \d+ steps \(on left, plane\)", summary(preview))
    assert "without --dry" in summary(preview)
    [cluster] = ask(rig, "status", exits=1)["clusters"]
    assert {each["code"] for each in cluster["problems"]} == {"cluster-absent"}


def test_a_run_ends_with_its_changes_and_its_guests(rig):
    said = summary(succeeded(rig.pyinfra(SITE)))
    assert re.search(r"Changed +07 Windows VM: \d+ steps \(on left\)", said)
    assert re.search(r"Guest +windows \(Running\): RDP [\d.]+:\d+", said)
    assert not re.search("Next|Unfinished|Will", said)


def test_a_rerun_is_short_unless_it_is_asked_for_every_operation(rig):
    short, whole = (succeeded(rig.pyinfra(SITE, *flags)) for flags in ([], ["-v"]))
    assert re.search("Changed +nothing", summary(short))
    assert "Swap is off" in whole and "Swap is off" not in short
    assert 3 * len(short.splitlines()) < len(whole.splitlines())
    assert len(short.splitlines()) <= 100 and "Time in each stage" not in short


@pytest.mark.parametrize("flags", [["--serial"], ["--parallel", "1"]])
def test_no_worker_waits_for_a_control_plane_that_is_queueing_behind_it(rig, tmp_path, flags):
    workers_first = rig.inventory().read_text().splitlines()[::-1]
    (tmp_path / "inventory.py").write_text("\n".join(workers_first))
    run = rig.run("pyinfra", "-y", *flags, tmp_path / "inventory.py", "deploys/s04_kubevirt.py")
    assert re.search("Changed +nothing", summary(succeeded(run)))


def test_status_shows_the_nodes_the_cards_and_the_guest(rig):
    [cluster] = ask(rig, "status", exits=0)["clusters"]
    nodes = {each["name"]: each for each in cluster["nodes"]}
    assert [(name, each["ready"]) for name, each in nodes.items()] == [(n, True) for n in HOSTS]
    assert [(c["node"], c["id"], c["proof"], c["held_by"]) for c in cluster["cards"]] == [
        ("plane", T4, "current", []),
        ("left", L40S, "current", ["vms/windows"]),
    ]
    [guest] = cluster["guests"]
    port = rig.api.get("Service", "windows-rdp", "vms")["spec"]["ports"][0]["nodePort"]
    assert (guest["name"], guest["state"], guest["node"]) == ("vms/windows", "Running", "left")
    assert [(disk["name"], disk["state"]) for disk in guest["disks"]] == [("windows-disk", "Bound")]
    address = nodes["left"]["address"]
    way_in = {"protocol": "RDP", "address": address, "port": port, "guest_port": 3389}
    assert guest["connect"] == [way_in]
    text = command(rig, "status", rig.inventory()).stdout
    assert re.search(rf"vms/windows +Running +left +windows-disk \(\d.* RDP {address}:{port}", text)


@pytest.mark.parametrize("words", [["status"], ["drift"], ["doctor"], ["guest", "images"]])
def test_a_command_makes_its_own_imports_in_an_order_that_works(rig, monkeypatch, words):
    monkeypatch.setenv("LAB_COLD_START", "1")
    result = command(rig, *words, rig.inventory())
    assert result.returncode == 0 and "MonkeyPatch" not in result.stderr, result


def test_limit_chooses_hosts_and_refuses_a_name_that_matches_none(rig):
    [cluster] = ask(rig, "status", "--limit", "plane", exits=0)["clusters"]
    assert ([each["name"] for each in cluster["nodes"]], cluster["guests"]) == (["plane"], [])
    [host] = ask(rig, "doctor", "--limit", "workers", exits=0)["hosts"]
    assert (host["name"], host["links"]["advertised"]) == ("left", "good")
    for name in ("doctor", "drift", "status"):
        result = command(rig, name, rig.inventory(), "--limit", "lefty")
        assert (result.returncode, result.stdout) == (2, "")
        assert "the hosts are plane, left" in result.stderr


def test_drift_names_an_edit_until_site_has_undone_it(rig):
    assert ask(rig, "drift", exits=0)["changes"] == []
    rig.api.patch("Service", "windows-rdp", "vms", {"spec": {"type": "ClusterIP"}})
    [change] = ask(rig, "drift", "--limit", "l*", exits=3)["changes"]
    assert change["host"] == "left" and "windows-rdp" in change["description"]
    assert "NodePort" in change["diff"]
    assert ask(rig, "drift", "--limit", "plane", exits=0)["result"] == "none"
    said = summary(succeeded(rig.pyinfra(SITE)))
    assert re.findall("Changed +(.*)", said) == ["07 Windows VM: Services (on left)"]
    result = command(rig, "drift", rig.inventory())
    assert (result.returncode, result.stderr) == (0, "")
    assert "No drift" in result.stdout


def test_status_names_the_holder_of_a_card_that_is_no_longer_permitted(rig):
    [cluster] = ask(rig, "status", "--limit", "left", exits=0, gpu_provider="dra")["clusters"]
    assert [(each["resource"], each["held_by"]) for each in cluster["cards"]] == [
        (None, ["vms/windows"])
    ]


def test_a_guest_that_every_host_declares_is_restarted_once_by_its_own_host(rig):
    result = command(rig, "guest", "restart", rig.inventory(), "windows")
    assert result.returncode == 0, result
    assert re.findall(r"\[(\w+)\] +Now: shut down", result.stderr) == ["left"]
    result = command(rig, "guest", "stop", rig.inventory(), "windows", "--limit", "plane")
    assert (result.returncode, "error [guest-elsewhere]" in result.stderr) == (1, True), result


def test_a_problem_is_not_drift_and_bad_input_is_neither(rig):
    wrong = {"expected_gpu_pci_id": T4}
    found = ask(rig, "drift", exits=1, **wrong)["findings"]
    [(code, hosts)] = [
        (each["code"], each["hosts"]) for each in found if each["severity"] == "error"
    ]
    assert hosts == ["left"]
    said = summary(refused(rig.pyinfra(SITE, **wrong), code))
    assert re.search(rf"Error +{code}: .*\(on left\)\n +Failed +left\n", said)
    assert "run this again" in said

    away = {"ssh_port": free_port(rig.hosts[0].address)}
    found = ask(rig, "drift", exits=1, **away)["findings"]
    assert {each["code"] for each in found} == {"host-unreachable"}
    [cluster] = ask(rig, "status", exits=1, **away)["clusters"]
    assert [each["code"] for each in cluster["problems"]] == ["host-unreachable"] * 2
    for name in ("drift", "status"):
        assert command(rig, name, rig.inventory(wait_timeout="soon")).returncode == 2
