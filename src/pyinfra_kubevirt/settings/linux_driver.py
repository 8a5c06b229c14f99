"""The cloud config with which `gpu_driver="auto"` installs the guest agent and the driver."""

from importlib.resources import files
from typing import Any

_SCRIPT = "/usr/local/sbin/install-gpu-driver"


def driver_config() -> dict[str, Any]:
    script = files(__package__).joinpath("linux_driver.sh").read_text()
    return {
        "package_update": True,
        "packages": ["qemu-guest-agent"],
        "write_files": [{"path": _SCRIPT, "permissions": "0755", "content": script}],
        "runcmd": [[_SCRIPT]],
        "power_state": {"mode": "reboot", "condition": "test -e /run/gpu-driver-needs-reboot"},
    }
