"""A guest's `unattended` and `gpu_driver`. No message quotes a password, a key or a script."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SecretStr,
    StrictBool,
    model_validator,
)

from pyinfra_kubevirt.settings.guest_values import file_text
from pyinfra_kubevirt.settings.image_keys import IMAGE_KEYS
from pyinfra_kubevirt.settings.values import Section, matching, text

AUTO = "auto"
_EXAMPLE = '{"accept_eula": True, "user": "artist", "password": "..."}'
# A Secret holds 1 MiB, and the answer file is in it too.
_MOST_SCRIPT_BYTES = 900_000
_MOST_SCRIPTS = 50
_COMPUTER_NAME_LENGTH = 15
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f\ud800-\udfff\ufffe\uffff]")
_BUILT_IN = """
    administrator administrators defaultaccount defaultuser0 guest guests none replicator
    system users wdagutilityaccount
""".split()  # noqa: SIM905


def computer_name(guest: str) -> str:
    return guest[:_COMPUTER_NAME_LENGTH].rstrip("-")


def windows_zone(iana_name: str) -> str | None:
    from tzlocal.windows_tz import tz_win

    zone: str | None = tz_win.get(iana_name)
    return zone


def _windows_length(typed: str) -> int:
    return len(typed.encode("utf-16-le")) // 2


def _user(value: object) -> str:
    name = text(value).strip()
    if _UNPRINTABLE.search(name) or re.search(r'["/\\\[\]:;|=,+*?<>%@]|\.$', name):
        raise ValueError(
            'Windows allows none of " / \\ [ ] : ; | = , + * ? < > % @ in the name of a user, '
            "and no dot at its end"
        )
    if not 0 < _windows_length(name) <= 20:
        raise ValueError("expected a name of 1 to 20 characters")
    if name.lower() in _BUILT_IN or name.lower().endswith((" users", " operators")):
        raise ValueError("Windows has an account or a group of that name; choose another")
    return name


def _revealed(value: object) -> object:
    return value.get_secret_value() if isinstance(value, SecretStr) else value


def _password(value: object) -> str:
    typed = text(_revealed(value))
    if _UNPRINTABLE.search(typed):
        raise ValueError("expected no line break or control character; from a file, add .strip()")
    if not 0 < _windows_length(typed) <= 127:
        raise ValueError("expected 1 to 127 characters, because RDP refuses an empty password")
    return typed


def _product_key(value: object) -> str:
    parse = matching(r"\w{5}(?:-\w{5}){4}", "five groups of five characters, joined by hyphens")
    return parse(_revealed(value)).upper()


def _listed(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _script(value: object) -> str:
    script = text(file_text(_revealed(value))).removeprefix("\ufeff")
    if re.fullmatch(r"[^\s'\"]+\.ps1", script.strip(), re.IGNORECASE):
        raise ValueError("expected the text of the script, not its path; add .read_text()")
    if re.search("[\x00\ud800-\udfff]", script):
        raise ValueError("expected text; give the file's bytes, with .read_bytes()")
    return script


def _fit_in_a_secret(scripts: tuple[SecretStr, ...]) -> tuple[SecretStr, ...]:
    size = sum(len(each.get_secret_value().encode()) for each in scripts)
    if size > _MOST_SCRIPT_BYTES or len(scripts) > _MOST_SCRIPTS:
        raise ValueError(
            f"expected at most {_MOST_SCRIPTS} scripts with {_MOST_SCRIPT_BYTES:,} bytes in all, "
            "so that they fit in a Secret"
        )
    return scripts


_TAG = r"[A-Za-z]{2,3}(?:-[A-Za-z]{2,8}){1,2}"
_Edition = Annotated[str, BeforeValidator(matching(r"[^\x00-\x1f]{1,100}", "a name such as Pro"))]
_Language = Annotated[str, BeforeValidator(matching(_TAG, "a language such as en-US"))]
_Keyboard = Annotated[
    str,
    BeforeValidator(
        matching(
            rf"{_TAG}|[0-9A-Fa-f]{{4}}:[0-9A-Fa-f]{{8}}",
            "a language such as de-DE, or a layout such as 0409:00010409",
        )
    ),
]


class Unattended(Section):
    accept_eula: StrictBool
    user: Annotated[str, BeforeValidator(_user)]
    password: Annotated[SecretStr, BeforeValidator(_password)]
    edition: _Edition | None = None
    product_key: Annotated[SecretStr, BeforeValidator(_product_key)] | None = None
    language: _Language | None = None
    keyboard: _Keyboard | None = None
    scripts: Annotated[
        tuple[Annotated[SecretStr, BeforeValidator(_script)], ...],
        BeforeValidator(_listed),
        AfterValidator(_fit_in_a_secret),
    ] = ()

    @model_validator(mode="before")
    @classmethod
    def _is_complete(cls, given: Any) -> Any:
        if not isinstance(given, Mapping | cls):
            raise ValueError(f"expected a dict such as {_EXAMPLE}; your own XML goes in sysprep")
        keys = dict(given)
        if unknown := [str(key) for key in keys if key not in cls.model_fields]:
            raise ValueError(
                f"{', '.join(unknown)}: not a key of unattended, which has "
                + ", ".join(cls.model_fields)
            )
        if keys.get("accept_eula") is not True:
            raise ValueError(
                "Windows installs only if you accept Microsoft's licence terms. Read them, and "
                'then set "accept_eula": True'
            )
        return given


def check_unattended(unattended: Unattended, guest: Mapping[str, Any]) -> None:
    """Raise ValueError if the guest's other keys rule an unattended install out."""
    faults = {
        "it installs Windows; give Linux cloud_init": guest.get("os") == "linux",
        "it writes the answer file itself, so drop either it or sysprep": guest.get("sysprep"),
        "it needs the firmware to be efi": guest.get("firmware") == "bios",
        "Windows has no name for the guest's timezone; choose a nearby city's": not windows_zone(
            guest.get("timezone", "UTC")
        ),
        "Windows does not let a user have the computer's name, which is the guest's": (
            unattended.user.lower() == computer_name(guest.get("name", ""))
        ),
    }
    if any(faults.values()):
        raise ValueError("\n".join(fault for fault, applies in faults.items() if applies))


def check_gpu_driver(driver: str, guest: Mapping[str, Any]) -> None:
    if guest.get("os") == "linux":
        if driver != AUTO:
            raise ValueError('a Linux guest takes "auto"; install any other through cloud_init')
        named = (str(guest.get(key)).partition("?")[0] for key in IMAGE_KEYS)
        is_iso = any(name.lower().endswith(".iso") for name in named)
        if is_iso if guest.get("installer") is None else guest["installer"]:
            raise ValueError('"auto" needs a cloud image, and the guest\'s image is an install CD')
    elif guest.get("gpus") == 0:
        raise ValueError("the guest has no card for this driver")
    elif driver == AUTO:
        raise ValueError(
            '"auto" is for a guest that has "os": "linux". For Windows, give the path on the host '
            "of the driver's .exe"
        )


UnattendedKey = Annotated[
    Unattended | None,
    Field(
        description="Sets Windows up on a new disk with no clicks: a dict with `accept_eula`, "
        "`user` and `password`; see windows.md."
    ),
]
GpuDriver = Annotated[
    Annotated[
        str,
        BeforeValidator(
            matching(r"auto|/[^\x00\n]*\.(?i:exe)", '"auto", or the path on the host of an .exe')
        ),
    ]
    | None,
    Field(
        description="The GPU driver to install on a new disk: the path on the host of its `.exe` "
        "for `unattended`, or `auto` for an Ubuntu or Debian cloud image."
    ),
]
