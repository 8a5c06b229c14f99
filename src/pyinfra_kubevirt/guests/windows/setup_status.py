"""What setup.ps1 has written about its own progress."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pyinfra_kubevirt.findings import Finding

LOGS = r"C:\Windows\Setup\pyinfra-kubevirt"
_STEPS = {
    "setup": "Windows Setup",
    "registry": "turning off disk encryption and Fast Startup",
    "password": "erasing the copies of the answer file",
    "virtio": "installing the virtio drivers",
    "agent": "installing the guest agent",
    "settings": "setting the power, password and network options",
    "disk": "extending C:",
    "gpu-driver": "installing the GPU driver",
}
_LINE = re.compile(r"(began|ok|failed) ([-a-z0-9]{1,20})(?: (-?\w{1,20}))?", re.ASCII)


@dataclass(frozen=True)
class SetupStatus:
    step: str = ""
    """The last step that began, in words."""
    is_done: bool = False
    failures: tuple[tuple[str, str], ...] = ()
    """Each failed step, with its exit code, or `error` or `interrupted`."""

    @classmethod
    def parse(cls, lines: Sequence[str]) -> "SetupStatus":
        events = [match.groups("") for line in lines if (match := _LINE.fullmatch(line))]
        return cls(
            _in_words(events[-1][1]) if events else "",
            "done" in lines,
            tuple((step, code) for kind, step, code in events if kind == "failed"),
        )

    def findings(self, guest: str) -> Iterator[Finding]:
        for step, code in self.failures:
            outcomes = {"error": "failed", "interrupted": "was cut short by a reboot"}
            log = f"{step}.errors.log" if step.startswith("script-") else "setup.log"
            yield Finding(
                "install-step-failed",
                f"Windows is installed on guest {guest}, but {_in_words(step)} "
                + outcomes.get(code, f"ended with the exit code {code}"),
                f"Read {LOGS}\\{log} in the guest, and do that step there. No run repeats it.",
            )


def _in_words(step: str) -> str:
    return _STEPS.get(step, step.replace("-", " "))
