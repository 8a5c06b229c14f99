"""Flat inventory keys, parsed once into a frozen model."""

import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any, Self

from pydantic import ValidationError, model_validator
from pydantic_core import ErrorDetails

from pyinfra_kubevirt.findings import Finding, Refusal
from pyinfra_kubevirt.redaction import without_typed_secrets
from pyinfra_kubevirt.settings.backups import BackupSettings
from pyinfra_kubevirt.settings.cluster import AddonSettings, KubernetesSettings, SourceSettings
from pyinfra_kubevirt.settings.guests import Guest, GuestSettings
from pyinfra_kubevirt.settings.host import GpuSettings, HostSettings
from pyinfra_kubevirt.settings.platform import PlatformSettings
from pyinfra_kubevirt.settings.storage import StorageSettings
from pyinfra_kubevirt.settings.workstation import LanSettings

__all__ = ["Settings"]

_SECRET_KEY = re.compile(
    "cloud_init|sysprep|unattended|ssh_keys|private_ca|backup_environment|password|secret|token"
)
# Other tools' names for a guest's keys, which are too unlike ours for a spelling match.
_OTHER_WORDS = {
    "ram": "memory",
    "cores": "cpus",
    "disk": "disk_size",
    "url": "image_url",
    "userdata": "cloud_init",
    "unattend": "sysprep",
    "sshauthorizedkeys": "ssh_keys",
}


class Settings(
    SourceSettings,
    BackupSettings,
    LanSettings,
    GuestSettings,
    StorageSettings,
    AddonSettings,
    KubernetesSettings,
    PlatformSettings,
    GpuSettings,
    HostSettings,
):
    """Everything a stage can be told. Each field is also an inventory key."""

    @model_validator(mode="after")
    def _host_suits_its_guests(self) -> Self:
        guests, is_openshift = self.declared_guests, self.platform == "openshift"
        on_lan = ", ".join(guest.name for guest in guests if guest.lan)
        faults = {
            f"{on_lan} has lan: set lan_bridge to the host's bridge, or lan_interface to have one "
            "built": on_lan and not (self.lan_bridge or self.lan_interface),
            "usb_devices, pci_devices and lan_interface do not work on OpenShift": is_openshift
            and (self.lan_interface or any(g.usb_devices or g.pci_devices for g in guests)),
        }
        if any(faults.values()):
            raise ValueError("\n".join(fault for fault, applies in faults.items() if applies))
        return self

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Self:
        """Build the settings from a host's data. Refuses with all the bad keys at once."""
        ours = {
            key: value
            for key, value in data.items()
            if key in cls.model_fields and value is not None
        }
        misspelt = list(cls._near_misses(data))
        try:
            settings = cls.model_validate(ours)
        except ValidationError as error:
            bad = (_bad_value(each, ours) for each in error.errors())
            raise Refusal(*bad, *misspelt) from None
        if misspelt and "unknown-setting" not in settings.waived_findings:
            raise Refusal(*misspelt)
        return settings

    @classmethod
    def _near_misses(cls, data: Mapping[str, Any]) -> Iterator[Finding]:
        for key in data:
            if key in cls.model_fields or key.startswith(("_", "ssh_")):
                continue
            for meant in get_close_matches(key.lower(), cls.model_fields, n=1, cutoff=0.88):
                yield Finding(
                    "unknown-setting",
                    f"{key} is not a setting; did you mean {meant}?",
                    "Correct the key. If it is your own, add unknown-setting to waived_findings.",
                )


def _bad_value(error: ErrorDetails, data: Mapping[str, Any]) -> Finding:
    key = ".".join(str(part) for part in error["loc"])
    reason = error["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    value = error["input"]
    # Hide the value of a whole section or of a misspelt key too: either can hold a secret.
    is_section = isinstance(value, Mapping | list | tuple) or re.fullmatch(r"guests[.\d]*", key)
    if _SECRET_KEY.search(key) or is_section or error["type"] == "extra_forbidden":
        subject = key
    else:
        shown = value if isinstance(value, int | float) else without_typed_secrets(str(value))
        if key == "http_proxy" and "@" not in str(value):
            # Sellers of proxies write host:port:user:password, or the login first.
            shown = re.sub(r"(?s)^(\s*\w+://)?+[^:]*:[^:]*:.*", r"\1***", str(shown))
        subject = f"{key} = {shown!r}"
    match error["loc"]:
        case ("guests", int(index), field, *_):
            subject += _which_guest(data["guests"], index)
            if error["type"] == "extra_forbidden":
                reason = _not_a_guest_key(str(field))
    problem = f"{subject}: {reason}" if subject else reason
    return Finding("bad-setting", problem, "Correct it in the inventory; see docs/settings.md.")


def _which_guest(guests: object, index: int) -> str:
    entry = guests[index] if isinstance(guests, list | tuple) else None
    name = entry.get("name") if isinstance(entry, Mapping) else None
    return f" (guest {name})" if re.fullmatch(r"[\w .-]{1,63}", str(name or "")) else ""


def _not_a_guest_key(key: str) -> str:
    if key in Settings.model_fields and not key.startswith("windows_vm_"):
        return "this is a setting of the host, not of a guest; move it out of guests"
    typed = key.lower().removeprefix("windows_vm_")
    meant = _OTHER_WORDS.get(re.sub(r"[-_ ]", "", typed))
    meant = meant or next(iter(get_close_matches(typed, Guest.model_fields, n=1)), None)
    if meant:
        return f"not a key of a guest; did you mean {meant}?"
    return f"not a key of a guest, which has {', '.join(Guest.model_fields)}"
