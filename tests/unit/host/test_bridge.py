"""Moving an interface's netplan configuration to a bridge, and judging what became of it."""

import json
from dataclasses import replace

import pytest
import yaml
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from pyinfra_kubevirt.facts.network import NetworkSetup
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.host import bridge, netplan, paths
from pyinfra_kubevirt.host.files import File
from pyinfra_kubevirt.host.interfaces import Interface
from pyinfra_kubevirt.host.network_state import LiveInterface, NetworkState
from pyinfra_kubevirt.host.state import HostState

PATH, MAC = "/etc/netplan/50-cloud-init.yaml", "10:20:30:40:50:59"
STATIC = f"""# Edited by hand.
network:
  version: 2
  ethernets:
    eno1:
      match: {{macaddress: {MAC}}}
      set-name: eno1
      mtu: 9000
      wakeonlan: yes
      addresses: [192.0.2.5/24]
      routes: [{{to: default, via: 192.0.2.1}}]
      nameservers: &dns {{addresses: [192.0.2.1]}}
    eno2: {{dhcp4: true, nameservers: *dns}}
  wifis:
    wlan0: {{access-points: {{"no": {{password: 0123}}}}}}
"""
CARD = LiveInterface(
    mac=MAC,
    addresses=frozenset({"192.0.2.5/24"}),
    routes=frozenset({"default via 192.0.2.1"}),
    dns=frozenset({"DNS server 192.0.2.1"}),
    network_file="/run/systemd/network/10-netplan-eno1.network",
)


def plan(files=None, card=CARD, others=None, vlans=(), **interface):
    state = HostState(interfaces={"eno1": Interface(name="eno1", is_physical=True, **interface)})
    network = NetworkState(interfaces={"eno1": card, **(others or {})}, has_cloud_init=True)
    files = {path: File.of(text, 0o600) for path, text in (files or {PATH: STATIC}).items()}
    return bridge.building(state, network, files, "eno1", "br0", vlans)


def read(text):
    return yaml.load(text, yaml.BaseLoader)["network"]


@pytest.mark.parametrize("saved", [STATIC, "\ufeff" + STATIC.replace("\n", "\r\n")])
def test_the_addressing_moves_and_all_else_stays_as_it_was_typed(saved):
    before, change = read(STATIC), plan({PATH: saved})
    after = read(change.files[PATH].text)
    card, moved = before["ethernets"].pop("eno1"), after.pop("bridges")["br0"]
    assert list(after["ethernets"].pop("eno1").items()) == list(card.items())[:4]
    assert moved == {"renderer": "networkd", "mtu": "9000", **dict(list(card.items())[4:])}
    assert after == before and change.files[PATH].mode == 0o600
    assert read(change.files[paths.NETPLAN_BRIDGE].text)["bridges"]["br0"]["macaddress"] == MAC
    assert "config: disabled" in change.files[paths.CLOUD_INIT_NETWORK].text


def test_a_removal_writes_back_the_very_files_and_deletes_every_interface_that_was_made():
    built = plan(vlans=[20], card=replace(CARD, dhcp_iaids={4: 7}))
    record = bridge.BridgeRecord.parse(built.files[paths.BRIDGE_RECORD])
    wider = bridge.adding_vlans(record, NetworkState(), [30])
    assert wider.made == ["br0t30", "br0v30"]
    removal = bridge.removing(bridge.BridgeRecord.parse(wider.files[paths.BRIDGE_RECORD]))
    assert removal.files == dict.fromkeys(built.files) | {PATH: File.of(STATIC, 0o600)}
    assert set(removal.deleted) == {*built.made, *wider.made}


