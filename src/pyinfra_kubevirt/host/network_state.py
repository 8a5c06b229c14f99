"""The host's live addresses, routes and DNS, which a change of its network must keep."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class LiveInterface:
    mac: str = ""
    master: str | None = None
    addresses: frozenset[str] = frozenset()
    routes: frozenset[str] = frozenset()
    """Each as the arguments of `ip route`, without the interface."""
    dns: frozenset[str] = frozenset()
    by_hand: tuple[str, ...] = ()
    """The addresses and routes that no configuration file accounts for."""
    network_file: str | None = None
    """The file from which systemd-networkd configures it."""
    drop_ins: tuple[str, ...] = ()
    vlan: tuple[str, int] | None = None
    """For a VLAN, its parent and its tag."""
    dhcp_iaids: Mapping[int, int] = field(default_factory=dict)
    """By IP version, the part of its DHCP client id that networkd derives from the interface."""

    def lost_in(self, other: "LiveInterface") -> Iterator[str]:
        for kind in ("addresses", "routes", "dns"):
            yield from sorted(getattr(self, kind) - getattr(other, kind))


@dataclass(frozen=True, kw_only=True)
class NetworkState:
    interfaces: Mapping[str, LiveInterface] = field(default_factory=dict)
    netplan_files: tuple[str, ...] = ()
    has_cloud_init: bool = False
    is_change_pending: bool = False
    """Whether a change is under way that the host will undo unless it is confirmed."""
    is_change_applied: bool = False

    def of(self, name: str) -> LiveInterface:
        return self.interfaces.get(name, LiveInterface())
