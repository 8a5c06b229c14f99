"""A guest that really boots from its instance's disks, under QEMU, OVMF and swtpm."""

import json
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from lab.standin import guest_agent, qemu_devices
from lab.standin.api import Object
from lab.standin.guest import Guest
from lab.standin.objects import dig
from lab.standin.processes import end, free_port, spawn

_SSH_PORT = "ssh-port"
REPEAT_SHUTDOWN_SECONDS = 5


def ssh_port(folder: Path) -> int | None:
    """The loopback port that leads to port 22 of the guest in this launcher's folder."""
    file = folder / _SSH_PORT
    return int(file.read_text()) if file.exists() else None


class QemuGuest(Guest):
    """It holds its cards on the host like any other guest, but does not see them."""

    has_agent = False
    has_ended = False
    shut_down_cleanly = False
    _asked_at = float("-inf")

    def start(
        self,
        vmi: Object,
        claims: Mapping[str, Path],
        state: Path | None,
        user_data: str,
        changed: Callable[[], None],
    ) -> None:
        """Start QEMU, or raise OSError.

        `claims` has each claim's folder by name, and `state` is that of the state claim.
        `changed` is called when the agent comes or goes, and when the guest ends.
        """
        folder, port = self.folder, free_port("127.0.0.1")
        files = {}
        for volume in dig(vmi, "spec.volumes", []):
            if claim := qemu_devices.claim_of(volume):
                files[volume["name"]] = claims[claim] / "disk.img"
            elif "cloudInitNoCloud" in volume:
                files[volume["name"]] = qemu_devices.cloud_init_disk(vmi, user_data, folder)
        options = [
            *qemu_devices.board(vmi),
            *qemu_devices.firmware(vmi, state or folder, folder),
            *qemu_devices.network(vmi, port),
            *qemu_devices.drives(vmi, files),
        ]
        if tpm_folder := qemu_devices.tpm_folder(vmi, state or folder, folder):
            self._start_swtpm(tpm_folder)
            options += qemu_devices.tpm(vmi)
        with (folder / "qemu.log").open("w") as log:
            qemu = spawn(
                *("qemu-system-x86_64", "-nodefaults", "-display", "none", "-qmp", "stdio"),
                *options,
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
            )
        self._held.callback(end, qemu)
        assert qemu.stdin and qemu.stdout
        self._monitor = self._held.enter_context(qemu.stdin)
        self._tell_qemu("qmp_capabilities")
        if not any(b'"return"' in line for line in qemu.stdout):
            raise OSError(f"QEMU ended: {(folder / 'qemu.log').read_text().strip()}")
        (folder / _SSH_PORT).write_text(str(port))
        self._held.callback((folder / _SSH_PORT).unlink, missing_ok=True)
        threading.Thread(target=self._follow, args=(qemu.stdout, changed), daemon=True).start()

    def ask_to_shut_down(self) -> None:
        """Through the agent or else the power button, and again every few seconds."""
        if time.monotonic() - self._asked_at >= REPEAT_SHUTDOWN_SECONDS:
            self._asked_at = time.monotonic()
            threading.Thread(target=self._signal_shutdown, daemon=True).start()

    def _signal_shutdown(self) -> None:
        with suppress(guest_agent.AgentError):
            if self.has_agent:
                guest_agent.ask(self.folder, "guest-shutdown")
                return
        self._tell_qemu("system_powerdown")

    def _tell_qemu(self, command: str) -> None:
        with suppress(OSError, ValueError):  # it has ended, which `_follow` reports
            self._monitor.write(json.dumps({"execute": command}).encode() + b"\n")

    def _follow(self, events: IO[bytes], changed: Callable[[], None]) -> None:
        with events:
            for message in map(json.loads, events):
                if message.get("event") == "VSERPORT_CHANGE":
                    self.has_agent = message["data"]["open"]
                    changed()
                elif message.get("event") == "SHUTDOWN":
                    self.shut_down_cleanly = message["data"]["guest"]
        self.has_ended = True
        changed()

    def _start_swtpm(self, state: Path) -> None:
        control, log = self.folder / qemu_devices.TPM_SOCKET, self.folder / "swtpm.log"
        control.unlink(missing_ok=True)
        with log.open("w") as output:
            swtpm = spawn(
                *("swtpm", "socket", "--tpm2", "--tpmstate", f"dir={state},mode=0600"),
                *("--ctrl", f"type=unixio,path={control.name}", "--terminate"),
                cwd=self.folder,
                stdout=output,
            )
        self._held.callback(end, swtpm)
        while not control.exists():
            if swtpm.poll() is not None:
                raise OSError(f"swtpm ended: {log.read_text().strip()}")
            time.sleep(0.02)
