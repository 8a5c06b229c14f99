"""Our scripts as commands for a guest's agent.

KubeVirt puts a command into JSON without escaping it, so each script travels in base64.
"""

from base64 import b64encode
from importlib.resources import files


def script_text(name: str) -> str:
    return files(__package__).joinpath(name).read_text()


def command_for(script: str) -> list[str]:
    """Return the command that runs one of the scripts in this folder."""
    text = script_text(script)
    if script.endswith(".ps1"):
        encoded = b64encode(text.encode("utf-16-le")).decode()
        return ["powershell.exe", "-NoProfile", "-NonInteractive", "-EncodedCommand", encoded]
    return ["/bin/sh", "-c", f"echo {b64encode(text.encode()).decode()} | base64 -d | sh"]


def whole_answer(output: str) -> list[str] | None:
    """Return the lines before a script's last word, or None if the script did not get that far."""
    lines = [line.strip() for line in output.splitlines()]
    return lines[: lines.index("end")] if "end" in lines else None
