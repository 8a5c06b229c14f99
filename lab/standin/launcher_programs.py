"""The programs in a launcher's compute container that reach its guest: virt-probe, virsh and od."""

import subprocess
import time
from base64 import b64decode
from pathlib import Path

from lab.standin import guest_agent, qemu_guest
from lab.standin.faults import Faults

_DISKS = "/var/run/kubevirt-private/vmi-disks"
_KEYS = {"KEY_ENTER": "ret"}


class ProgramFailed(Exception):
    pass


def run_in_launcher(folder: Path, domain: str, command: list[str], faults: Faults) -> str:
    """Return the program's output. `folder` is the launcher's, and `domain` its guest's name."""
    is_real = guest_agent.is_real(folder)
    match command:
        case ["virt-probe", "--domainName", name, _, seconds, "--command", path, "--", *words]:
            if name != domain or not (is_real or faults.agent_output):
                raise ProgramFailed("Failed executing the command")
            return _probe(folder, path, words, int(seconds)) if is_real else faults.agent_output
        case ["virsh", commands] if is_real:
            return "".join(_virsh(folder, domain, each.split()) for each in commands.split(";"))
        case ["od", *options, path] if is_real and path.startswith(_DISKS):
            file = folder / qemu_guest.DISKS / Path(path).parent.name
            return subprocess.run(["od", *options, file], capture_output=True, text=True).stdout
    raise ProgramFailed("executable file not found in $PATH")


def _probe(folder: Path, path: str, words: list[str], seconds: int) -> str:
    if any(character in word for word in (path, *words) for character in '"\\\n'):
        raise ProgramFailed("KubeVirt does not escape arguments, so the agent got broken JSON")
    deadline = time.monotonic() + seconds
    try:
        options = {"path": path, "arg": words, "capture-output": True}
        process = guest_agent.ask(folder, "guest-exec", **options)
        while not (status := guest_agent.ask(folder, "guest-exec-status", **process))["exited"]:
            if time.monotonic() > deadline:
                raise ProgramFailed("Timed out waiting for guest pid")
            time.sleep(0.2)
    except guest_agent.AgentError as error:
        raise ProgramFailed(str(error)) from None
    if status.get("exitcode"):
        raise ProgramFailed(f"command terminated with exit code {status['exitcode']}")
    return b64decode(status.get("out-data", "")).decode() + "\n"


def _virsh(folder: Path, domain: str, words: list[str]) -> str:
    if words[1:2] != [domain]:
        raise ProgramFailed("error: failed to get domain")
    try:
        match words:
            case ["reset", _]:
                qemu_guest.monitor(folder, "system_reset")
                return f"Domain '{domain}' was reset\n\n"
            case ["send-key", _, key]:
                qemu_guest.monitor(folder, "send-key", keys=[{"type": "qcode", "data": _KEYS[key]}])
                return "\n"
            case ["domblkstat", _]:
                drives = [each["stats"] for each in qemu_guest.monitor(folder, "query-blockstats")]
                keys = ("rd_bytes", "wr_bytes")
                return "".join(f" {key} {sum(each[key] for each in drives)}\n" for key in keys)
    except OSError as error:
        raise ProgramFailed(f"error: {error}") from None
    raise ProgramFailed(f"error: unknown command: '{words[0]}'")
