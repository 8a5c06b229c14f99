"""Moves an interface's netplan configuration to a bridge, or refuses what it cannot move whole."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import yaml

from pyinfra_kubevirt import yamlio
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.host.files import File

FOLDER = "/etc/netplan/"
_SECTIONS = ("ethernets", "bonds", "vlans")
_MOVED = frozenset(
    """accept-ra addresses critical dhcp-identifier dhcp4 dhcp4-overrides dhcp6 dhcp6-overrides
    gateway4 gateway6 ipv6-address-token ipv6-mtu ipv6-privacy link-local nameservers
    optional-addresses ra-overrides routes routing-policy""".split()  # noqa: SIM905
)
_COPIED = frozenset({"mtu", "optional", "ignore-carrier"})
_STAYING = re.compile(
    r"match|set-name|macaddress|renderer|wakeonlan|emit-lldp|[a-z0-9-]+-offload"
    r"|interfaces|parameters|id|link"
)
_HEADER = "# pyinfra-kubevirt moved the addresses of {0} to {1}. Its reset puts this file back.\n"


class _RepeatedKey(Exception):
    pass


class _Loader(yaml.BaseLoader):
    """Reads every value as text, as netplan does. A MAC address could pass for a number."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        # netplan merges the values of a repeated key, and PyYAML would drop all but the last.
        for key, count in Counter(str(key.value) for key, _ in node.value).items():
            if count > 1:
                raise _RepeatedKey(key)
        return super().construct_mapping(node, deep)


def unsupported(problem: str) -> Refusal:
    return Refusal.of(
        "bridge-unsupported",
        f"no bridge was built, and nothing was changed: {problem}",
        "Build the bridge yourself, and name it in lan_bridge in place of lan_interface.",
    )


def vlan_bridge(bridge: str, vlan: int) -> str:
    return f"{bridge}v{vlan}"


def vlan_port(bridge: str, vlan: int) -> str:
    return f"{bridge}t{vlan}"


def moved_to_bridge(files: Mapping[str, File], member: str, bridge: str) -> dict[str, File]:
    """Return the files that define the netplan id `member`, with its addressing on the bridge.

    Each key stays in its file, so that netplan merges the files as it did before.
    """
    edited = {}
    for path, file in files.items():
        network = _network(path, file)
        if any(bridge in each for each in network.values() if isinstance(each, dict)):
            raise unsupported(f"{path} already defines {bridge}")
        sections = (name for name in _SECTIONS if member in _mapping(path, network.get(name)))
        section = next(sections, None)
        if section is None:
            continue
        if not path.startswith(FOLDER):
            raise unsupported(f"{member} is defined in {path}, which is not in {FOLDER}")
        entry = _mapping(path, network[section][member])
        if others := [k for k in entry if k not in _MOVED | _COPIED and not _STAYING.fullmatch(k)]:
            raise unsupported(f"{path} gives {member} {', '.join(others)}, which cannot be moved")
        network[section][member] = {key: entry[key] for key in entry if key not in _MOVED}
        on_bridge = {key: entry[key] for key in entry if key in _MOVED | _COPIED}
        network["bridges"] = _mapping(path, network.get("bridges")) | {
            bridge: {"renderer": "networkd", **on_bridge}
        }
        text = _HEADER.format(member, bridge) + yamlio.dump_all([{"network": network}])
        edited[path] = File.of(text, file.mode)
    if not edited:
        raise unsupported(f"no file in {FOLDER} defines {member} as an ethernet, a bond or a VLAN")
    return edited


def _network(path: str, file: File) -> dict[str, Any]:
    try:
        yamlio.check_limits(file.content)
        document = yaml.load(file.content, _Loader)
    except _RepeatedKey as repeated:
        raise unsupported(f"{path} has the key {repeated} twice in one place") from None
    except yaml.YAMLError:
        raise unsupported(f"{path} is not valid YAML") from None
    return _mapping(path, _mapping(path, document).get("network"))


def _mapping(path: str, value: Any) -> dict[str, Any]:
    if value and not isinstance(value, dict):
        raise unsupported(f"{path} is not a netplan configuration")
    return value or {}


def bridges(member: str, bridge: str, mac: str, vlans: Iterable[int]) -> str:
    """Return the netplan document that joins `member` to the bridge, with a bridge for each VLAN.

    It has no `parameters`, which would turn on STP and delay every guest's DHCP.
    """
    networkd = {"renderer": "networkd"}
    # The host has no address on a guest's VLAN.
    silent = {**networkd, "link-local": [], "accept-ra": False, "optional": True}
    # With the card's MAC address, the host keeps its DHCP lease and its IPv6 address.
    defined: dict[str, object] = {bridge: {**networkd, "interfaces": [member], "macaddress": mac}}
    tagged = {}
    for vlan in sorted(vlans):
        tagged[vlan_port(bridge, vlan)] = {**silent, "id": vlan, "link": member}
        defined[vlan_bridge(bridge, vlan)] = {**silent, "interfaces": [vlan_port(bridge, vlan)]}
    network = {"version": 2, **({"vlans": tagged} if tagged else {}), "bridges": defined}
    return yamlio.dump_all([{"network": network}])
