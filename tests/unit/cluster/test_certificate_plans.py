"""When certificates are due, what the fact reads, and the endpoint of a new cluster."""

import random
import subprocess
from base64 import b64encode
from datetime import UTC, datetime, timedelta

import pytest

from lab.standin.pki import Authority
from pyinfra_kubevirt import Settings
from pyinfra_kubevirt.cluster import certificates, kubeadm
from pyinfra_kubevirt.cluster.certificates import LEAVES, Certificates, Container, notice
from pyinfra_kubevirt.facts import _certificates as fact
from pyinfra_kubevirt.facts._script import sections
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.host.check_node import certificates_are_valid
from pyinfra_kubevirt.host.state import HostState, Node

NOW, DAY = datetime(2030, 1, 1, tzinfo=UTC), timedelta(days=1)


@pytest.mark.parametrize(("days", "is_due"), [(91, False), (90, True), (-5, True)])
def test_the_first_certificate_to_end_decides(days, is_due):
    seen = Certificates(NOW, {"pki/apiserver.crt": NOW + 300 * DAY, "admin.conf": NOW + days * DAY})
    assert bool(seen.first_end(LEAVES, notice(Settings()))) == is_due


@pytest.mark.parametrize(("period", "days"), [("960h", 10), ("959h60m0s", 10), ("87600h", 90)])
def test_a_short_lifetime_is_not_always_due(period, days):
    overrides = {"ClusterConfiguration": {"certificateValidityPeriod": period}}
    settings = Settings(kubeadm_overrides=overrides)
    assert notice(settings) == days * DAY
    signing = certificates.signing_documents(settings, "v1.34.3")
    assert signing[1]["certificateValidityPeriod"] == period


@pytest.mark.parametrize(("written", "is_owed"), [(-9, False), (-1, True), (1, False)])
def test_a_restart_is_owed_to_a_container_older_than_its_certificate(written, is_owed):
    running = (Container("1", "kube-scheduler", NOW - 2 * DAY),)
    seen = Certificates(NOW, written={"scheduler.conf": NOW + written * DAY}, containers=running)
    assert bool(seen.outdated_containers) == is_owed


@pytest.mark.parametrize(("minutes", "is_refused"), [(-60, False), (4, False), (6, True)])
def test_a_clock_that_is_ahead_signs_nothing(minutes, is_refused):
    seen = Certificates(NOW + timedelta(minutes=minutes))
    assert any(certificates.clock_faults(seen, NOW)) == is_refused


def test_an_external_authority_cannot_sign():
    ends = {"pki/ca.crt": NOW, "pki/etcd/ca.crt": NOW}
    assert not Certificates(NOW, ends, {"pki/etcd/ca.key": NOW}).can_sign
    assert Certificates(NOW, ends, {"pki/etcd/ca.key": NOW, "pki/ca.key": NOW}).can_sign


def test_the_script_reads_ends_and_containers_and_no_key(tmp_path):
    pem, key = (each.read_bytes() for each in Authority(tmp_path / "pki").issue("apiserver"))
    (tmp_path / "admin.conf").write_text(
        f"    client-certificate-data: {b64encode(pem).decode()}\n"
        f"    client-key-data: {b64encode(key).decode()}\n"
    )
    (tmp_path / "scheduler.conf").write_text("    client-certificate-data: damaged\n")
    for number, (name, space) in enumerate([("etcd", "kube-system"), ("etcd", "theirs")]):
        (tmp_path / f"tasks/{number}").mkdir(parents=True)
        (tmp_path / f"tasks/{number}/config.json").write_text(
            f'{{"io.kubernetes.cri.container-name":"{name}",'
            f'"io.kubernetes.cri.sandbox-namespace":"{space}"}}'
        )
    script = fact.SCRIPT.replace(certificates.FOLDER, str(tmp_path))
    script = script.replace(fact.TASKS, f"{tmp_path}/tasks")
    output = subprocess.run(["sh", "-c", script], capture_output=True, text=True).stdout
    seen = fact.parse(sections(output.splitlines()))
    assert set(seen.ends) == {"pki/ca.crt", "pki/apiserver.crt", "admin.conf"}
    assert [(each.id, each.name) for each in seen.containers] == [("0", "etcd")]
    assert seen.can_sign and "PRIVATE" not in output and b64encode(key).decode() not in output


def test_a_damaged_kubeconfig_gives_a_pair_or_nothing():
    text = "users:\n- user:\n    client-certificate-data: YQ==\n    client-key-data: Yg==\n"
    assert certificates.client_pair(text) == b"ab"
    chance = random.Random(17)
    for _ in range(300):
        start, end = sorted(chance.sample(range(len(text) + 1), 2))
        pair = certificates.client_pair(text[:start] + chance.choice("[ :-\n1é") + text[end:])
        assert pair is None or len(pair) >= 2


@pytest.mark.parametrize(("days", "codes"), [(5, []), (-1, ["kubelet-certificate-expired"])])
def test_the_doctor_minds_a_kubelet_only_once_it_has_lapsed(days, codes):
    node = Node(certificates={certificates.KUBELET_CERTIFICATE: NOW + days * DAY})
    found = certificates_are_valid(HostState(now=NOW, node=node), Settings())
    assert [each.code for each in found] == codes


def test_the_endpoint_reaches_kubeadm_only_if_it_is_set():
    named = kubeadm.documents(Settings(control_plane_endpoint="api.example"), "gpu1")
    assert named["ClusterConfiguration"]["controlPlaneEndpoint"] == "api.example"
    assert "controlPlaneEndpoint" not in kubeadm.documents(Settings(), "a")["ClusterConfiguration"]


@pytest.mark.parametrize(
    "data",
    [
        {"control_plane_endpoint": "https://api.example"},
        {"control_plane_endpoint": "api.example:6443"},
        {"control_plane_endpoint": "api.example", "platform": "existing"},
    ],
)
def test_a_bad_endpoint_is_refused(data):
    with pytest.raises(Refusal, match="control_plane_endpoint"):
        Settings.from_data(data)


@pytest.mark.parametrize(
    ("found", "is_refused"), [(None, False), ("api.example:6443", False), ("192.0.2.1:6443", True)]
)
def test_a_cluster_keeps_its_endpoint(found, is_refused):
    cluster, settings = (
        kubeadm.ClusterFiles(endpoint=found),
        {"control_plane_endpoint": "api.example"},
    )
    assert any(kubeadm.endpoint_conflicts(cluster, Settings(**settings))) == is_refused


@pytest.mark.parametrize(
    ("found", "is_worker", "is_refused"),
    [
        (["192.0.2.1"], True, False),
        (["127.0.1.1"], False, False),
        (["127.0.0.1"], True, True),
        (["192.0.2.9"], False, True),
        ([], False, True),
    ],
)
def test_the_endpoint_must_lead_to_the_control_plane(found, is_worker, is_refused):
    own = ["127.0.0.1", "192.0.2.1"]
    assert any(kubeadm.endpoint_faults("api", found, own, is_worker=is_worker)) == is_refused
