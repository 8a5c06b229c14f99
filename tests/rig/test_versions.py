"""Upgrades of the add-ons, and the changes of version that are refused."""

import pytest

from tests.rig.apt_repository import bare_rig
from tests.rig.expect import quiet, refused, succeeded

SITE = "deploys/site.py"
NEWER = {"kubevirt_version": "1.9.0", "cdi_version": "1.66.1"}


@pytest.fixture(scope="module")
def rig():
    with bare_rig() as rig:
        succeeded(rig.pyinfra(SITE))
        yield rig


def refused_untouched(rig, deploy, *codes, **data):
    """An edit that stage 02 would fix shows that the run stopped before it."""
    host = rig.hosts[0]
    host.write("/etc/modules-load.d/pyinfra-kubevirt.conf", "edited")
    before = host.contents(), rig.writes()
    output = refused(rig.pyinfra(deploy, **data), *codes)
    assert (host.contents(), rig.writes()) == before
    return output


@pytest.mark.parametrize(
    ("data", "codes"),
    [
        ({"kubevirt_version": "1.10.0"}, ["version-skipped"]),
        (
            {"cdi_version": "1.64.0", "calico_version": "3.34.0"},
            ["version-downgrade", "version-skipped"],
        ),
        ({"kubernetes_version": "1.36.1"}, ["version-incompatible"]),
    ],
)
def test_an_unsupported_change_is_refused_before_any_change(rig, data, codes):
    refused_untouched(rig, SITE, *codes, **data)


def test_another_kubernetes_is_refused_with_what_to_do(rig):
    output = refused_untouched(
        rig, SITE, "kubernetes-version-differs", kubernetes_version="1.35.10"
    )
    assert "deploys/upgrade.py" in output
    waived = {"kubernetes_version": "1.35.10", "waived_findings": "kubernetes-version-differs"}
    refused_untouched(rig, "deploys/s00_host.py", "kubernetes-version-differs", **waived)


def test_one_minor_up_is_rolled_out_and_proven_again_and_there_is_no_way_back(rig):
    assert "disposable guest(s)" in succeeded(rig.pyinfra(SITE, **NEWER))
    status = rig.api.get("KubeVirt", "kubevirt", "kubevirt")["status"]
    assert status["observedKubeVirtVersion"] == "v1.9.0"
    assert rig.api.get("CDI", "cdi")["status"]["observedVersion"] == "v1.66.1"
    assert "v1.9.0" in rig.hosts[0].ssh("virtctl version").output
    quiet(rig, SITE, **NEWER)
    refused_untouched(rig, "deploys/s04_kubevirt.py", "version-downgrade", kubevirt_version="1.8.4")


def test_a_version_that_is_unset_is_the_installed_one_though_the_default_differs(rig):
    succeeded(rig.pyinfra(SITE, **NEWER))
    pinned = rig.data.pop("kubernetes_version")
    try:
        quiet(rig, SITE)
        for stage in ("s00_host", "s02_kubernetes", "s04_kubevirt", "s05_minio_cdi", "upgrade"):
            assert "Would " not in succeeded(rig.pyinfra(f"deploys/{stage}.py", "--dry"))
    finally:
        rig.data["kubernetes_version"] = pinned
