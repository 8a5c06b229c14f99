"""Where people reach each guest. Nothing is dialled here."""

from collections.abc import Iterable

from pyinfra_kubevirt.guests.endpoint import (
    Endpoint,
    address_of_node,
    may_await_install,
    outside_endpoint,
    screen_command,
)
from pyinfra_kubevirt.guests.network import lan_address
from pyinfra_kubevirt.guests.service import protocol, service_ref
from pyinfra_kubevirt.guests.vm import instance_of, vm_ref
from pyinfra_kubevirt.objects import Object, Ref, dig
from pyinfra_kubevirt.objects.labels import KUBEVIRT_API
from pyinfra_kubevirt.operations.guests.placement import guests_here
from pyinfra_kubevirt.runtime import Session, check
from pyinfra_kubevirt.settings.guests import Guest

__all__ = ["Endpoint", "endpoint"]

_LABEL = "Guest"


@check
def in_summary(session: Session) -> None:
    """Put the guests' addresses in the run's summary. Within site, stage 08 does that."""
    if session.in_site or session.previewing:
        return
    vms = session.cluster.list(KUBEVIRT_API, "VirtualMachine", session.settings.vm_namespace)
    rows = session.report.facts.setdefault(session.host.name, [])
    rows[:] = [row for row in rows if row[0] != _LABEL] + summary_rows(session, vms)


def summary_rows(session: Session, vms: Iterable[Object]) -> list[tuple[str, str]]:
    states = {
        vm["metadata"]["name"]: dig(vm, "status", "printableStatus", default="new")
        for vm in vms
        if vm["metadata"]["namespace"] == session.settings.vm_namespace
    }
    return [
        (_LABEL, f"{guest.name} ({states.get(guest.name, 'absent')}): {_ways_in(session, guest)}")
        for guest in guests_here(session)
    ]


def _ways_in(session: Session, guest: Guest) -> str:
    tunnel = f"pyinfra-kubevirt guest connect inventory.py {guest.name} --{protocol(guest)}"
    way = str(endpoint(session, guest) or tunnel)
    if not (guest.lan or guest.is_installed_from_cd):
        return way
    vmi = session.cluster.get(instance_of(vm_ref(session.settings, guest)))
    if may_await_install(vmi):
        return f"{screen_command(guest.name)}; once it is installed, {way}"
    if guest.lan and vmi:
        return f"{way}; LAN {lan_address(vmi) or 'address not reported yet'}"
    return way


def endpoint(session: Session, guest: Guest) -> Endpoint | None:
    service = session.cluster.get(service_ref(session.settings, guest))
    if service is None:
        return None
    is_node_port = service["spec"]["type"] == "NodePort"
    address = _node_address(session, guest) if is_node_port else None
    ports = service["spec"]["ports"]
    ours = next((port for port in ports if port.get("name") == protocol(guest)), ports[0])
    return outside_endpoint(service, ours, address)


def _node_address(session: Session, guest: Guest) -> str:
    if given := session.settings.node_public_address:
        return given
    name, *others = session.node_names
    if others:
        vmi = session.cluster.get(instance_of(vm_ref(session.settings, guest)))
        name = dig(vmi, "status", "nodeName", default=name)
    return address_of_node(session.cluster.get(Ref("v1", "Node", name))) or name
