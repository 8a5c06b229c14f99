"""The running guest: start it, talk to it, stop it, and keep checkpoints of its disk."""

import io
import json
import re
import shlex
import shutil
import socket
import subprocess
import tarfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lab import programs
from lab.guest import hardware
from lab.guest.cache import recipe_key
from lab.guest.disk import USER, base_disk
from lab.guest.supplies import supplies_disk
from lab.guest.tools import LabError, install_for_the_guest, run, say
from lab.rig.images import make_qcow2

LAB = Path(__file__).parents[1]
IMAGE_PATH = f"/home/{USER}/guest.qcow2"
PATIENCE = 1200  # under emulation, a cluster can take ten minutes to return from a reboot


class Guest:
    """One guest, whose state lives in the cache so that any process can pick it up."""

    emulated_cpu = hardware.PLAIN_CPU
    module = "lab.guest"
    """Run with `python -m`, it drives this guest."""
    code: tuple[Path, ...] = (LAB / "__init__.py", LAB / "standin", LAB / "guest" / "inside")
    """What is copied into the guest's /opt/lab."""
    units: tuple[str, ...] = ("lab-standin.path",)
    """The lab's systemd units that are enabled in the guest, besides its mirror."""

    def __init__(self, name: str = "guest") -> None:
        self.folder = programs.cache() / name
        self.disk = self.folder / "disk.qcow2"
        self.console_log = self.folder / "console.log"
        self.ssh_config = self.folder / "ssh_config"
        self.key = self.folder / "key"
        self.known_hosts = self.folder / "known_hosts"
        self._monitor = self.folder / "monitor"
        self._pid_file = self.folder / "pid"

    @property
    def running(self) -> bool:
        try:
            command = Path("/proc", self._pid_file.read_text().strip(), "cmdline").read_bytes()
        except OSError:
            return False
        return bytes(self._pid_file) in command  # the number may since have gone to another process

    @property
    def ssh_port(self) -> int:
        return int((self.folder / "port").read_text())

    def public_key(self) -> str:
        return run("ssh-keygen", "-y", "-f", self.key)

    def up(self) -> None:
        """Build what is missing, boot unless running, and bring the lab's code there up to date."""
        if not self.running:
            self._start()
        self.wait_until("SSH", lambda: self.ssh("true").returncode == 0)
        self._send_code()
        if self.ssh(f"test -e {IMAGE_PATH}").returncode:
            content = self.vm_image().read_bytes()
            self._send(content, f"install -o {USER} -m 644 /dev/stdin {IMAGE_PATH}")

    def supplies(self) -> Path:
        """The disk of packages and container images that the guest's mirror serves."""
        return supplies_disk()

    def vm_image(self) -> Path:
        """The disk image that the deploy makes a VM from."""
        return make_qcow2(self.folder / "image.qcow2")

    def run_qemu(self, *arguments: str | Path) -> None:
        run("qemu-system-x86_64", *arguments)

    def stop(self, *, cleanly: bool = True) -> None:
        """Power off, keeping the disk. Not `cleanly` is a power cut."""
        if not self.running:
            return
        if cleanly:
            # An orderly shutdown waits minutes for containers; flushed filesystems are enough.
            self.ssh("sudo sh -c 'sync; echo u > /proc/sysrq-trigger; sleep 1'", timeout=60)
        self.monitor("quit")
        while self.running:
            time.sleep(0.1)

    def reset(self) -> None:
        """Throw the disk away; the next boot is a bare host."""
        self.stop(cleanly=False)
        self.disk.unlink(missing_ok=True)

    def save(self, name: str) -> None:
        """Power off and keep a copy of the disk."""
        checkpoint = self._checkpoint(name)
        if not self.disk.exists():
            raise LabError("there is no guest disk to save. Run `up` first.")
        self.stop()
        checkpoint.parent.mkdir(exist_ok=True)
        shutil.copyfile(self.disk, checkpoint.with_suffix(".partial")).rename(checkpoint)

    def has_checkpoint(self, name: str) -> bool:
        return self._checkpoint(name).exists()

    def restore(self, name: str) -> None:
        """Replace the disk with a saved one; the next boot starts from there."""
        checkpoint = self._checkpoint(name)
        if not checkpoint.exists():
            known = ", ".join(sorted(path.stem for path in checkpoint.parent.glob("*.qcow2")))
            raise LabError(f"no checkpoint is named {name!r}. Saved: {known or 'none'}.")
        self.reset()
        self.folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(checkpoint, self.disk)

    def reboot(self) -> None:
        before = self.boot_id()
        self.ssh("sudo systemctl reboot")
        read = "cat /proc/sys/kernel/random/boot_id"
        self.wait_until("the reboot", lambda: self.ssh(read).stdout.strip() not in ("", before))

    def boot_id(self) -> str:
        return self.sudo("cat /proc/sys/kernel/random/boot_id").strip()

    def driver(self, address: str) -> str | None:
        link = self.ssh(f"readlink /sys/bus/pci/devices/{address}/driver || true")
        link.check_returncode()
        return Path(link.stdout.strip()).name or None

    def plug_oversized_device(self) -> None:
        """Add a device with a BAR that the kernel cannot assign, until the guest is stopped."""
        self.monitor("device_add", **hardware.OVERSIZED_DEVICE)
        # The device shows before its BARs are placed. Those that fit come after the large one.
        seen = f"grep -qv -m1 '^0x0* ' /sys/bus/pci/devices/{hardware.OVERSIZED_ADDRESS}/resource"
        self.wait_until("the device", lambda: self.ssh(seen).returncode == 0)

    def ssh_command(self) -> list[str]:
        if not self.running:
            raise LabError(f"the guest is not running. Start it with `python -m {self.module} up`.")
        return ["ssh", "-F", str(self.ssh_config), "lab"]

    def ssh(
        self, script: str, *, stdin: str = "", timeout: float = 900
    ) -> subprocess.CompletedProcess[str]:
        """Run a script as the sudo user. A timeout looks like a lost connection: exit 255."""
        command = [*self.ssh_command(), script]
        try:
            return subprocess.run(
                command, input=stdin, capture_output=True, text=True, timeout=timeout
            )
        except subprocess.TimeoutExpired:
            return subprocess.CompletedProcess(command, 255, "", f"no answer in {timeout} s")

    def sudo(self, script: str, *, stdin: str = "") -> str:
        """Run a script as root and return its output. It must succeed."""
        result = self.ssh(f"sudo sh -ec {shlex.quote(script)}", stdin=stdin)
        if result.returncode:
            raise LabError(f"in the guest, `{script}` exited {result.returncode}:\n{result.stderr}")
        return result.stdout

    def monitor(self, command: str, **arguments: str | int) -> Any:
        """Send one QMP command to QEMU."""
        # QEMU serves one client at a time, and an open stream would keep the connection alive.
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rw") as stream:
            connection.connect(str(self._monitor))
            reply: dict[str, Any] = {}
            for name, values in (("qmp_capabilities", {}), (command, arguments)):
                print(json.dumps({"execute": name, "arguments": values}), file=stream, flush=True)
                replies = (json.loads(line) for line in stream)
                reply = next((r for r in replies if r.keys() & {"return", "error"}), {})
                if "error" in reply:
                    raise LabError(f"QEMU refused {name}: {reply['error']['desc']}")
            return reply.get("return")

    def wait_until(self, what: str, done: Callable[[], bool], pause: float = 1) -> None:
        deadline = time.monotonic() + PATIENCE
        while self.running and time.monotonic() < deadline:
            if done():
                return
            time.sleep(pause)
        raise LabError(
            f"gave up waiting for {what}. The guest's console is in {self.console_log}, and "
            "QEMU's own messages are in qemu.log beside it."
        )

    def _checkpoint(self, name: str) -> Path:
        if not re.fullmatch(r"[\w-]+", name):
            raise LabError(f"a checkpoint's name takes letters, digits, - and _, not {name!r}.")
        return self.folder / "checkpoints" / f"{name}.qcow2"

    def _start(self) -> None:
        install_for_the_guest()
        self.folder.mkdir(parents=True, exist_ok=True)
        if not self.disk.exists():
            base = base_disk() / "disk.qcow2"
            run("qemu-img", "create", "-f", "qcow2", "-F", "qcow2", "-b", base, self.disk)
        supplies = self.supplies()
        self._write_ssh_files()
        say("Booting the guest" + ("" if hardware.has_kvm() else " under emulation (no KVM here)"))
        self.run_qemu(
            *hardware.qemu_arguments(self.disk, supplies, self.ssh_port, self.emulated_cpu),
            *("-serial", f"file:{self.console_log}"),
            *("-qmp", f"unix:{hardware.escaped(self._monitor)},server=on,wait=off"),
            # Without a log file, a daemon's last words are lost when it crashes.
            *("-daemonize", "-pidfile", self._pid_file, "-D", self.folder / "qemu.log"),
        )

    def _write_ssh_files(self) -> None:
        # The keys belong to the base under this disk, which may be older than today's recipe.
        about = json.loads(run("qemu-img", "info", "--output=json", self.disk))
        base = Path(about["backing-filename"]).parent
        shutil.copy(base / "user_key", self.key)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        (self.folder / "port").write_text(str(port))
        self.known_hosts.write_text(f"[127.0.0.1]:{port} {(base / 'host_key.pub').read_text()}")
        self.ssh_config.write_text(
            f"Host lab\n  HostName 127.0.0.1\n  Port {port}\n  User {USER}\n"
            f'  IdentityFile "{self.key}"\n  IdentitiesOnly yes\n'
            f'  UserKnownHostsFile "{self.known_hosts}"\n  BatchMode yes\n  LogLevel ERROR\n'
            "  ConnectTimeout 15\n  ServerAliveInterval 30\n  KexAlgorithms curve25519-sha256\n"
        )

    def _send_code(self) -> None:
        key = recipe_key(self.code)
        if self.ssh("cat /opt/lab/key").stdout == key:
            return
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            for path in self.code:
                archive.add(path, path.relative_to(LAB.parent), filter=_without_bytecode)
        script = (
            "rm -rf /opt/lab; mkdir /opt/lab; tar -xom -C /opt/lab; "
            f"sh /opt/lab/lab/guest/inside/install.sh {' '.join(self.units)}; "
            f"printf {key} > /opt/lab/key"
        )
        self._send(buffer.getvalue(), script)

    def _send(self, content: bytes, script: str) -> None:
        command = [*self.ssh_command(), f"sudo sh -ec {shlex.quote(script)}"]
        if subprocess.run(command, input=content).returncode:
            raise LabError(f"could not set the guest up: `{script}` failed.")


def _without_bytecode(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if "__pycache__" in entry.name else entry
