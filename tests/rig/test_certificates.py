"""A worker's lapsed certificate is replaced by the real kubeadm, and the real API accepts it."""

from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding

from lab.rig import Card
from lab.standin.pki import Authority
from pyinfra_kubevirt.cluster.certificates import KUBELET_CERTIFICATE
from pyinfra_kubevirt.cluster.kubeadm import ADMIN_CONF, CA, CA_KEY
from tests.rig.apt_repository import bare_rig
from tests.rig.expect import quiet, refused, succeeded
from tests.rig.site import replaced

STAGE = "deploys/s02_kubernetes.py"


@pytest.fixture(scope="module")
def rig():
    with bare_rig({"plane": [], "worker": [Card()]}) as rig:
        succeeded(rig.pyinfra(STAGE))
        plane = rig.hosts[0]
        plane.write(CA_KEY, (plane.server.authority.folder / "ca.key").read_text())
        yield rig


def lapsed(node):
    key, now = Ed25519PrivateKey.generate(), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string(f"CN=system:node:{node}")
    span = now - timedelta(days=400), now - timedelta(days=35)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *span).sign(key, None)
    return certificate.public_bytes(Encoding.PEM).decode()


def test_neither_a_stranger_nor_another_name_gets_a_certificate(rig, tmp_path):
    worker = rig.hosts[1]
    worker.write(KUBELET_CERTIFICATE, lapsed("plane"))
    refused(rig.pyinfra(STAGE), "cluster-different")
    worker.write(KUBELET_CERTIFICATE, old := lapsed("worker"))
    with replaced(worker, CA, Authority(tmp_path).certificate.read_text()):
        refused(rig.pyinfra(STAGE), "cluster-different")
    assert worker.path(KUBELET_CERTIFICATE).read_text() == old
    assert not rig.hosts[0].calls("kubeadm kubeconfig")


def test_a_lapsed_worker_is_admitted_again(rig):
    plane, worker = rig.hosts
    worker.write(KUBELET_CERTIFICATE, old := lapsed("worker"))
    assert "Would replace the kubelet's client" in succeeded(rig.pyinfra(STAGE, "--dry"))
    assert worker.path(KUBELET_CERTIFICATE).read_text() == old

    output = succeeded(rig.pyinfra(STAGE, "-vvv", "--limit", "worker"))
    pair = worker.ssh(f"cat {KUBELET_CERTIFICATE}").output
    assert "PRIVATE KEY" in pair and "client-key-data" not in output
    assert pair.splitlines()[-3] not in output
    assert worker.ssh(f"stat -Lc %a {KUBELET_CERTIFICATE}").output.strip() == "600"
    assert worker.calls("systemctl restart kubelet")

    plane.write("/run/rig/pair.pem", pair)
    seen = plane.ssh(
        f"sed '/^  user:/,$d' {ADMIN_CONF} >/run/rig/node.conf; "
        "echo '  user: {client-certificate: pair.pem, client-key: pair.pem}' >>/run/rig/node.conf; "
        "kubectl --kubeconfig /run/rig/node.conf auth whoami"
    ).output
    assert "system:node:worker" in seen and "system:nodes" in seen
    quiet(rig, STAGE)


def test_an_endpoint_cannot_be_added_to_a_cluster(rig):
    named = {"control_plane_endpoint": "api.lab.example"}
    refused(rig.pyinfra(STAGE, "--limit", "plane", **named), "endpoint-differs")
