"""`gpu_driver="auto"`: cloud-init's own code merges and validates it, and sh runs its script."""

import json
import subprocess
import sys

import pytest

from lab.programs import ensure
from lab.standin import sandbox
from lab.unpacked import unpacked
from pyinfra_kubevirt import Settings
from pyinfra_kubevirt.settings.linux_driver import driver_config
from tests.unit.guests.test_ssh_keys import DESK

MERGE_AND_VALIDATE = """
import json, sys
from cloudinit import helpers, user_data
from cloudinit.config import schema
from cloudinit.handlers.cloud_config import CloudConfigPartHandler

paths = helpers.Paths({})
handler = CloudConfigPartHandler(paths)
for part in user_data.UserDataProcessor(paths).process(sys.stdin.read()).walk():
    if part.get_content_type() == "text/cloud-config":
        handler.handle_part({}, "", "part", part.get_payload(decode=True).decode(), "", dict(part))
schema.validate_cloudconfig_schema(handler.cloud_buf, strict=True)
print(json.dumps(handler.cloud_buf))
"""
OWN = "#cloud-config\npackages: [git]\nruncmd: [nvidia-smi]\npower_state: {mode: poweroff}\n"


def as_cloud_init_reads(**keys):
    entry = {"name": "a", "os": "linux", "image_url": "http://a/b", "gpu_driver": "auto"}
    (guest,) = Settings.from_data({"guests": [entry | keys]}).guests
    return subprocess.run(
        [sys.executable, "-c", MERGE_AND_VALIDATE],
        env={"PYTHONPATH": str(unpacked("cloud-init") / "usr/lib/python3/dist-packages")},
        input=guest.user_data.get_secret_value(),
        capture_output=True,
        text=True,
    )


def merged(**keys):
    result = as_cloud_init_reads(**keys)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_alone_it_is_a_valid_cloud_config_and_the_schema_can_fail():
    assert merged() == driver_config()
    assert (
        "SchemaValidationError"
        in as_cloud_init_reads(cloud_init="#cloud-config\nbootcmd: 1").stderr
    )


def test_it_adds_to_the_users_data_and_replaces_none_of_it():
    config = merged(cloud_init=OWN, ssh_keys=[DESK])
    assert config["packages"] == ["qemu-guest-agent", "git"]
    assert config["runcmd"] == [*driver_config()["runcmd"], "nvidia-smi"]
    assert config["power_state"]["mode"] == "poweroff"
    assert config["ssh_authorized_keys"] == [DESK]


def installs(folder, system, card):
    """Run the script on a machine with this card. Return what it asked of its programs."""
    for name in "bin", "run", "card", "etc/apt/sources.list.d":
        (folder / name).mkdir(parents=True)
    (folder / "etc/os-release").write_text(f"ID={system}\nVERSION_ID=13\n")
    (folder / "etc/apt/sources.list.d/debian.sources").write_text("Components: main\n")
    for name, value in zip(
        ("vendor", "device", "class"), (*card.split(":"), "030000"), strict=True
    ):
        (folder / "card" / name).write_text(f"0x{value}\n")
    for name in "apt-get", "ubuntu-drivers", "systemctl", "debconf-set-selections", "dpkg-query":
        answer = "installed libnvidia-compute-580-server" if system == "ubuntu" else ""
        said = answer if name == "dpkg-query" else f"{name} $*"
        (folder / "bin" / name).write_text(f'#!/bin/sh\necho "{said}"\n')
        (folder / "bin" / name).chmod(0o755)
    places = {
        "card": "/sys/bus/pci/devices/0000:09:00.0",
        "etc": "/etc",
        "run": "/run",
        "bin": "/opt",
    }
    command = [
        *(ensure() / "bwrap", *sandbox.ISOLATED, *sandbox.system_programs(), "--dev", "/dev"),
        *(word for name, place in places.items() for word in ("--bind", folder / name, place)),
        *("--setenv", "PATH", "/opt:/usr/bin:/bin", "sh", "-c"),
        driver_config()["write_files"][0]["content"],
    ]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("system", "card", "package"),
    [
        ("ubuntu", "10de:26b9", "nvidia-utils-580-server"),
        ("ubuntu", "1002:744c", "linux-image-generic"),
        ("debian", "10de:1db4", "nvidia-kernel-dkms"),
        ("debian", "1002:744c", "firmware-amd-graphics"),
    ],
)
def test_the_script_installs_what_suits_the_card(tmp_path, system, card, package):
    assert package in installs(tmp_path, system, card).split()
    assert (tmp_path / "run/gpu-driver-needs-reboot").exists()


def test_an_emulated_display_gets_no_driver_and_no_reboot(tmp_path):
    assert "apt-get" not in installs(tmp_path, "debian", "1234:1111")
    assert not (tmp_path / "run/gpu-driver-needs-reboot").exists()


@pytest.mark.parametrize(("system", "cause"), [("debian", "too old"), ("fedora", "is fedora")])
def test_the_script_says_why_it_has_no_driver(tmp_path, system, cause):
    with pytest.raises(subprocess.CalledProcessError) as failure:
        installs(tmp_path, system, "10de:2b85")
    assert cause in failure.value.stderr
