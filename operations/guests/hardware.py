"""Readies what a guest has of its host beside cards: its LAN, devices, CPUs and huge pages."""

import time
from collections.abc import Iterator, Sequence

from pyinfra_kubevirt.addons import multus
from pyinfra_kubevirt.checks import host as host_checks
from pyinfra_kubevirt.findings import Finding, Refusal
from pyinfra_kubevirt.gpu.providers import View
from pyinfra_kubevirt.guests.check_offered import hardware_is_permitted, shortfalls
from pyinfra_kubevirt.guests.devices import usb_resource
from pyinfra_kubevirt.guests.host_hardware import lan_network
from pyinfra_kubevirt.guests.network import attachment, lan_network_of
from pyinfra_kubevirt.kube.wait import wait_until
from pyinfra_kubevirt.objects import Object, Ref
from pyinfra_kubevirt.objects.cluster import USB_DEVICE_PREFIX, devices_asked
from pyinfra_kubevirt.objects.status import Status, progressing, ready
from pyinfra_kubevirt.operations.common.converge import converge
from pyinfra_kubevirt.operations.common.ownership import claimable
from pyinfra_kubevirt.operations.gpu.offer import handler_started_at, restart_handler, view_of
from pyinfra_kubevirt.operations.guests.placement import guests_here
from pyinfra_kubevirt.operations.guests.undeclared import settings_by_host
from pyinfra_kubevirt.runtime import Change, Session, Steps, step
from pyinfra_kubevirt.settings.guests import Guest

# The kubelet reports a new resource within ten seconds; a handler that takes longer is stale.
_REGISTRATION_SECONDS = 30
_EARLIER_STEPS = ("cluster-absent", "node-missing", "not-permitted", "hugepages-missing")


def obstacles(session: Session) -> Iterator[Finding]:
    """Yield a finding for each guest that names a host's hardware, where the host is unclear."""
    settings = session.settings
    for guest in settings.declared_guests:
        if guest.uses_host_hardware:
            hosts = [
                name
                for name, each in settings_by_host(session).items()
                if any(other.name == guest.name for other in each.declared_guests)
            ]
            if len(hosts) > 1:
                yield Finding(
                    "guest-needs-one-host",
                    f"guest {guest.name} has devices, dedicated CPUs or huge pages, and each of "
                    f"{', '.join(hosts)} declares it",
                    "Declare it only in the data of the host that it lives on.",
                    is_waivable=False,
                )
        if not session.sees_host and (guest.lan or guest.pci_devices):
            yield Finding(
                "host-needed",
                f"the bridge or the PCI devices of guest {guest.name} cannot be checked, because "
                "@local is only the controller",
                "Put the node's SSH address in the inventory in place of @local.",
                is_waivable=not guest.pci_devices,
            )


@step
def lan_networks(session: Session) -> Steps:
    links = dict.fromkeys(guest.lan for guest in guests_here(session) if guest.lan)
    if not links:
        return
    is_installed = session.objects.serves(multus.API, multus.ATTACHMENT)
    if not (is_installed or session.is_planned(multus.ABSENT.code)):
        raise Refusal(multus.ABSENT)
    wanted = [attachment(session.settings, link, session.host_state) for link in links]
    yield from converge(session, claimable(session, wanted), wait=False)


@step
def offered(session: Session) -> Steps:
    session.judge(obstacles(session))
    yield from offered_to(session, guests_here(session))


def ready_to_start(session: Session, vm: Object) -> Steps:
    """Refuse to start a guest that would be cut off, or would wait for a device."""
    guest = _declared(session, vm)
    if guest is None or not (guest.lan or guest.uses_host_hardware):
        return
    # The other guests' faults must not keep this one off.
    alone = session.settings.with_guests([guest])
    session.judge(host_checks.run(host_checks.WORKSTATION, session.host_state, alone))
    defined = lan_network_of(vm["spec"]["template"]["spec"])
    if guest.lan and defined not in (None, lan_network(View(alone, session.host_state), guest)):
        raise Refusal.of(
            "lan-not-attached",
            f"guest {guest.name} is still defined on {defined}, which the settings no longer name",
            "Run deploys/site.py first.",
        )
    yield from offered_to(session, [guest])


def require_usb_devices(session: Session, vm: Object) -> None:
    """Make sure, before a guest is shut down, that its USB devices let it start again."""
    asked = devices_asked(vm["spec"]["template"]["spec"])
    if not any(each.startswith(USB_DEVICE_PREFIX) for each in asked):
        return
    if guest := _declared(session, vm):
        in_use = tuple(each for each in guest.usb_devices if usb_resource(each) in asked)
        only_usb = Guest.model_construct(name=guest.name, usb_devices=in_use)
        alone = session.settings.with_guests([only_usb])
        session.judge(host_checks.run(host_checks.DEVICES, session.host_state, alone))
        for change in offered_to(session, [only_usb]):
            session.log(f"Now: {change.description}")


def _declared(session: Session, vm: Object) -> Guest | None:
    """Return the VM's guest as one that is meant to run."""
    named = (guest for guest in guests_here(session) if guest.name == Ref.of(vm).name)
    return next((guest.model_copy(update={"state": "running"}) for guest in named), None)


def offered_to(session: Session, guests: Sequence[Guest]) -> Steps:
    """Wait until the node offers what the guests need, and have virt-handler look again if not.

    It looks for devices only as it starts, so it misses a USB device that was plugged in again.
    """
    if not any(guest.uses_host_hardware for guest in guests):
        return
    if any(map(session.is_planned, _EARLIER_STEPS)):
        session.plan("not-advertised")
        return
    view = view_of(session)
    session.judge(hardware_is_permitted(view.cluster, view.host, view.settings.with_guests(guests)))

    def probe() -> Status:
        problem = next(shortfalls(view_of(session), guests), None)
        return progressing(problem) if problem else ready()

    def wait(grace: float = float("inf")) -> None:
        until = time.monotonic() + grace
        wait_until(
            session.cluster,
            lambda: ready() if time.monotonic() > until else probe(),
            what="the node to offer what the guests need",
            timeout=session.settings.wait_timeout,
            wake_on=[Ref("v1", "Node", name) for name in session.node_names],
            code="not-advertised",
            remedy="See `kubectl describe node`, and the log of the node's virt-handler pod.",
        )

    stale = _plugged_in_after_handler(session, guests)
    if not (stale or session.previewing):
        wait(min(_REGISTRATION_SECONDS, session.settings.wait_timeout / 3))
    if not (reason := stale or probe().reason):
        return
    session.plan("not-advertised")
    if session.sees_host:
        yield Change(f"restart the node's virt-handler, as {reason}; guests keep running")
        restart_handler(session)
    if not session.previewing:
        wait()


def _plugged_in_after_handler(session: Session, guests: Sequence[Guest]) -> str:
    """Name a USB device that is newer than virt-handler.

    The node's count does not show this, since the handler goes on offering the old device.
    """
    ids = {usb_id for guest in guests if not guest.is_kept_off for usb_id in guest.usb_devices}
    devices = [each for each in session.host_state.usb_devices if each.usb_id in ids]
    started = handler_started_at(session) if devices else None
    late = (d for d in devices if started and d.plugged_at and d.plugged_at > started)
    return next((f"{device} was plugged in after it started" for device in late), "")
