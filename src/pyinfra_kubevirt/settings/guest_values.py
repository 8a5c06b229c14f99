"""The values that describe a guest. `Guest` and the `windows_vm_*` keys both use them."""

import re
from decimal import Decimal
from functools import cache
from importlib.resources import files
from ipaddress import IPv4Network
from json import detect_encoding
from pathlib import PurePath
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr

from pyinfra_kubevirt.settings.answer_file import checked_answer_file
from pyinfra_kubevirt.settings.ssh_keys import checked_ssh_keys
from pyinfra_kubevirt.settings.user_data import checked_user_data
from pyinfra_kubevirt.settings.values import (
    Count,
    HostPath,
    Many,
    Positive,
    Sha256,
    Url,
    matching,
    text,
)

MIB = 1 << 20
GIB = 1 << 30
_LEAST_MEMORY_MIB = 128


def size_text(size: int) -> str:
    """A size as Kubernetes writes it, rounded up to MiB."""
    size = -(-size // MIB) * MIB
    return f"{size // MIB}Mi" if size % GIB else f"{size // GIB}Gi"


def size_shown(size: int) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / MIB:.0f} MiB"


def _size(value: object) -> str:
    """Parse a size into Mi or Gi. People who write 16G or 16 GB for a machine mean 16Gi."""
    typed = value.strip() if isinstance(value, str) else ""
    match = re.fullmatch(r"(\d{1,7}(?:\.\d{1,3})?) ?([MGT])i?B?", typed, re.ASCII)
    if match is None or not Decimal(match[1]):
        raise ValueError("expected a size with its unit, such as 512Mi or 16Gi")
    return size_text(int(Decimal(match[1]) * 1024 ** (2 + "MGT".index(match[2]))))


@cache
def _zone_names() -> dict[str, str]:
    from tzlocal.windows_tz import win_tz

    # The packaged list, so that the answer does not depend on the controller's system.
    iana = files("tzdata").joinpath("zones").read_text().split()
    names = {**win_tz, **{name: name for name in iana if name != "Factory"}}
    return {name.lower(): zone for name, zone in names.items()}


def iana_zone(name: str) -> str | None:
    """The IANA name for an IANA or a Windows name, in any case."""
    return _zone_names().get(name.strip().lower())


def _timezone(value: object) -> str:
    if zone := iana_zone(text(value)):
        return zone
    raise ValueError(
        "expected an IANA name such as Europe/Paris, or what `tzutil /g` prints in the guest, "
        "such as Romance Standard Time"
    )


def _source_range(value: object) -> str:
    try:
        return str(IPv4Network(text(value).strip()))
    except ValueError as error:
        raise ValueError(f"expected an address or a range such as 192.0.2.0/24 ({error})") from None


def _without_password(url: str) -> str:
    if "@" in urlsplit(url).netloc:
        raise ValueError("expected a URL with no user or password: a DataVolume shows it to all")
    return url


def _not_a_url(path: str) -> str:
    if re.match(r"\s*https?://", path, re.IGNORECASE):
        raise ValueError("expected a path on the controller; a URL goes in image_url")
    return path


def _memory(size: str) -> str:
    if size.endswith("Mi") and int(size[:-2]) < _LEAST_MEMORY_MIB:
        raise ValueError(
            f"expected at least {_LEAST_MEMORY_MIB}Mi for a guest to boot in; did you mean "
            f"{size[:-2]}Gi?"
        )
    return size


def file_text(value: object) -> object:
    """Return a file's text, decoding it if it is given as bytes.

    No code page is guessed, because a wrong guess would change a password.
    """
    if isinstance(value, PurePath):
        raise ValueError("expected the text of the file, not its path; add .read_text()")
    try:
        return value.decode(detect_encoding(value)) if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        raise ValueError(
            "expected UTF-8 or UTF-16; read another file as text, in its own encoding, such as "
            'with .read_text("cp1252")'
        ) from None


def _user_data(secret: SecretStr) -> SecretStr:
    return SecretStr(checked_user_data(secret.get_secret_value()))


def _answer_file(secret: SecretStr) -> SecretStr:
    return SecretStr(checked_answer_file(secret.get_secret_value()))


