"""Stage 02 with real apt and dpkg. lab/rig/bare.py says what stands in."""

import fcntl
import json
import os
import shutil
import tomllib

import pytest

from lab.programs import KUBERNETES_VERSION
from lab.rig import Card, wait_until
from lab.standin.pki import Authority
from pyinfra_kubevirt.cluster.kubeadm import CA
from pyinfra_kubevirt.host import paths
from tests.rig.apt_repository import SOON_AFTER, point_at, served
from tests.rig.expect import quiet, refused, succeeded
from tests.rig.site import program

STAGE, RESET = "deploys/s02_kubernetes.py", "deploys/reset.py"
KUBECONFIG, BESIDE = "/home/ubuntu/.kube/config", "/home/ubuntu/.kube/pyinfra-kubevirt.conf"
TOKEN = "abcdef.0123456789abcdef"

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ("apt-get", "gpg", "gpg-agent", "curl"))),
    reason="needs apt, gpg and curl",
)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    with served(tmp_path_factory.mktemp("apt")) as repository:
        yield repository


@pytest.fixture
def host(rig, repository):
    with rig.bare_host(Card()) as host:
        point_at(host, repository)
        yield host
    repository.sign(repository.fingerprint)


def packages_on(host):
    listing = host.ssh("dpkg-query -W -f '${Package} ${Version} ${db:Status-Abbrev}\\n'").output
    return {name: (v, status) for name, v, status in map(str.split, listing.splitlines())}


def test_preview_install_and_quiet_rerun(rig, host, repository):
    both = ("deploys/s00_host.py", STAGE)
    before, fstab = host.contents(), host.path(paths.FSTAB).read_text()
    preview = succeeded(rig.pyinfra(*both, "--dry"))
    for expected in ("-/swap.img none swap", "+SystemdCgroup = true", "Would create the cluster"):
        assert expected in preview
    assert host.contents() == before

    succeeded(rig.pyinfra(*both))
    assert packages_on(host)["kubelet"] == (f"{KUBERNETES_VERSION}-2.1", "hi")
    trusted = repository.keys.fingerprints("--show-keys", host.path(paths.APT_KEYRING))
    assert trusted == [repository.fingerprint]
    assert "swap.img" not in host.path("/proc/swaps").read_text()
    assert host.path("/proc/sys/fs/inotify/max_user_instances").read_text() == "8192\n"
    assert "max_user_watches = 2000000" in host.path(paths.SYSCTLS).read_text()
    assert host.path(KUBECONFIG).read_text() == rig.server.kubeconfig.read_text()
    assert host.path(KUBECONFIG).stat().st_mode & 0o777 == 0o600

    record = json.loads(host.path(paths.RECORD).read_text())
    assert (record["cluster"]["origin"], len(record["cluster"]["authorities"])) == ("created", 1)
    assert record["packages"]["containerd"] == {"version_before": None, "held_before": False}
    assert record["swap"]["fstab_lines"] == ["/swap.img none swap sw 0 0"]
    assert host.path(record["files"][paths.FSTAB]["original"]).read_text() == fstab

    built = host.contents()
    quiet(rig, *both)
    commands = len(host.commands())
    succeeded(rig.pyinfra(*both))
    # The lock, the snapshot, admin.conf, and three facts of these stages.
    assert len(host.commands()) - commands == 6
    refused(rig.pyinfra(STAGE, kubernetes_version="1.35.0"), "kubernetes-version-differs")
    waived = {"kubernetes_version": "1.34.30", "waived_findings": "kubernetes-version-differs"}
    refused(rig.pyinfra(STAGE, **waived), "kubernetes-version-differs")
    refused(rig.pyinfra(*both, pod_cidr="10.200.0.0/16"), "cluster-different")
    assert host.contents() == built


