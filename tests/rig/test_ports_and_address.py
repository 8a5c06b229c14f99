"""Guests get further ports and fixed addresses. The tests run in order."""

import pytest

from lab.rig import make_qcow2
from lab.standin.metallb import address_of
from tests.rig.copies import GUESTS, IMPORT, entry, instance_uid
from tests.rig.expect import command, quiet, refused, succeeded


def declare(rig, *, cad=None, twin=None, ports=()):
    """`cad` and `twin` are places in the pool."""

    def at(place):
        return {} if place is None else {"address": address(rig, place)}

    small = {"gpus": 0, "disks": []}
    rig.data["guests"] = [
        entry("twin", state="stopped", **small, **at(twin)),
        entry("cad", ports=list(ports), **small, **at(cad)),
    ]


def address(rig, place):
    return f"{rig.server.block}.0.{200 + place}"


def service(rig, name):
    return rig.api.get("Service", f"{name}-ssh", "vms")


def addresses(rig):
    return [address_of(service(rig, name)) for name in ("cad", "twin")]


@pytest.fixture(scope="module", autouse=True)
def _guests(rig):
    make_qcow2(rig.hosts[0].path(entry()["image_remote_path"]))
    rig.data["metallb_addresses"] = rig.pool
    declare(rig, cad=0, ports=[47989, "47998-47999/udp"])
    stack = (f"deploys/{each}.py" for each in ("s03_storage", "s04_kubevirt", "s13_metallb"))
    succeeded(rig.pyinfra(*stack, IMPORT, GUESTS))


def test_a_guest_gets_its_address_before_another_can_take_it(rig):
    assert addresses(rig) == [address(rig, 0), address(rig, 1)]
    assert f"SSH {address(rig, 0)}:22" in quiet(rig, GUESTS)
    shown = command(rig, "status", rig.inventory()).stdout
    assert f"SSH {address(rig, 0)}:22, TCP 47989, UDP 47998-47999" in shown


def test_an_address_that_another_guest_has_is_refused_and_nothing_is_lost(rig):
    declare(rig, cad=1)
    before = len(rig.writes())
    assert "Service vms/twin-ssh has" in refused(rig.pyinfra(GUESTS), "address-taken")
    assert rig.writes()[before:] == []


def test_two_guests_swap_addresses_and_ports_close_with_no_restart(rig):
    running = instance_uid(rig)
    declare(rig, cad=1, twin=0)
    assert "warning [" not in succeeded(rig.pyinfra(GUESTS))
    assert addresses(rig) == [address(rig, 1), address(rig, 0)]
    assert [each["port"] for each in service(rig, "cad")["spec"]["ports"]] == [22]
    assert instance_uid(rig) == running


def test_status_says_where_each_node_port_leads(rig):
    rig.data["guests"] = [entry(gpus=0, disks=[], ports=["8000-8001"], expose="node-port")]
    succeeded(rig.pyinfra(GUESTS))
    _, first, second = (each["nodePort"] for each in service(rig, "cad")["spec"]["ports"])
    shown = command(rig, "status", rig.inventory()).stdout
    assert f"TCP {first} (to 8000), TCP {second} (to 8001)" in shown