Size = Annotated[str, BeforeValidator(_size)]
# The name is kept short because Services, volumes and pods add a suffix to it.
GuestName = Annotated[
    str,
    BeforeValidator(
        matching(
            r"[a-z](?:[-a-z0-9]{0,38}[a-z0-9])?",
            "at most 40 lower-case letters, digits and inner hyphens, starting with a letter",
        )
    ),
    Field(description="The guest's name, which is also the name of its VirtualMachine."),
]
ImagePath = Annotated[
    HostPath | None,
    Field(
        description="The path on the host of the guest's image: a qcow2 or raw disk, or an "
        "install ISO."
    ),
]
ImageLocalPath = Annotated[
    Annotated[
        str,
        BeforeValidator(matching(r"[^\x00]+", "a path on the controller")),
        AfterValidator(_not_a_url),
    ]
    | None,
    Field(
        description="The path on the controller of the guest's image (qcow2, raw or install ISO), "
        "which is streamed to CDI."
    ),
]
ImageUrl = Annotated[
    Annotated[Url, AfterValidator(_without_password)] | None,
    Field(
        description="The URL of the guest's image (qcow2, raw or install ISO), which CDI fetches "
        "over HTTP."
    ),
]
ImageSha256 = Annotated[
    Sha256 | None, Field(description="The sha256 that the guest's image must have to be imported.")
]
Installer = Annotated[
    bool | None,
    Field(
        description="Whether the guest's image is an install CD. If unset, true if the image's "
        "name ends in `.iso`."
    ),
]
Cpus = Annotated[
    Positive, Field(le=512, description="The number of virtual CPUs that the guest gets.")
]
Memory = Annotated[
    Size,
    AfterValidator(_memory),
    Field(
        description=f"The guest's memory, at least {_LEAST_MEMORY_MIB}Mi. "
        "All of it is locked on the host."
    ),
]
DiskSize = Annotated[
    Size | None,
    Field(
        description="The size of the guest's system disk, which grows if you raise it. If unset, "
        "the image's virtual size, or 64Gi for an install CD."
    ),
]
Gpus = Annotated[Count, Field(description="The number of GPUs to pass through to the guest.")]
GpuModel = Annotated[
    Annotated[str, BeforeValidator(matching(r"\w[\w :.-]*", "a card's id or a vGPU type"))] | None,
    Field(
        description="Which kind of GPU the guest gets, by PCI id or vGPU type, if the host offers "
        "several."
    ),
]
Firmware = Annotated[
    Literal["efi", "bios"],
    Field(description="The guest's firmware, `efi` or `bios`. It must match the image."),
]
SecureBoot = Annotated[
    bool | None,
    Field(description="Whether the guest uses Secure Boot. If unset, on for Windows with EFI."),
]
Tpm = Annotated[
    bool | None,
    Field(
        description="Whether the guest gets a TPM that keeps its contents. If unset, on for "
        "Windows with EFI."
    ),
]
Virtio = Annotated[
    bool | None,
    Field(
        description="Give the guest a virtio disk and network in place of SATA and e1000e. If "
        "unset, on for Linux."
    ),
]
HideKvm = Annotated[
    bool, Field(description="Hide the hypervisor from the guest, for the sake of old GPU drivers.")
]
Timezone = Annotated[
    str,
    BeforeValidator(_timezone),
    Field(
        description="The time zone that the Windows guest is set to, by its IANA or Windows name."
    ),
]
ShutdownGrace = Annotated[
    Positive,
    Field(
        ge=600, description="Seconds that the guest may take to shut down before its power is cut."
    ),
]
Expose = Annotated[
    Literal["auto", "node-port", "load-balancer", "none"],
    Field(
        description="The kind of Service that exposes the guest's RDP or SSH port. `auto` uses a "
        "load balancer if `metallb_addresses` is set."
    ),
]
SourceRanges = Annotated[
    Many[Annotated[str, BeforeValidator(_source_range)]],
    Field(
        description="The only client address ranges that may connect to the guest. Needs a load "
        "balancer."
    ),
]
State = Annotated[
    Literal["running", "stopped"] | None,
    Field(
        description="Whether each run starts the guest or shuts it down. If unset, a new guest "
        "starts and an existing guest is left as it is."
    ),
]
SshKeys = Annotated[
    tuple[str, ...],
    BeforeValidator(checked_ssh_keys),
    Field(
        description="SSH public keys for the default user of a Linux guest, which it reads at its "
        "first boot. A Windows guest cannot take them."
    ),
]
Sysprep = Annotated[
    Annotated[SecretStr, BeforeValidator(file_text), AfterValidator(_answer_file)] | None,
    Field(
        description="The text of a Windows answer file, which the guest reads at its first boot. "
        "It is kept in a Secret."
    ),
]
CloudInit = Annotated[
    Annotated[SecretStr, BeforeValidator(file_text), AfterValidator(_user_data)] | None,
    Field(
        description="cloud-init user data, which the guest reads at its first boot. It is kept in "
        "a Secret."
    ),
]
