"""The host's live network, and where its configuration comes from."""

import json
from collections.abc import Iterable, Iterator
from ipaddress import ip_address

from pyinfra.api.facts import FactBase

from pyinfra_kubevirt.facts._script import Sections, pairs, script, sections
from pyinfra_kubevirt.host import paths
from pyinfra_kubevirt.host.network_state import LiveInterface, NetworkState
from pyinfra_kubevirt.objects import Object, dig

# The kernel derives these from the addresses, and Calico's BIRD keeps its own up to date.
_SELF_MENDING = ("kernel", "bird")
# RFC 4361: this type of client id is an IAID of four bytes, and then the host's DUID.
_IAID_AND_DUID = "ff"


class NetworkSetup(FactBase[NetworkState]):
    """Each interface's addresses, routes and DNS, and netplan's files."""

    default = NetworkState

    def command(self) -> str:
        return script("network")

    def process(self, output: Iterable[str]) -> NetworkState:
        seen = sections(output)
        routes = [route for line in seen["routes"] for route in json.loads(line)]
        listed = (each for line in seen["networkd"] for each in json.loads(line)["Interfaces"])
        networkd = {each["Name"]: each for each in listed}
        return NetworkState(
            interfaces={
                link["ifname"]: _interface(
                    link,
                    [route for route in routes if route.get("dev") == link["ifname"]],
                    networkd.get(link["ifname"], {}),
                    dict(_iaids(seen, link["ifindex"])),
                )
                for line in seen["addresses"]
                for link in json.loads(line)
            },
            netplan_files=tuple(seen["netplan files"]),
            has_cloud_init="/etc/cloud/cloud.cfg.d" in seen["present"],
            is_change_pending=paths.NETWORK_UNDO in seen["present"],
            is_change_applied=paths.NETWORK_APPLIED in seen["present"],
        )


def _interface(
    link: Object, routes: list[Object], networkd: Object, iaids: dict[int, int]
) -> LiveInterface:
    addresses = [
        each
        for each in link.get("addr_info", [])
        # A deprecated or temporary IPv6 address is not given out again.
        if each["scope"] == "global" and not (each.get("temporary") or each.get("deprecated"))
    ]
    routes = [each for each in routes if each.get("protocol") not in _SELF_MENDING]
    foreign = [_address(a) for a in networkd.get("Addresses", []) if a["ConfigSource"] == "foreign"]
    by_hand = [a["local"] for a in addresses if a["local"] in foreign and not a.get("dynamic")]
    # ip names no protocol for a route that was added with `ip route add`.
    by_hand += (_route(each) for each in routes if "protocol" not in each)
    is_vlan = dig(link, "linkinfo", "info_kind") == "vlan"
    return LiveInterface(
        mac=link.get("address", ""),
        master=link.get("master"),
        addresses=frozenset(f"{each['local']}/{each['prefixlen']}" for each in addresses),
        routes=frozenset(map(_route, routes)),
        dns=frozenset(
            [
                *(f"DNS server {_address(each)}" for each in networkd.get("DNS", [])),
                *(f"DNS domain {each['Domain']}" for each in networkd.get("SearchDomains", [])),
            ]
        ),
        by_hand=tuple(by_hand),
        network_file=networkd.get("NetworkFile"),
        drop_ins=tuple(networkd.get("NetworkFileDropins") or ()),
        vlan=(link.get("link", ""), link["linkinfo"]["info_data"]["id"]) if is_vlan else None,
        dhcp_iaids=iaids,
    )


def _iaids(seen: Sections, index: int) -> Iterator[tuple[int, int]]:
    for path, client_id in pairs(seen["client ids"], ":CLIENTID="):
        if path.endswith(f"/{index}") and client_id.startswith(_IAID_AND_DUID):
            yield 4, int(client_id[2:10], 16)
    for path, iaid in pairs(seen["dhcp6 iaids"], ":DHCP6_CLIENT_IAID="):
        if path.endswith(f"/{index}"):
            yield 6, int(iaid, 16)


def _address(entry: Object) -> str:
    return str(ip_address(bytes(entry["Address"])))


def _route(route: Object) -> str:
    words = (("via", "gateway"), ("table", "table"))
    return " ".join(
        [route["dst"], *(f"{word} {route[key]}" for word, key in words if key in route)]
    )
