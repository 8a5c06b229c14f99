"""Plans the bridge that `lan_interface` asks for, and its removal."""

import re
from base64 import b64decode, b64encode
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.host import netplan, paths
from pyinfra_kubevirt.host.files import File
from pyinfra_kubevirt.host.network_state import NetworkState
from pyinfra_kubevirt.host.state import HostState

_HEADER = "# Written by pyinfra-kubevirt for lan_interface. Its reset removes this file."


class _Original(BaseModel):
    model_config = ConfigDict(defer_build=True)

    base64: str
    mode: int


class BridgeRecord(BaseModel):
    """What we built, and the files from before. It is written and undone together with them."""

    model_config = ConfigDict(defer_build=True)

    format: Literal[1] = 1
    bridge: str
    interface: str
    netplan_id: str
    mac: str
    vlans: list[int] = []
    originals: dict[str, _Original] = {}
    written: dict[str, str] = {}
    """The sha256 of each file that we wrote."""

    @classmethod
    def parse(cls, file: File | None) -> Self | None:
        try:
            return cls.model_validate_json(file.content) if file else None
        except ValidationError:
            raise Refusal.of(
                "record-unreadable",
                f"{paths.BRIDGE_RECORD} is damaged, or from a newer release",
                "Upgrade pyinfra-kubevirt. If you move the file away, the bridge counts as yours.",
            ) from None

    @property
    def masters(self) -> dict[str, str]:
        """The bridge of each interface that is a port of one."""
        return {self.interface: self.bridge} | {
            netplan.vlan_port(self.bridge, vlan): netplan.vlan_bridge(self.bridge, vlan)
            for vlan in self.vlans
        }

    @property
    def made(self) -> list[str]:
        """The interfaces that netplan makes for us, and that it never deletes."""
        return sorted({*self.masters, *self.masters.values()} - {self.interface})


@dataclass(frozen=True, kw_only=True)
class NetworkChange:
    files: Mapping[str, File | None]
    addressed_before: str
    addressed_after: str
    """The interfaces that have the host's addresses before and after the change."""
    masters: Mapping[str, str | None]
    made: Collection[str] = ()
    deleted: Collection[str] = ()

    def faults(self, before: NetworkState, now: NetworkState) -> Iterator[str]:
        """Yield each way in which the host differs from what the change should have left."""
        for port, bridge in self.masters.items():
            if now.of(port).master != bridge:
                yield f"{port} is a port of {now.of(port).master or 'no bridge'}"
            elif bridge and now.of(port).addresses:
                yield f"{port} still has an address"
        if lost := list(before.of(self.addressed_before).lost_in(now.of(self.addressed_after))):
            yield f"{self.addressed_after} lacks {', '.join(lost)}"
        # netplan also applies whatever edits its files hold for the other interfaces.
        for name, other in before.interfaces.items():
            is_bystander = other.network_file and name != self.addressed_before
            if is_bystander and (gone := other.addresses - now.of(name).addresses):
                yield f"{name} has lost {', '.join(sorted(gone))}"


def building(
    state: HostState,
    network: NetworkState,
    files: Mapping[str, File],
    interface: str,
    bridge: str,
    vlans: Collection[int],
) -> NetworkChange:
    """Plan a new bridge. `files` are netplan's."""
    member, live = _netplan_id(state, network, interface), network.of(interface)
    edited = netplan.moved_to_bridge(files, member, bridge)
    originals = {
        path: _Original(base64=b64encode(files[path].content).decode(), mode=files[path].mode)
        for path in edited
    }
    if live.dhcp_iaids:
        # A server that goes by the client id would otherwise give the bridge another address.
        iaid = "".join(f"[DHCPv{version}]\nIAID={n}\n" for version, n in live.dhcp_iaids.items())
        edited[paths.bridge_drop_in(bridge)] = File.of(f"{_HEADER}\n{iaid}")
    if network.has_cloud_init:
        edited[paths.CLOUD_INIT_NETWORK] = File.of(f"{_HEADER}\nnetwork: {{config: disabled}}\n")
    record = BridgeRecord(
        bridge=bridge,
        interface=interface,
        netplan_id=member,
        mac=live.mac,
        vlans=sorted(vlans),
        originals=originals,
    )
    return _to(record, network, edited, addressed_before=interface, existing=())


