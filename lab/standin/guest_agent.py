"""Commands to the agent in a guest that runs under QEMU, sent as libvirt sends them."""

import json
import os
import secrets
import socket
import threading
from pathlib import Path
from typing import Any

SOCKET = "agent.sock"
_SECONDS = 30
_one_at_a_time = threading.Lock()  # QEMU serves a single client on the agent's channel


class AgentError(Exception):
    """The agent refused a command, or did not answer."""


def is_real(folder: Path) -> bool:
    """Whether the guest of this launcher's folder runs under QEMU."""
    return (folder / SOCKET).exists()


def ask(folder: Path, command: str, **arguments: object) -> Any:
    """Run a command such as `guest-fsfreeze-freeze`, and return its result."""
    try:
        with _one_at_a_time, connect(folder) as channel, channel.makefile("rb") as answers:
            # The channel may still hold an answer that an earlier client did not wait for.
            token = secrets.randbits(31)
            channel.sendall(_line("guest-sync", id=token))
            if not any(str(token).encode() in line for line in answers):
                raise AgentError("Guest agent is not responding")
            channel.sendall(_line(command, **arguments))
            if command == "guest-shutdown":  # it has no answer
                return None
            answer = json.loads(answers.readline())
    except (OSError, ValueError) as error:
        raise AgentError(f"Guest agent is not responding: {error}") from error
    if "error" in answer:
        raise AgentError(answer["error"]["desc"])
    return answer["return"]


def _line(command: str, **arguments: object) -> bytes:
    return json.dumps({"execute": command, "arguments": arguments}).encode() + b"\n"


def connect(folder: Path, name: str = SOCKET) -> socket.socket:
    # Through a descriptor, because a socket's path may have only 107 bytes.
    descriptor = os.open(folder, os.O_PATH)
    channel = socket.socket(socket.AF_UNIX)
    channel.settimeout(_SECONDS)
    try:
        channel.connect(f"/proc/self/fd/{descriptor}/{name}")
    except OSError:
        channel.close()
        raise
    finally:
        os.close(descriptor)
    return channel
