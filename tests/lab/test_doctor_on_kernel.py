"""The doctor and init on a real kernel and a real sudo. One boot serves all, in this order."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from lab.guest.disk import USER
from lab.guest.hardware import CARD, CROWDED_DISPLAY, CROWDED_NIC, DISPLAY_DRIVER, TWIN
from lab.guest.inventory import settings, write_inventory
from lab.guest.machine import LAB

pytestmark = pytest.mark.lab_full

DEVICES = "/sys/bus/pci/devices"


def run(program, *arguments):
    command = [Path(sys.executable).with_name(program), *arguments]
    options = {"cwd": LAB.parent, "stdin": subprocess.DEVNULL, "timeout": 300}
    result = subprocess.run(command, capture_output=True, text=True, **options)
    print(result.stdout, result.stderr)
    assert "Traceback" not in result.stderr
    return result


@pytest.fixture(scope="module")
def bare(bare):
    yield bare
    bare.reset()  # a hung unbind is no host to leave to other tests


@pytest.fixture
def doctor(bare, tmp_path):
    def diagnose(**changes):
        inventory = write_inventory(bare, tmp_path / "lab.py", **changes)
        (host,) = json.loads(run("pyinfra-kubevirt", "doctor", inventory, "--json").stdout)["hosts"]
        return host | {"said": {each["code"]: each["problem"] for each in host["findings"]}}

    return diagnose


def test_a_bare_host_breaks_at_the_drivers(bare, tmp_path):
    result = run("pyinfra-kubevirt", "doctor", write_inventory(bare, tmp_path / "lab.py"))
    assert result.returncode == 1
    assert result.stdout.startswith("lab: the first broken link is drivers")
    assert f"{CARD.display} [1234:1111] is on {DISPLAY_DRIVER}" in result.stdout


def test_the_card_beside_a_network_adapter_breaks_at_its_group(doctor):
    found = doctor(gpu_pci_addresses=CROWDED_DISPLAY, gpu_extra_functions=None)
    assert CROWDED_NIC in found["said"]["group-shared"]


def test_init_writes_an_inventory_whose_preview_succeeds(bare, tmp_path):
    login = [f"--data={k}={v}" for k, v in settings(bare).items() if k.startswith("ssh_")]
    output = tmp_path / "inventory.py"
    options = f"--output={output}", "--allow-reboot", "--data=allow_emulation=yes"
    assert run("pyinfra-kubevirt", "init", f"{USER}@lab", *login, *options).returncode == 0
    print(output.read_text())
    ((_, data),) = runpy.run_path(str(output))["hosts"]
    assert (data["gpu_pci_addresses"], data["gpu_extra_functions"]) == (
        [CARD.display],
        [CARD.audio],
    )
    stages = "deploys/s00_host.py", "deploys/s01_preflight.py"
    assert run("pyinfra", "--dry", output, *stages).returncode == 0


def test_a_binding_by_hand_is_not_persistent_and_a_hung_unbind_is_named(bare, doctor):
    bare.sudo(
        f"modprobe vfio-pci; for each in {TWIN.display} {TWIN.audio}; do "
        f"echo vfio-pci > {DEVICES}/$each/driver_override; "
        f"echo $each > {DEVICES}/$each/driver/unbind; echo $each > /sys/bus/pci/drivers_probe; done"
    )
    twin = {"gpu_pci_addresses": TWIN.display, "gpu_extra_functions": TWIN.audio}
    assert {"binding-not-persistent", "rival-driver"} <= doctor(**twin)["said"].keys()

    hang = (
        "from lab.standin.card import open_card\n"
        f"with open_card('{TWIN.display}'):\n"
        f"    open('{DEVICES}/{TWIN.display}/driver/unbind', 'wb', 0).write(b'{TWIN.display}')"
    )
    bare.sudo("cat > /run/hang.py", stdin=hang)
    bare.sudo("systemd-run -E PYTHONPATH=/opt/lab python3 /run/hang.py")
    bare.wait_until("the unbind", lambda: bare.driver(TWIN.display) is None)
    found = doctor(**twin)
    assert TWIN.display in found["said"]["driver-stuck"]
    assert "python3" in found["cards"][0]["held_by"][0]


def test_sudo_with_a_password_is_used_if_given_and_never_asked_for(bare, doctor):
    bare.sudo(
        f"chpasswd; sed -i s/NOPASSWD:// /etc/sudoers.d/{USER}", stdin=f"{USER}:it's $(mine)\n"
    )
    without = doctor()
    assert {"needs-root", "wrong-driver"} <= without["said"].keys()
    assert without["links"]["cluster"] == "not checked"
    assert "cluster-absent" in doctor(_sudo_password="it's $(mine)")["said"]
