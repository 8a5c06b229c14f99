"""Value types that accept what people really type, and refuse what a parser has mangled."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network
from typing import Annotated, TypeVar
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from pyinfra_kubevirt.redaction import without_url_secrets

T = TypeVar("T")


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", hide_input_in_errors=True, defer_build=True
    )

    def __repr_args__(self) -> Iterator[tuple[str | None, object]]:
        """Mask URLs in the repr, which pyinfra prints under --debug."""
        for key, value in super().__repr_args__():
            yield key, without_url_secrets(value) if isinstance(value, str) else value


def text(value: object) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        raise ValueError(
            "expected text, but --data or YAML turned it into a number, which loses digits; "
            "quote it in the inventory, or write --data 'key=\"value\"'"
        )
    if not isinstance(value, str):
        raise ValueError("expected text")
    return value


def matching(
    pattern: str, expected: str, form: str = "{0}", *, lower: bool = False
) -> Callable[[object], str]:
    """A parser for text that matches `pattern`. `form` rebuilds it from the match's groups."""

    def parse(value: object) -> str:
        typed = text(value).strip()
        match = re.fullmatch(pattern, typed.lower() if lower else typed, re.ASCII)
        if match is None:
            raise ValueError(f"expected {expected}")
        return form.format(match[0], *match.groups(""))

    return parse


def _address(value: object) -> str:
    parse = matching(
        r"([0-9a-f]{4,8}:)?[0-9a-f]{2}:[01][0-9a-f]\.[0-7]",
        "a PCI address such as 0000:01:00.0",
        lower=True,
    )
    *domain, bus, rest = parse(value).split(":")
    return f"{int(domain[0], 16) if domain else 0:04x}:{bus}:{rest}"


def _items(value: object) -> object:
    if isinstance(value, str):
        return [item for item in (part.strip() for part in value.split(",")) if item]
    return [value] if isinstance(value, int | float) else value


def _unique(items: tuple[T, ...]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(items))


def _network(value: object) -> IPv4Network:
    typed = str(value) if isinstance(value, IPv4Network) else text(value).strip()
    try:
        network = IPv4Network(typed)
    except ValueError as error:
        raise ValueError(f"expected an IPv4 range such as 10.244.0.0/16 ({error})") from None
    if network.prefixlen > 28:
        raise ValueError("expected a range of at least 16 addresses, such as 10.244.0.0/16")
    return network


def _url(value: object) -> str:
    expected = "an http:// or https:// URL with no spaces or quotes"
    url = matching(r"https?://[^\s\"'\\<>`\x00-\x1f]+", expected)(value)
    # urlsplit's own message would quote a part of the password.
    with suppress(ValueError):
        if (parts := urlsplit(url)).hostname and parts.port != 0:
            return url
    hint = "; in a password, write / as %2F, ? as %3F and # as %23" * ("@" in url)
    raise ValueError(f"expected {expected}{hint}")


def _encoded_login(value: object) -> object:
    """Percent-encode a proxy's password. The URL has no path, so the last @ ends the login."""
    if isinstance(value, str) and (parts := re.fullmatch(r"(\s*http://)(.*)(@.*\s*)", value)):
        login = re.sub(r"[/?#\[\]]", lambda found: f"%{ord(found[0]):02X}", parts[2])
        return f"{parts[1]}{login}{parts[3]}"
    return value


def _count(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a whole number")
    return value


def _host_path(value: object) -> str:
    path = text(value)
    if not path.startswith("/") or "\0" in path:
        raise ValueError("expected an absolute path on the host")
    return path


_LABEL = r"[a-z0-9](?:[-a-z0-9]{0,61}[a-z0-9])?"

Many = Annotated[tuple[T, ...], BeforeValidator(_items), AfterValidator(_unique)]
Repeatable = Annotated[tuple[T, ...], BeforeValidator(_items)]
Text = Annotated[str, BeforeValidator(text)]
Count = Annotated[int, BeforeValidator(_count), Field(ge=0)]
Positive = Annotated[int, BeforeValidator(_count), Field(gt=0)]
Url = Annotated[str, BeforeValidator(_url)]
ProxyUrl = Annotated[Url, BeforeValidator(_encoded_login)]
HostPath = Annotated[str, BeforeValidator(_host_path)]
Network = Annotated[IPv4Network, BeforeValidator(_network)]
IpAddress = Annotated[
    IPv4Address, BeforeValidator(lambda v: v if isinstance(v, IPv4Address) else text(v).strip())
]
PciAddress = Annotated[str, BeforeValidator(_address)]
PciId = Annotated[
    str,
    BeforeValidator(
        matching(
            r"\[?(?:0x)?([0-9a-f]{4}):(?:0x)?([0-9a-f]{4})\]?",
            "a vendor and device id such as 10de:26b9",
            "{1}:{2}",
            lower=True,
        )
    ),
]
Function = Annotated[
    str,
    BeforeValidator(
        matching(
            r"audio|usb|[0-9a-f]{4}:[0-9a-f]{4}",
            "audio, usb or an id such as 10de:10f8",
            lower=True,
        )
    ),
]
VgpuType = Annotated[
    str,
    BeforeValidator(
        matching(r"[A-Za-z0-9](?:[\w .-]{0,48}[A-Za-z0-9])?", "a vGPU type such as GRID T4-4Q")
    ),
]
Version = Annotated[
    str,
    BeforeValidator(
        matching(r"[vV]?(\d+\.\d+\.\d+(?:-[a-z0-9.]+)?)", "a full version such as v1.2.3", "v{1}")
    ),
]
Sha256 = Annotated[
    str,
    BeforeValidator(
        matching(r"(?:sha256:)?([0-9a-f]{64})", "a sha256 of 64 hex digits", "{1}", lower=True)
    ),
]
Name = Annotated[
    str,
    BeforeValidator(matching(_LABEL, "at most 63 lower-case letters, digits and inner hyphens")),
]
DnsName = Annotated[
    str, BeforeValidator(matching(rf"{_LABEL}(?:\.{_LABEL})*", "a lower-case DNS name"))
]
Word = Annotated[
    str, BeforeValidator(matching(r"\w[\w./-]*", "one word of letters, digits and . / - _"))
]
Image = Annotated[
    str, BeforeValidator(matching(r"[a-z0-9][\w./:@-]*", "a container image reference"))
]
# KubeVirt puts the whole name into a socket path, which leaves room for 61 characters.
ResourceName = Annotated[
    str,
    BeforeValidator(
        matching(
            rf"(?=.{{3,61}}$){_LABEL}(?:\.{_LABEL})*/[A-Za-z0-9](?:[\w.-]*[A-Za-z0-9])?",
            "a lower-case domain and a name, such as nvidia.com/L40S, in at most 61 characters",
        )
    ),
]