def test_drift_is_mended_and_an_owed_restart_is_noticed(rig, host, repository):
    succeeded(rig.pyinfra(STAGE, registry_mirror="http://127.0.0.1:9"))
    assert "127.0.0.1:9" in host.path(paths.REGISTRY_MIRROR).read_text()
    host.prepare("apt-mark unhold kubelet; rm /run/rig/units/kubelet.*")
    # As if the last run had died between writing the file and the restart.
    os.utime(host.path("/run/containerd/containerd.sock"), (1, 1))
    key = host.path(paths.APT_KEYRING).read_bytes()
    repository.keys.gpg(SOON_AFTER, "--quick-set-expire", repository.fingerprint, "80y")
    repository.sign(repository.fingerprint)

    succeeded(rig.pyinfra(STAGE))
    assert host.calls("systemctl restart") == ["systemctl restart containerd"]
    assert packages_on(host)["kubelet"][1] == "hi"
    assert host.path("/run/rig/units/kubelet.active").exists()
    assert host.path(paths.APT_KEYRING).read_bytes() != key
    assert not host.path(paths.REGISTRY_MIRROR).exists()
    assert not host.calls("kubeadm")
    (repository.folder / "kubernetes/Release.key").unlink()
    quiet(rig, STAGE)


def test_a_failed_init_is_resumed_and_its_token_never_shown(rig, host):
    overrides = {"InitConfiguration": {"bootstrapTokens": [{"token": TOKEN}]}}
    host.write("/run/rig/failing-init", f"error: could not create {TOKEN}\n")
    output = refused(
        rig.pyinfra(STAGE, "-vvv", "--diff", kubeadm_overrides=overrides), "kubeadm-failed"
    )
    assert "could not create ***" in output and TOKEN not in output
    ours = host.path(CA).read_text()
    host.write(CA, Authority(rig.folder / "made-by-hand").certificate.read_text())
    refused(rig.pyinfra(RESET, confirm_reset=host.name), "cluster-not-ours")
    host.write(CA, ours)
    host.path("/run/rig/failing-init").unlink()
    assert "finish the `kubeadm init`" in succeeded(rig.pyinfra(STAGE, kubeadm_skip_phases=None))
    assert json.loads(host.path(paths.RECORD).read_text())["cluster"]["origin"] == "created"
    # This cluster never has the add-ons, as after a kill in init's last phase.
    succeeded(rig.pyinfra(STAGE, kubeadm_skip_phases="addon/coredns"))
    assert host.calls("kubeadm")[-1].startswith("kubeadm init phase addon kube-proxy")


def test_after_a_kill_during_init_only_the_cluster_that_it_made_is_ours(rig, host):
    stand_in, held = host.path("/run/rig/kubeadm-stand-in"), host.path("/run/rig/held")
    whole = stand_in.read_text()
    held.touch()
    stand_in.write_text(
        '#!/bin/sh\n[ "$1" = config ] && exit\ncp -rn /run/rig/kubernetes /etc/\n'
        "while [ -e /run/rig/held ]; do sleep 0.1; done; exit 1\n"
    )
    run = rig.start("pyinfra", "-y", rig.inventory(), STAGE)
    try:
        assert any("Now: create the cluster" in line for line in run.stdout)
        wait_until(host.path(paths.OUR_CA).exists, "the copy of the CA")
    finally:
        run.kill()
        run.communicate()
        held.unlink()
    ours = host.path(CA).read_text()
    host.write(CA, Authority(rig.folder / "made-after-the-kill").certificate.read_text())
    refused(rig.pyinfra(STAGE), "kubeadm-failed")
    refused(rig.pyinfra(RESET, confirm_reset=host.name), "cluster-not-ours")

    host.write(CA, ours)
    stand_in.write_text(whole)
    succeeded(rig.pyinfra(STAGE))
    assert len(json.loads(host.path(paths.RECORD).read_text())["cluster"]["authorities"]) == 1
    assert not host.path(paths.OUR_CA).exists()


def test_an_init_that_left_nothing_claims_no_later_cluster(rig, host):
    stand_in = host.path("/run/rig/kubeadm-stand-in")
    stand_in.write_text('#!/bin/sh\n[ "$1" = config ]\n')
    refused(rig.pyinfra(STAGE), "kubeadm-failed")
    host.prepare("cp -r /run/rig/kubernetes /etc/")
    refused(rig.pyinfra(RESET, confirm_reset=host.name), "cluster-not-ours")