def adding_vlans(
    record: BridgeRecord, network: NetworkState, vlans: Collection[int]
) -> NetworkChange:
    wider = record.model_copy(update={"vlans": sorted({*record.vlans, *vlans})})
    return _to(wider, network, {}, addressed_before=record.bridge, existing=record.made)


def removing(record: BridgeRecord) -> NetworkChange:
    originals = {
        path: File(b64decode(each.base64), each.mode) for path, each in record.originals.items()
    }
    return NetworkChange(
        files=dict.fromkeys([*record.written, paths.BRIDGE_RECORD]) | originals,
        addressed_before=record.bridge,
        addressed_after=record.interface,
        masters={record.interface: None},
        deleted=record.made,
    )


def _to(
    record: BridgeRecord,
    network: NetworkState,
    edited: Mapping[str, File],
    *,
    addressed_before: str,
    existing: Collection[str],
) -> NetworkChange:
    made = [name for name in record.made if name not in existing]
    tags = {(record.interface, vlan) for vlan in record.vlans}
    for name, live in network.interfaces.items():
        if name in made:
            raise netplan.unsupported(f"the host already has an interface named {name}")
        if live.vlan in tags and name not in existing:
            raise netplan.unsupported(f"{name} already has a guest's VLAN on {record.interface}")
    own = netplan.bridges(record.netplan_id, record.bridge, record.mac, record.vlans)
    files = {**edited, paths.NETPLAN_BRIDGE: File.of(f"{_HEADER}\n{own}", 0o600)}
    written = record.written | {path: file.sha256 for path, file in files.items()}
    noted = record.model_copy(update={"written": written}).model_dump_json(indent=2)
    return NetworkChange(
        # The originals may hold a Wi-Fi password or a VPN's key.
        files=files | {paths.BRIDGE_RECORD: File.of(f"{noted}\n", 0o600)},
        addressed_before=addressed_before,
        addressed_after=record.bridge,
        masters=record.masters,
        made=made,
    )


def _netplan_id(state: HostState, network: NetworkState, name: str) -> str:
    """Return the id under which netplan defines the interface, if a bridge can take its place."""
    interface, live = state.interfaces.get(name), network.of(name)
    if interface is None:
        wired = [n for n, e in state.interfaces.items() if e.is_physical and not e.is_wireless]
        raise Refusal.of(
            "interface-missing",
            f"lan_interface names {name}, and the host's wired cards are: {', '.join(wired)}",
            "Correct lan_interface.",
        )
    if interface.is_wireless:
        raise Refusal.of(
            "bridge-unsupported",
            f"{name} is Wi-Fi, and an access point drops the traffic of a bridged guest",
            "Name a wired interface. Or leave lan unset, and give the guest ports.",
        )
    if interface.is_bridge or live.master:
        raise netplan.unsupported(f"{name} is a bridge, or a port of a bridge or a bond already")
    found = re.fullmatch(r"/run/systemd/network/10-netplan-(.+)\.network", live.network_file or "")
    if not found:
        manager = live.network_file or "NetworkManager, or by nothing"
        raise netplan.unsupported(f"{name} is not set up by netplan and networkd, but by {manager}")
    if alike := [
        n for n, e in network.interfaces.items() if e.network_file == found[0] and n != name
    ]:
        raise netplan.unsupported(f"netplan's entry {found[1]} also matches {', '.join(alike)}")
    if extras := [*live.drop_ins, *live.by_hand]:
        raise netplan.unsupported(f"{name} has more than netplan gives it: {', '.join(extras)}")
    return found[1]
