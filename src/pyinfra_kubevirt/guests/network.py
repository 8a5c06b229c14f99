"""A guest's second network interface, which is on the host's LAN."""

import json
import re
from hashlib import sha256
from ipaddress import ip_address

from pyinfra_kubevirt import yamlio
from pyinfra_kubevirt.addons import multus
from pyinfra_kubevirt.disks.guest_identity import LAN
from pyinfra_kubevirt.host.netplan import vlan_bridge
from pyinfra_kubevirt.host.state import HostState
from pyinfra_kubevirt.objects import Object, Ref, dig
from pyinfra_kubevirt.objects.labels import MANAGED
from pyinfra_kubevirt.settings import Settings
from pyinfra_kubevirt.settings.workstation import LanLink

NAT_NETWORK, _NAT_GATEWAY = "10.0.2.0/24", "10.0.2.1"
"""KubeVirt gives every guest this network on its first interface."""
NETWORK_DATA_MARK = "# Written by pyinfra-kubevirt, because the guest has lan.\n"
_NAT_TABLE = 102
_USUAL_MTU = 1500


def bridge_for(settings: Settings, link: LanLink) -> str:
    """Return the bridge that a guest is a port of. We build a separate one for each VLAN."""
    is_ours = settings.lan_interface and link.vlan
    return vlan_bridge(settings.bridge, link.vlan or 0) if is_ours else settings.bridge


def attachment(settings: Settings, link: LanLink, state: HostState) -> Object:
    """Return the NetworkAttachmentDefinition that makes a guest a port of its bridge."""
    bridge = bridge_for(settings, link)
    options: Object = {"vlan": link.vlan} if link.vlan and not settings.lan_interface else {}
    # A port with a smaller MTU would lower that of the host's bridge.
    if bridge in state.interfaces and (mtu := state.interfaces[bridge].mtu) != _USUAL_MTU:
        options["mtu"] = mtu
    name = "-".join([LAN, _as_name(bridge), *(f"{key}{value}" for key, value in options.items())])
    config = {
        "cniVersion": "0.3.1",
        "name": name,
        "type": "bridge",
        "bridge": bridge,
        "ipam": {},
        "disableContainerInterface": True,
        **options,
        **({"preserveDefaultVlan": False} if "vlan" in options else {}),
    }
    ref = Ref(multus.API, multus.ATTACHMENT, name, settings.vm_namespace)
    return ref.stub(metadata={"labels": MANAGED}, spec={"config": json.dumps(config)})


def _as_name(bridge: str) -> str:
    """Return a bridge's name as Kubernetes allows it. Different bridges keep different names."""
    plain = re.sub(r"[^a-z0-9]", "", bridge.lower())
    return plain if plain == bridge else plain + sha256(bridge.encode()).hexdigest()[:6]


def network_data(nat_mac: str, lan_mac: str) -> str:
    """Return cloud-init's network configuration for a Linux guest with both interfaces.

    Left alone, a cloud image brings up only its first interface. A client on the LAN that comes
    through the Service must also get its answer that way, and not straight over the LAN.
    """
    behind_nat = {
        "match": {"macaddress": nat_mac},
        "dhcp4": True,
        "dhcp4-overrides": {"route-metric": 2000},
        "routes": [{"to": "0.0.0.0/0", "via": _NAT_GATEWAY, "on-link": True, "table": _NAT_TABLE}],
        "routing-policy": [{"from": NAT_NETWORK, "table": _NAT_TABLE}],
    }
    on_lan = {
        "match": {"macaddress": lan_mac},
        "dhcp4": True,
        "dhcp-identifier": "mac",
        "optional": True,
    }
    document = {"version": 2, "ethernets": {"nat": behind_nat, LAN: on_lan}}
    return NETWORK_DATA_MARK + yamlio.dump_all([document])


def has_lan(spec: Object | None) -> bool:
    return any(each["name"] == LAN for each in dig(spec, "networks", default=[]))


def lan_network_of(spec: Object | None) -> str | None:
    on_lan = (each for each in dig(spec, "networks", default=[]) if each["name"] == LAN)
    return next((dig(each, "multus", "networkName") for each in on_lan), None)


def is_attached_to_lan(vmi: Object) -> bool:
    """Whether the running guest has its LAN interface.

    KubeVirt adds a new interface to a running instance's spec, but not to the guest itself.
    """
    reported = dig(vmi, "status", "interfaces", default=[])
    present = [each.get("name") for each in reported if "domain" in each.get("infoSource", "")]
    return LAN in present if present else has_lan(vmi["spec"])


def lan_address(vmi: Object | None) -> str | None:
    """Return the IPv4 address that the guest's agent reports on the LAN."""
    interfaces = dig(vmi, "status", "interfaces", default=[])
    on_lan: Object = next((each for each in interfaces if each.get("name") == LAN), {})
    addresses = map(ip_address, on_lan.get("ipAddresses") or ())
    # Windows gives itself a link-local address when no DHCP server answers.
    return next((str(a) for a in addresses if a.version == 4 and not a.is_link_local), None)