@pytest.mark.parametrize(
    ("given_", "said"),
    [
        ({"is_wireless": True}, "Wi-Fi"),
        ({"card": replace(CARD, master="bond0")}, "a port of a bridge or a bond"),
        ({"card": replace(CARD, network_file=None)}, "NetworkManager"),
        ({"card": replace(CARD, by_hand=("192.0.2.9",))}, "192.0.2.9"),
        ({"card": replace(CARD, drop_ins=("/etc/x.conf",))}, "/etc/x.conf"),
        ({"others": {"eno2": CARD}}, "also matches eno2"),
        ({"others": {"br0": LiveInterface()}}, "already has an interface named br0"),
        ({"others": {"v": LiveInterface(vlan=("eno1", 20))}, "vlans": [20]}, "v already has"),
        ({"files": {PATH: STATIC.replace("wakeonlan: yes", "auth: {}")}}, "gives eno1 auth"),
        ({"files": {"/run/netplan/eno1.yaml": STATIC}}, "not in /etc/netplan"),
        ({"files": {PATH: STATIC + "  bridges: {br0: {}}"}}, "already defines br0"),
        ({"files": {PATH: STATIC + "  ethernets: {eno3: {}}"}}, "the key ethernets twice"),
        ({"files": {PATH: "network: ["}}, "not valid YAML"),
        ({"files": {PATH: "# nothing"}}, "no file"),
    ],
)
def test_what_cannot_be_carried_over_whole_is_refused(given_, said):
    with pytest.raises(Refusal, match=said):
        plan(**given_)


def test_a_change_counts_only_once_the_bridge_has_all_and_the_card_has_nothing():
    change, before = plan(), NetworkState(interfaces={"eno1": CARD})

    def faults(card, on_bridge):
        return list(
            change.faults(before, NetworkState(interfaces={"eno1": card, "br0": on_bridge}))
        )

    port = LiveInterface(master="br0")
    assert faults(port, CARD) == []
    assert faults(CARD, CARD) == ["eno1 is a port of no bridge"]
    assert faults(replace(CARD, master="br0"), CARD) == ["eno1 still has an address"]
    assert faults(port, replace(CARD, dns=frozenset())) == ["br0 lacks DNS server 192.0.2.1"]


def test_a_change_that_costs_another_interface_its_address_does_not_count():
    after = {"eno1": LiveInterface(master="br0"), "br0": CARD}
    before = NetworkState(interfaces={"eno1": CARD, "eno2": CARD})
    assert list(plan().faults(before, NetworkState(interfaces=after))) == [
        "eno2 has lost 192.0.2.5/24"
    ]


def test_the_fact_tells_what_was_added_by_hand_and_the_dhcp_client_id():
    addresses = [{"local": f"192.0.2.{n}", "prefixlen": 24, "scope": "global"} for n in (5, 9)] + [
        {"local": "2001:db8::1", "prefixlen": 64, "scope": "global", "temporary": True}
    ]
    routes = [
        {"dst": "default", "gateway": "192.0.2.1", "dev": "eno1", "protocol": "dhcp"},
        {"dst": "192.0.2.0/24", "dev": "eno1", "protocol": "kernel"},
        {"dst": "198.51.100.0/24", "gateway": "192.0.2.2", "dev": "eno1"},
    ]
    foreign = {"Address": [192, 0, 2, 9], "ConfigSource": "foreign"}
    output = [
        *("# addresses", json.dumps([{"ifindex": 2, "ifname": "eno1", "addr_info": addresses}])),
        *("# routes", json.dumps(routes), "[]"),
        *("# networkd", json.dumps({"Interfaces": [{"Name": "eno1", "Addresses": [foreign]}]})),
        *("# client ids", "/run/systemd/netif/leases/2:CLIENTID=ff0000010200020000ab11"),
        *("# dhcp6 iaids", "/run/systemd/netif/links/2:DHCP6_CLIENT_IAID=0xab"),
    ]
    card = NetworkSetup().process(output).of("eno1")
    assert card.addresses == {"192.0.2.5/24", "192.0.2.9/24"} and card.dhcp_iaids == {
        4: 0x102,
        6: 0xAB,
    }
    assert card.by_hand == ("192.0.2.9", "198.51.100.0/24 via 192.0.2.2")


KEYS = st.sampled_from(["network", "ethernets", "bridges", "eno1", "dhcp4", "mtu", "auth"])
DOCUMENTS = st.recursive(
    st.text("a0: ", max_size=4) | st.none(),
    lambda inner: st.lists(inner | KEYS, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@seed(1)
@settings(max_examples=150, deadline=None)
@given(DOCUMENTS, st.integers(0, 3))
def test_any_document_is_moved_or_refused(document, depth):
    for key in ("eno1", "ethernets", "network")[depth:]:
        document = {key: document}
    try:
        edited = netplan.moved_to_bridge({PATH: File.of(yaml.dump(document))}, "eno1", "br0")
    except Refusal as refusal:
        assert refusal.findings[0].code == "bridge-unsupported"
    else:
        assert "br0" in read(edited[PATH].text)["bridges"]
