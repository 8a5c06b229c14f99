"""The names that users give to guests, snapshots and backups, and the guests' volumes' names."""

import re

from pydantic import TypeAdapter, ValidationError

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.settings.guest_values import GuestName


def checked_guest_name(name: object) -> str:
    try:
        return TypeAdapter(GuestName).validate_python(name)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise _bad(name, "a guest's name", reason) from None


def checked_label(label: object) -> str:
    if not (isinstance(label, str) and re.fullmatch(r"[A-Za-z0-9][\w.-]{0,62}", label, re.ASCII)):
        expected = "expected at most 63 letters, digits and . - _, starting with a letter or digit"
        raise _bad(label, "a snapshot's label", expected)
    return label


def checked_backup_id(given: object) -> str:
    if not (isinstance(given, str) and re.fullmatch(r"[0-9a-f]{8,64}", given)):
        raise _bad(given, "a backup's id", "expected the 8 hex digits that `guest backups` shows")
    return given


def require_confirmed(name: str, confirm: object, loss: str) -> None:
    if confirm != name:
        raise Refusal.of(
            "not-confirmed",
            f"this would {loss}, and --confirm does not name guest {name}",
            f"If that is what you want, add: --confirm {name}",
        )


def renamed(name: str, old: str, new: str) -> str:
    """Return the name of a guest's volume or Secret, for a guest of another name."""
    return new + name.removeprefix(old) if name.startswith(f"{old}-") else name


def _bad(given: object, what: str, reason: str) -> Refusal:
    return Refusal.of("bad-name", f"{given!r} is not {what}: {reason}", "Correct the name.")
