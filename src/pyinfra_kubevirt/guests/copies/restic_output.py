"""What restic's messages mean."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress

from pyinfra_kubevirt.findings import Finding
from pyinfra_kubevirt.objects import Object
from pyinfra_kubevirt.redaction import without_url_secrets

# Shorter values are such as `1` or `off`, and masking them would garble a message.
_SHORTEST_SECRET = 4
_NOT_OPENED = "Is there a repository at the following location|repository does not exist"
_NOT_THERE = r"does not exist|doesn't exist|no such file|\b404\b|BlobNotFound|Object Not Found"
_DAMAGED = (
    "ciphertext verification failed|invalid data returned|hash does not match|wrong data returned"
    r"|not found in (?:repository|index)|unknown blob|Unexpected content|Load\(<data/.*"
    rf"(?:{_NOT_THERE}|unexpected EOF|too short)|path .* not found in snapshot"
)


def is_absent(errors: str) -> bool:
    """Tell whether restic reached the repository's place and found nothing there."""
    return bool(re.search(_NOT_OPENED, errors) and re.search(_NOT_THERE, errors))


def is_locked(errors: str) -> bool:
    return "repository is already locked" in errors


def failure(doing: str, errors: str, secrets: Iterable[str] = ()) -> Finding:
    """Return the finding for what restic wrote to its standard error, with `secrets` masked."""
    said = errors
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            said = said.replace(secret, "***")
    said = "\n".join(line[:400] for line in without_url_secrets(said).strip().splitlines()[-8:])
    problem = f"{doing} failed:\n{said or 'restic gave no answer in time, or was ended'}"
    if "wrong password" in errors:
        remedy = "Set backup_password to the password that the repository was created with."
        return Finding("backup-password-wrong", problem, remedy)
    if is_locked(errors):
        remedy = "Let the other restic finish, and run again. If it is dead, run `restic unlock`."
        return Finding("backup-repository-locked", problem, remedy)
    if re.search("no space left on device|quota exceeded|minimum free drive", errors, re.I):
        return Finding("disk-short", problem, "Free some space there, and run again.")
    if re.search(_DAMAGED, errors):
        return damaged(problem)
    if not said or re.search(f"{_NOT_OPENED}|dial tcp|unable to open repository", errors):
        remedy = "Check backup_repository and backup_environment, and that the host reaches it."
        return Finding("backup-repository-unreachable", problem, remedy)
    return Finding("backup-failed", problem, "Fix the cause above, and run again.")


def damaged(problem: str) -> Finding:
    return Finding(
        "backup-damaged",
        problem,
        "Use another backup, with --from. Backups share data, so run `restic check --read-data` "
        "on the repository, and follow its advice.",
    )


def last_message(output: str, kind: str) -> Object:
    """Return the last message of a kind in the output of `restic backup --json`, if any."""
    for line in reversed(output.splitlines()):
        with suppress(ValueError, RecursionError):
            message = json.loads(line[line.index("{") :])
            if message.get("message_type") == kind:
                return dict(message)
    return {}
