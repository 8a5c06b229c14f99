"""Settings for backups, and for a restore of the whole host."""

import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, SecretStr

from pyinfra_kubevirt.settings.values import Positive, Section, text

_UNITS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_BACKENDS = "azure|b2|gs|rclone|rest|s3|sftp|swift"


def _secret(value: object) -> str:
    typed = value.get_secret_value() if isinstance(value, SecretStr) else text(value)
    if not typed or "\0" in typed:
        raise ValueError("expected text that is not empty and has no NUL character")
    return typed


def _repository(value: object) -> str:
    location = text(value).strip().removeprefix("local:")
    if not re.fullmatch(rf"(?:/|(?:{_BACKENDS}):)[^\x00-\x1f]+", location):
        raise ValueError(
            "expected an absolute path on the host, or a location that restic takes, such as "
            "s3:https://nas.example.com/backups or sftp:backup@nas:/srv/restic"
        )
    return location


def _variables(value: object) -> object:
    for name in value if isinstance(value, Mapping) else ():
        if not re.fullmatch(r"[A-Za-z_]\w*", str(name), re.ASCII):
            raise ValueError("expected names of environment variables as its keys")
        if name.startswith(("RESTIC_REPOSITORY", "RESTIC_PASSWORD")):
            raise ValueError(f"expected backup_repository and backup_password in place of {name}")
    return value


def _policy(value: object) -> object:
    return {"last": value} if isinstance(value, int) else value


def _age(value: object) -> timedelta:
    if isinstance(value, timedelta) and value > timedelta():
        return value
    found = re.fullmatch(r"([1-9]\d{0,4}) ?([mhdw])", str(value).strip(), re.ASCII)
    if found is None:
        raise ValueError("expected a number of minutes, hours, days or weeks, such as 26h or 8d")
    return timedelta(**{_UNITS[found[2]]: int(found[1])})


def _backup_id(value: object) -> str:
    # pyinfra's --data makes a number of an id that has no letters.
    typed = f"{value:08}" if type(value) is int else value
    if not (isinstance(typed, str) and re.fullmatch(r"[0-9a-f]{8,64}", typed)):
        raise ValueError("expected a backup's id, which is 8 hex digits")
    return typed


_Secret = Annotated[SecretStr, BeforeValidator(_secret)]
_Period = Literal["last", "hourly", "daily", "weekly", "monthly", "yearly"]


class BackupSettings(Section):
    """Backups."""

    backup_repository: Annotated[str, BeforeValidator(_repository)] | None = Field(
        None,
        description="The restic repository for backups, as the host reaches it; see backups.md.",
    )
    backup_password: _Secret | None = Field(
        None,
        description="The password that encrypts the repository. Without it no backup can be read.",
    )
    backup_environment: Annotated[dict[str, _Secret], BeforeValidator(_variables)] = Field(
        {},
        description="More environment variables for restic, such as `AWS_ACCESS_KEY_ID`.",
    )
    backup_keep: Annotated[dict[_Period, Positive], BeforeValidator(_policy)] = Field(
        {},
        description="Which backups of each guest and of the cluster to keep: a number of the "
        'newest, or counts such as `{"daily": 7, "monthly": 6}`. If unset, all are kept.',
    )
    backup_max_age: Annotated[timedelta, BeforeValidator(_age)] | None = Field(
        None,
        description="How old a guest's newest backup may be, such as `26h`, before `status` and "
        "the doctor report it.",
    )
    restore_from: Annotated[str, BeforeValidator(_backup_id)] | None = Field(
        None,
        description="The id of the cluster's backup that `deploys/restore.py` takes. If unset, it "
        "takes the newest; see recovery.md.",
    )
