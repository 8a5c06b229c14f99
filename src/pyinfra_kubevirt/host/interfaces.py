"""The host's network interfaces, as far as a bridge for guests depends on them."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Interface:
    name: str
    is_physical: bool = False
    is_wireless: bool = False
    is_bridge: bool = False
    has_carrier: bool = False
    mtu: int = 1500
    lower: tuple[str, ...] = ()
    """A bridge's ports, a bond's members, or a VLAN's parent."""
    filters_vlans: bool = False
    vlans: frozenset[int] = frozenset()
    """The VLANs that it carries as a port of a bridge that filters them."""


def uplinks(interfaces: Mapping[str, Interface], name: str) -> list[Interface]:
    """Return the interfaces directly below this one that lead to a network card."""
    lower = (interfaces[each] for each in interfaces[name].lower if each in interfaces)
    return [each for each in lower if each.is_physical or uplinks(interfaces, each.name)]
