"""A guest that really boots from its instance's disks, under QEMU, OVMF and swtpm."""

import json
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from lab.standin import guest_agent, qemu_devices
from lab.standin.api import Object
from lab.standin.guest import Guest
from lab.standin.objects import dig
from lab.standin.processes import end, free_port, spawn

DISKS = "disks"
"""In a launcher's folder: a link to each volume's image."""
_MONITOR = "monitor.sock"
_GUEST_PORTS = (22, 3389)
REPEAT_SHUTDOWN_SECONDS = 5


def forwarded_port(folder: Path, port: int) -> int | None:
    """The loopback port that leads to a port of the guest in this launcher's folder."""
    file = folder / f"port-{port}"
    return int(file.read_text()) if file.exists() else None


def monitor(folder: Path, command: str, **arguments: object) -> Any:
    """Give QEMU a command, as libvirt would, and return its result. Raises OSError."""
    with guest_agent.connect(folder, _MONITOR) as channel, channel.makefile("rb") as lines:
        answers = (each for each in map(json.loads, lines) if {"return", "error"} & set(each))
        for request in ("qmp_capabilities", {}), (command, arguments):
            channel.sendall(json.dumps({"execute": request[0], "arguments": request[1]}).encode())
            if "return" not in (answer := next(answers, {})):
                raise OSError(f"{request[0]}: {answer}")
    return answer["return"]


class QemuGuest(Guest):
    """It holds its cards on the host like any other guest, and sees an emulated one for each."""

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
        answer_files: Mapping[str, bytes],
        changed: Callable[[], None],
    ) -> None:
        """Start QEMU, or raise OSError.

        `claims` has each claim's folder by name, and `state` is that of the state claim.
        `changed` is called when the agent comes or goes, and when the guest ends.
        """
        folder, ports = self.folder, {port: free_port("127.0.0.1") for port in _GUEST_PORTS}
        files = {}
        for volume in dig(vmi, "spec.volumes", []):
            if claim := qemu_devices.claim_of(volume):
                files[volume["name"]] = claims[claim] / "disk.img"
            elif "cloudInitNoCloud" in volume:
                files[volume["name"]] = qemu_devices.cloud_init_disk(vmi, user_data, folder)
            elif "sysprep" in volume or "containerDisk" in volume:
                # The drivers on a container disk are for the real Windows, so that CD is empty.
                content = answer_files if "sysprep" in volume else {}
                files[volume["name"]] = qemu_devices.cd_of(folder / volume["name"], content)
        (folder / DISKS).mkdir(exist_ok=True)
        for name, file in files.items():
            (folder / DISKS / name).unlink(missing_ok=True)
            (folder / DISKS / name).symlink_to(file)
        options = [
            *("-qmp", f"unix:{_MONITOR},server=on,wait=off"),
            *qemu_devices.displays(len(self.cards)),
            *qemu_devices.board(vmi),
            *qemu_devices.firmware(vmi, state or folder, folder),
            *qemu_devices.network(vmi, ports),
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
        for inside, outside in ports.items():
            (folder / f"port-{inside}").write_text(str(outside))
            self._held.callback((folder / f"port-{inside}").unlink, missing_ok=True)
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
