"""The host's clock passes the certificates' end, and then nears the next one. In order."""

import json
import time
from datetime import UTC, datetime, timedelta

import pytest

from lab.guest.tools import install_missing, run
from pyinfra_kubevirt.cluster.certificates import KUBELET_CERTIFICATE
from pyinfra_kubevirt.facts._certificates import TASKS
from tests.lab.years.released import instance, wait_for_the_vm
from tests.rig.expect import refused, succeeded

pytestmark = pytest.mark.lab_years

SITE = "deploys/site.py"
# Real add-ons have service accounts, so the stand-ins must not depend on an admin's certificate.
LASTING_STAND_INS = """
kubeadm kubeconfig user --org system:masters --client-name lab --validity-period 87600h \
    --config /var/lib/pyinfra-kubevirt/kubeadm.yaml >/root/lab.conf
mkdir -p /etc/systemd/system/lab-standin.service.d
printf '[Service]\\nExecStart=\\nExecStart=python3 -m lab.standin --kubeconfig /root/lab.conf\\n' \
    >/etc/systemd/system/lab-standin.service.d/lasting.conf
systemctl daemon-reload; systemctl restart lab-standin
"""


@pytest.fixture(scope="module")
def host(installed):
    before = instance(installed)["metadata"]["uid"]
    if installed.ssh("sudo test -e /root/lab.conf").returncode:
        installed.sudo(LASTING_STAND_INS)
        installed.wait_until(
            "a new instance", lambda: wait_for_the_vm(installed)["metadata"]["uid"] != before, 3
        )
    yield installed
    print(installed.ssh("sudo journalctl -u kubelet -n 25 | cut -c-300").stdout)


@pytest.fixture(scope="module")
def site(host, pyinfra):
    """Run site on the guest's date, or no new certificate would be valid on the controller yet."""
    install_missing({"faketime": "faketime"})
    library = run("faketime", "-f", "+0", "printenv", "LD_PRELOAD").strip()

    def on_the_same_date(*arguments):
        ahead = int(host.sudo("date +%s")) - time.time()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LD_PRELOAD", library)
            patch.setenv("FAKETIME", f"{ahead:+.0f}")
            patch.setenv("FAKETIME_DONT_FAKE_MONOTONIC", "1")
            patch.setenv("NO_FAKE_STAT", "1")
            return pyinfra(*arguments, SITE)

    return on_the_same_date


def move_clock(host, days):
    host.sudo(f"date -s '+{days} days'")


def containers(host, name):
    """The ids of the running containers whose name matches."""
    pattern = f'"io.kubernetes.cri.container-name":"{name}"'
    return set(host.sudo(f"grep -lE '{pattern}' {TASKS}/*/config.json").split())


def days_left(host, path):
    end = host.sudo(f"openssl x509 -noout -enddate -in {path} | cut -d= -f2 | date -f - +%s")
    return (int(end) - int(host.sudo("date +%s"))) // 86400


def guest_as_it_runs(host):
    return wait_for_the_vm(host)["metadata"]["uid"], containers(host, "compute"), host.boot_id()


def kubelet_reports(host):
    lease = json.loads(host.ssh("kubectl -n kube-node-lease get lease lab -o json").stdout)
    now = datetime.fromtimestamp(int(host.sudo("date +%s")), UTC)
    return now - datetime.fromisoformat(lease["spec"]["renewTime"]) < timedelta(minutes=5)


def test_site_brings_an_expired_cluster_back_and_the_guest_runs_on(host, site, pyinfra):
    guest, plane = guest_as_it_runs(host), containers(host, "(etcd|kube-(api|con|sch).*)")
    assert len(plane) == 4
    move_clock(host, 400)
    assert host.ssh("kubectl get nodes").returncode != 0

    refused(pyinfra(SITE), "clock-ahead")
    preview = succeeded(site("--dry"))
    assert "Would renew the control plane's certificates, which expired" in preview
    assert days_left(host, "/etc/kubernetes/pki/apiserver.crt") < 0

    assert "replace the kubelet's client certificate" in succeeded(site())
    assert host.ssh("kubectl get nodes").returncode == 0
    assert days_left(host, "/etc/kubernetes/pki/apiserver.crt") == 364
    assert days_left(host, KUBELET_CERTIFICATE) >= 364
    restarted = containers(host, "(etcd|kube-(api|con|sch).*)")
    assert len(restarted) == 4 and not restarted & plane
    host.wait_until("the kubelet's lease", lambda: kubelet_reports(host), 3)
    assert guest_as_it_runs(host) == guest


def test_site_renews_in_the_last_90_days_and_not_before(host, site):
    guest = guest_as_it_runs(host)
    move_clock(host, 270)
    assert "Now: " not in succeeded(site())
    move_clock(host, 10)
    output = succeeded(site())
    assert "renew the control plane's certificates, which expire on" in output
    assert "kubelet's client certificate" not in output
    assert days_left(host, "/etc/kubernetes/pki/etcd/server.crt") == 364
    assert guest_as_it_runs(host) == guest
