"""The proxy settings, as programs read them."""

from collections.abc import Sequence
from contextlib import suppress
from ipaddress import ip_address, ip_network
from shlex import quote

from pyinfra_kubevirt.settings import Settings

_LOOPBACK = ("localhost", "127.0.0.1")


def exceptions(settings: Settings) -> str:
    """NO_PROXY. Traffic inside the cluster must never leave it."""
    inside = [
        *_LOOPBACK,
        ".svc",
        ".cluster.local",
        str(settings.pod_cidr),
        str(settings.service_cidr),
    ]
    return ",".join(dict.fromkeys([*inside, *settings.no_proxy]))


def environment(settings: Settings) -> dict[str, str]:
    if (url := settings.http_proxy) is None:
        return {}
    return {"http_proxy": url, "https_proxy": url, "no_proxy": exceptions(settings)}


def exports(settings: Settings) -> str:
    """The start of a script that runs apt or curl. It may hold the proxy's password."""
    return "".join(f"export {key}={quote(value)}\n" for key, value in environment(settings).items())


def is_excepted(host: str, no_proxy: Sequence[str]) -> bool:
    """As curl and Go read the list: a name covers its subdomains, and a range its addresses."""
    for entry in (*_LOOPBACK, *no_proxy):
        with suppress(ValueError):
            if ip_address(host) in ip_network(entry, strict=False):
                return True
        if entry == "*" or f".{host}".endswith(f".{entry.lstrip('*.').lower()}"):
            return True
    return False
