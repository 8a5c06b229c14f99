"""Exposes each guest's RDP or SSH port, and its further ports, through a Service."""

from collections.abc import Iterator

from pyinfra_kubevirt.addons import metallb
from pyinfra_kubevirt.addons.required import Part
from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.guests.check_address import addresses_are_free
from pyinfra_kubevirt.guests.service import service, service_ref
from pyinfra_kubevirt.guests.vm import (
    GUEST_LABEL,
)
from pyinfra_kubevirt.objects import Object, Ref, dig
from pyinfra_kubevirt.objects.labels import is_ours
from pyinfra_kubevirt.operations.common.converge import converge, require
from pyinfra_kubevirt.operations.common.ownership import claimable
from pyinfra_kubevirt.operations.guests.placement import guests_here
from pyinfra_kubevirt.runtime import Change, Session, Steps, step

_POOL = Part(
    metallb.API,
    "IPAddressPool",
    Finding("pool-absent", "MetalLB has no address pool", "Run deploys/s13_metallb.py."),
)


@step
def expose_at_fixed_addresses(session: Session) -> Steps:
    """Give guests the addresses that they name, before MetalLB hands those to other guests."""
    guests = [guest for guest in guests_here(session) if guest.address]
    if wanted := [service(session.settings, guest) for guest in guests]:
        session.judge(addresses_are_free(wanted, session.objects.list("v1", "Service")))
        yield from _expose(session, wanted, wait=True)


@step
def services(session: Session) -> Steps:
    """Expose the guests that name no address."""
    session.judge(_services_left_behind(session))
    guests = [guest for guest in guests_here(session) if not guest.address]
    yield from _expose(session, [service(session.settings, each) for each in guests], wait=False)


def _expose(session: Session, wanted: list[Object], *, wait: bool) -> Steps:
    balanced = [Ref.of(each) for each in wanted if each["spec"]["type"] == "LoadBalancer"]
    if balanced and not session.is_planned(_POOL.absent.code):
        require(session, _POOL)
    yield from converge(session, claimable(session, wanted), wait=wait)
    for each in wanted:
        if Ref.of(each) in balanced:
            yield from _close_node_port(session, each)


def _services_left_behind(session: Session) -> Iterator[Finding]:
    """Warn of each Service that a guest still has for its earlier protocol, after `os` changed."""
    if not guests_here(session):
        return
    settings = session.settings
    wanted = {guest.name: service_ref(settings, guest) for guest in guests_here(session)}
    for live in filter(is_ours, session.objects.list("v1", "Service", settings.vm_namespace)):
        ref, guest = Ref.of(live), dig(live, "spec", "selector", GUEST_LABEL)
        if wanted.get(guest, ref) != ref:
            yield Finding(
                "service-left-behind",
                f"{ref} still leads to guest {guest}, and the settings expose and source_ranges do "
                "not apply to that Service",
                f"kubectl -n {ref.namespace} delete service {ref.name}",
                Severity.WARNING,
            )


def _close_node_port(session: Session, wanted: Object) -> Steps:
    """Remove the node port that a load balancer keeps from when it was a NodePort Service.

    That port would bypass the source ranges.
    """
    ref, ours = Ref.of(wanted), [port["name"] for port in wanted["spec"]["ports"]]
    ports = dig(session.cluster.get(ref), "spec", "ports", default=[])
    closed = [
        {key: port[key] for key in port if key != "nodePort" or port.get("name") not in ours}
        for port in ports
    ]
    if closed != ports:
        yield Change(f"close the node port of {ref}")
        session.cluster.patch(ref, {"spec": {"ports": closed}})
