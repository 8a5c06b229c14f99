"""An unattended install on a real KubeVirt, from LAB_WINDOWS_ISO or else from the stand-in."""

import os
import re
import secrets
from pathlib import Path

import pytest

from lab.windows.iso import windows_iso
from tests.guests import marks
from tests.rig.expect import succeeded

OWN_ISO = os.environ.get("LAB_WINDOWS_ISO")
pytestmark = [pytest.mark.real_windows, *[pytest.mark.real] * bool(OWN_ISO)]

NAME = "real-windows"
ISO = f"/var/tmp/pyinfra-kubevirt-{'own' if OWN_ISO else 'lab'}-windows.iso"
PHOTOS, DRIVER = "/var/tmp/pyinfra-kubevirt-photos.qcow2", "/var/tmp/pyinfra-kubevirt-driver.exe"
SMALL = {"cpus": 1, "memory": "512Mi", "disk_size": "2Gi", "secure_boot": False, "tpm": False}


def start_of(target, volume):
    claim = target.get(f"-n {target.namespace} pvc {volume}")
    spec = target.get(f"pv {claim['spec']['volumeName']}")["spec"]
    folder = (spec.get("hostPath") or spec["local"])["path"]
    return target.sudo(f"od -Ax -tx1 -N16M {folder}/disk.img")


@pytest.fixture(scope="module")
def windows(target, tmp_path_factory, request):
    """The target, with the Windows guest in place of the Linux one."""
    if OWN_ISO and os.environ.get("LAB_WINDOWS_ACCEPT_EULA") != "yes":
        pytest.fail("to accept Microsoft's licence terms, set LAB_WINDOWS_ACCEPT_EULA=yes")
    folder, linux = tmp_path_factory.mktemp("windows"), target.guest
    target.send_image(Path(OWN_ISO) if OWN_ISO else windows_iso(), ISO)
    target.send_image(marks.photos_image(folder), PHOTOS)
    (folder / "driver").write_bytes(b"MZ" + bytes(100_000))
    driver = os.environ.get("LAB_WINDOWS_DRIVER") if OWN_ISO else folder / "driver"
    if driver:
        target.send_image(Path(driver), DRIVER)
    listing = f"kubectl --kubeconfig /etc/kubernetes/admin.conf -n {target.namespace} get vm"
    if has_linux := linux["name"] in target.try_sudo(listing).stdout:
        target.act("stop")
    target.guest = {
        "name": NAME,
        "image_remote_path": ISO,
        "gpu_driver": DRIVER if driver else None,
        "expose": "node-port",
        "disks": [{"name": "photos", "image_remote_path": PHOTOS}],
        "unattended": {
            "accept_eula": True,
            "user": "lab",
            "password": f"Aa1-{secrets.token_urlsafe()}",
            "edition": os.environ.get("LAB_WINDOWS_EDITION", "Pro"),
            "scripts": ["'<&$ works'"],
        },
        **({} if OWN_ISO else SMALL),
    }
    if not OWN_ISO:
        target.settings["waived_findings"] = "windows-requirements"
    yield target
    target.guest = linux
    if has_linux and not request.session.testsfailed:
        target.act("start")


def test_one_run_of_site_installs_windows(windows):
    assert "answers RDP with NLA" in succeeded(windows.pyinfra("site"))
    volumes = windows.get(f"-n {windows.namespace} vmi {NAME}")["spec"]["volumes"]
    assert [each["name"] for each in volumes] == ["system", "disk-photos"]
    assert "sysprep" not in windows.kubectl(f"-n {windows.namespace} get secrets")


@pytest.mark.skipif(bool(OWN_ISO), reason="the real Windows may write to any disk that it finds")
def test_the_data_disk_is_as_its_image_was(windows):
    source = windows.get(f"-n {windows.namespace} dv {NAME}-disk-photos")["spec"]["source"]
    original = start_of(windows, source["pvc"]["name"])
    assert " 53 ef " in original, "the image has no ext4 in it"
    assert start_of(windows, f"{NAME}-disk-photos") == original


def test_a_rerun_is_quiet_and_stage_10_has_the_guests_word_on_its_card(windows):
    assert "Now: " not in succeeded(windows.pyinfra("site"))
    output = succeeded(windows.pyinfra("s10_windows_vm_runtime"))
    assert re.search(rf"Guest {NAME} has \w{{4}}:\w{{4}} on .*problem code 0", output)


def test_a_template_is_made_and_the_guest_is_removed(windows):
    path = "/var/tmp/pyinfra-kubevirt-template.qcow2"
    windows.sudo(f"rm -f {path}")
    windows.act("stop")
    windows.act("template", "--to", path)
    assert windows.sudo(f"head -c 3 {path}; rm {path}") == "QFI"
    windows.act("remove", "--confirm", NAME, "--delete-disks")
