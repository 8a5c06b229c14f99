"""What sudo and sudo-rs say when they do not run a command."""

from pyinfra.connectors import util

# pyinfra 3.10 knows this line only as early versions word it, starting with "sudo-rs:".
_WANTS_A_PASSWORD = "sudo: interactive authentication is required"


def recognise_sudo_rs() -> None:
    """Have pyinfra ask for the password when Ubuntu 26.04's sudo wants one."""
    known = util.SUDO_PASSWORD_REQUIRED_LINES
    if _WANTS_A_PASSWORD not in known:
        util.SUDO_PASSWORD_REQUIRED_LINES = (*known, _WANTS_A_PASSWORD)  # type: ignore[assignment]


def remedy_for(output: str) -> str | None:
    """Return what to do if a failed command's output is sudo's refusal, and None if it is not."""
    if "invalid option provided\nusage: sudo " in output:
        return (
            "This sudo-rs lacks an option that pyinfra uses. To take a password it must be "
            "version 0.2.11 or later. Upgrade it, use the original sudo, or log in as root."
        )
    if output.lstrip().startswith(("sudo", "Sorry, try again")) or "sudo: not found" in output:
        return "Log in as root or as a user with sudo; give its password as _sudo_password."
    return None
