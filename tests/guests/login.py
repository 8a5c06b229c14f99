"""Logs in to a guest that really boots on the rig."""

import shlex
import subprocess
import time

from lab.rig.host import write_key

BOOT_SECONDS = 600


class Login:
    """A key that only `ssh_keys` brings into the guest."""

    def __init__(self, folder):
        self._key = folder / "key"
        self.public_key = write_key(self._key)

    def run(self, rig, name, script):
        """Wait for the guest to answer SSH through its Service, and run a script there as root."""
        port = rig.api.get("Service", f"{name}-ssh", "vms")["spec"]["ports"][0]["nodePort"]
        client = [
            *(rig.server.bin / "ssh", "-Fnone", "-i", self._key, "-p", str(port)),
            *("-oBatchMode=yes", "-oIdentitiesOnly=yes", "-oKexAlgorithms=curve25519-sha256"),
            *("-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null", "-oLogLevel=ERROR"),
            *("-oConnectTimeout=10", f"debian@{rig.hosts[0].address}"),
            f"echo logged in; sudo sh -ec {shlex.quote(script)}",
        ]
        deadline = time.monotonic() + BOOT_SECONDS
        while True:
            result = subprocess.run(
                client,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=BOOT_SECONDS,
            )
            if result.stdout.startswith("logged in\n"):
                assert result.returncode == 0, f"`{script}` failed in {name}:\n{result.stderr}"
                return result.stdout.splitlines()[1:]
            assert time.monotonic() < deadline, f"{result.stderr}\n{_consoles(rig)}"
            time.sleep(2)


def _consoles(rig):
    logs = rig.hosts[0].path("/run/standin").glob("*/console")
    return "\n".join(log.read_text(errors="replace")[-2000:] for log in logs)
