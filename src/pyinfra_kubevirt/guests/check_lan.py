"""The way from the LAN to a guest: the host's bridge, Multus, and the guest's own address."""

import re
from collections.abc import Iterator
from ipaddress import IPv4Network

from pyinfra_kubevirt.addons import multus
from pyinfra_kubevirt.disks.guest_identity import lan_mac_in
from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.guests.network import NAT_NETWORK, bridge_for, is_attached_to_lan, lan_address
from pyinfra_kubevirt.host.interfaces import uplinks
from pyinfra_kubevirt.host.state import HostState
from pyinfra_kubevirt.objects import Object, Ref, dig, is_true
from pyinfra_kubevirt.objects.cluster import ClusterState, full_name
from pyinfra_kubevirt.settings import Settings
from pyinfra_kubevirt.settings.workstation import LanLink


def bridges_lead_to_the_lan(state: HostState, settings: Settings) -> Iterator[Finding]:
    """Check each bridge that a guest needs.

    Given a wrong name, the bridge plugin would make an empty bridge, and the guest would start.
    """
    links = [guest.lan for guest in settings.declared_guests if guest.lan]
    for link in dict.fromkeys([*links, *[LanLink()] * bool(settings.lan_interface)]):
        name = bridge_for(settings, link)
        if faults := list(_bridge_faults(state, settings, name)):
            yield from faults
        elif link in links:
            yield from _firewall_faults(state, name)
            if link.vlan and not settings.lan_interface:
                yield from _vlan_faults(state, name, link.vlan)
    own = (each.ip for each in state.interface_addresses if each.interface == settings.bridge)
    if LanLink() in links and any(address in IPv4Network(NAT_NETWORK) for address in own):
        yield Finding(
            "lan-overlaps-nat",
            f"the LAN uses {NAT_NETWORK}, which KubeVirt also uses on each guest's first interface",
            "Put the guests on a VLAN that has another range.",
            Severity.WARNING,
        )


def _bridge_faults(state: HostState, settings: Settings, name: str) -> Iterator[Finding]:
    bridge = state.interfaces.get(name)
    if settings.lan_interface and not (bridge and bridge.is_bridge):
        yield Finding(
            "bridge-not-built",
            f"the bridge {name} on {settings.lan_interface} is not there",
            "Run deploys/s00_host.py. If that has built it before, see `netplan status --diff`.",
        )
    elif not (bridge and bridge.is_bridge):
        usable = [
            n for n, e in state.interfaces.items() if e.is_bridge and uplinks(state.interfaces, n)
        ]
        yield Finding(
            "bridge-missing",
            f"lan_bridge names {name}, which is {'not a bridge' if bridge else 'not on the host'}; "
            f"the bridges that lead to a network card are: {', '.join(usable) or 'none'}",
            "Correct lan_bridge. To have a bridge built, set lan_interface in its place.",
            is_waivable=False,
        )
    elif not any(port.has_carrier for port in uplinks(state.interfaces, name)):
        ports = ", ".join(port.name for port in uplinks(state.interfaces, name))
        fault = f"has no link on {ports}" if ports else "has no network card among its ports"
        yield Finding(
            "bridge-cut-off",
            f"the bridge {name} {fault}, so a guest on it would not reach the LAN",
            "Check the cable and `bridge link` on the host, or name another bridge.",
        )


def _vlan_faults(state: HostState, name: str, vlan: int) -> Iterator[Finding]:
    ports = uplinks(state.interfaces, name)
    if not (state.interfaces[name].filters_vlans and any(vlan in port.vlans for port in ports)):
        yield Finding(
            "vlan-not-carried",
            f"the bridge {name} does not carry VLAN {vlan} to {ports[0].name}",
            f"Turn on the bridge's VLAN filtering and add VLAN {vlan} to that port, in the host's "
            "network configuration. `bridge vlan show` must list it there.",
        )


def _firewall_faults(state: HostState, name: str) -> Iterator[Finding]:
    """Kubernetes sends bridged traffic through iptables, where ufw and Docker drop it."""
    bridge = re.escape(name)
    admits = (
        rf"-A \S+ (-i {bridge}( -o {bridge})?|-m physdev --physdev-is-bridged) (-m comment .*)?-j"
    )
    rules = state.forwarding_rules
    if "-P FORWARD DROP" in rules and not any(re.match(admits, rule) for rule in rules):
        yield Finding(
            "bridge-filtered",
            f"the host's firewall drops forwarded traffic, and no rule was seen that admits {name}",
            f"sudo ufw route allow in on {name} out on {name}"
            if state.ufw.is_filtering
            else f"Run this now and at each boot: sudo iptables -I FORWARD -i {name} -o {name} "
            "-j ACCEPT",
        )


def guests_are_on_the_lan(
    cluster: ClusterState, host: HostState, settings: Settings
) -> Iterator[Finding]:
    names = {f"{settings.vm_namespace}/{g.name}" for g in settings.declared_guests if g.lan}
    has_multus = any(map(multus.is_daemon, cluster.workloads))
    if names and settings.builds_cluster and not has_multus:
        yield multus.ABSENT
    for vmi in cluster.vmis:
        if full_name(vmi) in names and dig(vmi, "status", "phase") == "Running":
            yield from lan_faults(vmi, Severity.WARNING)


def lan_faults(vmi: Object, severity: Severity) -> Iterator[Finding]:
    """Say why a running guest has no known address on the LAN, if it has none."""
    name, mac = Ref.of(vmi).name, lan_mac_in(vmi["spec"])
    if not is_attached_to_lan(vmi):
        yield Finding(
            "lan-not-attached",
            f"guest {name} was started before it had lan, so it has no interface there",
            f"Run deploys/site.py, then: pyinfra-kubevirt guest restart inventory.py {name}",
            severity,
        )
    elif lan_address(vmi):
        return
    elif is_true(vmi, "AgentConnected"):
        yield Finding(
            "lan-no-address",
            f"guest {name} has no address yet on its LAN interface, whose MAC address is {mac}",
            "Check that the guest runs DHCP on that interface, that the LAN has a DHCP server, and "
            "that the switch port allows a second MAC address.",
            severity,
        )
    else:
        yield Finding(
            "lan-address-unknown",
            f"guest {name} has no guest agent yet, so its address on the LAN is not known",
            f"Install the QEMU guest agent in it, or look for {mac} on your DHCP server.",
            Severity.UNCHECKED,
        )