def test_a_write_that_is_cut_short_leaves_the_old_file_whole(rig, host):
    succeeded(rig.pyinfra(STAGE))
    wanted = host.path(paths.MODULES).read_text()
    host.write(paths.MODULES, "edited\n")
    before = host.contents()
    half = '#!/bin/sh\n[ "$1" = -d ] || exec /usr/bin/base64 "$@"\nprintf half; exit 1\n'
    host.write("/usr/local/sbin/base64", half)
    host.path("/usr/local/sbin/base64").chmod(0o755)
    refused(rig.pyinfra(STAGE), "command-failed")
    assert host.contents() == before
    host.path("/usr/local/sbin/base64").unlink()
    succeeded(rig.pyinfra(STAGE))
    assert host.path(paths.MODULES).read_text() == wanted


def test_a_reset_leaves_the_packages_that_other_software_needs(rig, host):
    succeeded(rig.pyinfra(STAGE))
    host.path("/run/containerd/io.containerd.runtime.v2.task/moby").mkdir(parents=True)
    status = host.path("/var/lib/dpkg/status")
    mine = "Package: mine\nStatus: install ok installed\nVersion: 1\nArchitecture: all\n"
    status.write_text(f"{status.read_text()}{mine}Depends: curl\nMaintainer: x\nDescription: x\n")
    host.write("/var/lib/dpkg/info/mine.list", "")
    succeeded(rig.pyinfra(RESET, confirm_reset=host.name))
    assert packages_on(host).keys() == {"containerd", "curl", "mine"}
    assert host.path("/run/rig/units/containerd.active").exists()


def test_a_reset_names_a_container_that_lives_on_and_rules_that_remain(rig, host):
    succeeded(rig.pyinfra(STAGE))
    with program(rig, "ctr", '[ "$3 $4" != "tasks list" ] || echo stubborn'):
        output = refused(rig.pyinfra(RESET, confirm_reset=host.name), "command-failed")
    assert "it left stubborn running" in output
    failing_cleanup = """case "$3" in
        images) echo registry.k8s.io/kube-proxy:v1.34.3;;
        run) echo "ctr: failed to create shim task" >&2; exit 1;;
    esac"""
    with program(rig, "ctr", failing_cleanup), program(rig, "nft", "exit 127"):
        output = succeeded(rig.pyinfra(RESET, confirm_reset=host.name))
    assert "warning [rules-remain]" in output and "failed to create shim task" in output
    assert "kubelet" not in packages_on(host)


def test_a_misspelt_override_never_reaches_init(rig, host):
    overrides = {"ClusterConfiguration": {"netwrking": {}}}
    assert "netwrking" in refused(rig.pyinfra(STAGE, kubeadm_overrides=overrides), "kubeadm-failed")
    assert not host.calls("kubeadm")


def test_the_apt_lock_is_waited_for_and_a_killed_dpkg_is_finished(rig, host):
    with host.path("/var/lib/dpkg/lock-frontend").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        refused(rig.pyinfra(STAGE, wait_timeout=1), "apt-locked")
        host.write("/run/rig/kill-kubelet", "")
        run = rig.start("pyinfra", "-y", rig.inventory(), STAGE)
        assert any("waiting for apt's lock" in line for line in run.stdout)
    run.communicate()
    assert run.returncode == 1
    assert packages_on(host)["kubelet"][1] != "ii"
    succeeded(rig.pyinfra(STAGE))
    assert {status for _, status in packages_on(host).values()} == {"ii", "hi"}


def test_a_wrong_key_and_a_missing_version_are_named(rig, host, repository):
    output = refused(
        rig.pyinfra(STAGE, kubernetes_apt_key_fingerprint="A" * 40), "apt-key-mismatch"
    )
    assert repository.fingerprint in output
    assert not host.path(paths.APT_SOURCE).exists()
    output = refused(rig.pyinfra(STAGE, kubernetes_version="1.34.999"), "version-unavailable")
    assert f"{KUBERNETES_VERSION}-2.1" in output


def test_an_expired_key_stops_only_an_install_and_a_newer_minor_renews_it(rig, host, repository):
    keys, fingerprint = repository.keys, repository.keys.new("expired", "2d")
    repository.sign(fingerprint)
    major, minor = KUBERNETES_VERSION.split(".")[:2]
    ours, newer = (repository.folder / f"v{major}.{int(minor) + step}" for step in (0, 2))
    ours.symlink_to("kubernetes")
    host.data["kubernetes_apt_url"] = f"{repository.url}/{ours.name}"
    host.data["kubernetes_apt_key_fingerprint"] = fingerprint
    before, expired = host.contents(), keys.gpg("--export", fingerprint)
    refused(rig.pyinfra("deploys/s00_host.py", STAGE, allow_reboot=True), "apt-key-expired")
    assert (host.contents(), host.reboots) == (before, 0)

    # Left to apt, as when only the host's clock is past the day.
    refused(rig.pyinfra(STAGE, waived_findings="apt-key-expired"), "apt-key-expired")
    host.prepare("apt-get update -o APT::Update::Error-Mode=any")

    keys.gpg(SOON_AFTER, "--quick-set-expire", fingerprint, "never")
    newer.mkdir()
    (newer / "Release.key").write_bytes(renewed := keys.gpg("--armor", "--export", fingerprint))
    assert "apt-key" not in succeeded(rig.pyinfra(STAGE))
    assert packages_on(host)["kubelet"][1] == "hi"

    shutil.rmtree(newer)
    assert "Now: " not in succeeded(rig.pyinfra(STAGE))
    host.path(paths.APT_KEYRING).write_bytes(expired)
    assert "warning [apt-key-expired]" in succeeded(rig.pyinfra(STAGE))
    assert "apt-key" not in succeeded(rig.pyinfra(STAGE, kubernetes_apt_key=renewed.decode()))
    host.prepare("apt-get update -o APT::Update::Error-Mode=any")


def test_what_is_the_users_own_is_kept(rig, host):
    host.write(KUBECONFIG, "mine\n")
    host.write(paths.CONTAINERD_CONFIG, 'disabled_plugins = ["cri"]\nroot = "/data"\n')
    host.path("/run/containerd/io.containerd.runtime.v2.task/moby").mkdir(parents=True)
    taints = [
        {"key": key, "effect": "NoSchedule"}
        for key in ("node-role.kubernetes.io/control-plane", "mine")
    ]
    rig.api.patch("Node", host.node_name, None, {"spec": {"taints": taints}})
    before = host.contents()
    assert "moby" in refused(rig.pyinfra(STAGE), "containerd-shared")
    assert host.contents() == before

    theirs = host.path(paths.CONTAINERD_CONFIG).read_text()
    host.write("/run/rig/fatal-config", "SystemdCgroup\n")
    refused(rig.pyinfra(STAGE, allow_containerd_reconfigure=True), "command-failed")
    assert host.path(paths.CONTAINERD_CONFIG).read_text() == theirs
    host.path("/run/rig/fatal-config").unlink()

    succeeded(rig.pyinfra(STAGE, allow_containerd_reconfigure=True))
    config = tomllib.loads(host.path(paths.CONTAINERD_CONFIG).read_text())
    assert (config["root"], config["disabled_plugins"]) == ("/data", [])
    assert host.path(KUBECONFIG).read_text() == "mine\n"
    assert host.path(BESIDE).read_text() == rig.server.kubeconfig.read_text()
    assert rig.api.get("Node", host.node_name)["spec"]["taints"] == taints[1:]
    rig.api.patch("Node", host.node_name, None, {"spec": {"taints": None}})
    host.write(BESIDE, "edited\n")
    assert "[kubeconfig-kept]" in quiet(rig, STAGE)


def test_a_second_entry_for_the_repository_is_refused(rig, host, repository):
    host.write("/etc/apt/sources.list.d/k8s.list", f"deb {repository.url}/kubernetes/ /\n")
    before = host.contents()
    refused(rig.pyinfra(STAGE), "apt-source-conflict")
    assert host.contents() == before
