"""The first operations of stages 00, 02, 05 and 07, which refuse up front what cannot work."""

from contextlib import suppress

from pyinfra_kubevirt.checks import host as checks
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.guests import check_fit_nodes
from pyinfra_kubevirt.guests.check_settings import doubtful_settings
from pyinfra_kubevirt.host.cards import select
from pyinfra_kubevirt.host.check_machine import node_address_is_fixed, os_is_supported
from pyinfra_kubevirt.kube.client import concurrently
from pyinfra_kubevirt.objects.cluster import full_name
from pyinfra_kubevirt.operations.cluster import control_plane
from pyinfra_kubevirt.operations.cluster.installed_version import (
    kubelet_is_not_behind,
    note_kubernetes,
)
from pyinfra_kubevirt.operations.common import bundles, files
from pyinfra_kubevirt.operations.gpu.offer import view_of
from pyinfra_kubevirt.operations.guests import capacity, hardware
from pyinfra_kubevirt.operations.guests.placement import guests_here
from pyinfra_kubevirt.operations.host import boot, bridge
from pyinfra_kubevirt.operations.maintenance import cpus_and_pages, reboot
from pyinfra_kubevirt.remote.survey import survey_guests
from pyinfra_kubevirt.runtime import Session, check, cluster_wide


@check
def for_binding(session: Session) -> None:
    note_kubernetes(session)
    state, settings = session.host_state, session.settings
    files.read_record(session)
    # After a change of provider, these may come from a binding of ours that is about to go.
    ours = (
        {"dra-hands-back", "vendor-driver-missing", "device-twin-bound"}
        if state.recorded
        else set()
    )
    ours |= {"bridge-not-built"}
    ours |= {"cpu-policy-missing", "hugepages-missing"} if settings.builds_cluster else set()
    session.judge(hardware.obstacles(session))
    # Warnings are preflight's to give: they may no longer hold after the reboot.
    errors = [
        finding
        for finding in checks.run(checks.PREFLIGHT, state, settings)
        if finding.is_error and finding.code not in checks.FIXED_BY_HOST_STAGE | ours
    ]
    # A reboot would be wasted on a host where stage 02 then stops.
    # Elsewhere there is no stage 02, and only this stage needs a system that we know.
    more = (
        [*control_plane.obstacles(session), *kubelet_is_not_behind(session)]
        if settings.builds_cluster
        else os_is_supported(state, settings)
    )
    session.judge([*errors, *more])
    session.judge([*boot.obstacles(session), *cpus_and_pages.obstacles(session)])
    bridge.planned_change(session)
    session.judge(reboot.warnings(session))


@check
def for_kubernetes(session: Session) -> None:
    note_kubernetes(session)
    files.read_record(session)
    wanted = (*checks.INSTALLABLE, node_address_is_fixed)
    findings = checks.run(wanted, session.host_state, session.settings)
    session.judge([*findings, *control_plane.obstacles(session), *kubelet_is_not_behind(session)])


@check
def room_for_guests(session: Session) -> None:
    """Refuse guests that the scheduler would find no memory or CPU for."""
    bundles.note_kubevirt(session)
    guests = guests_here(session)
    session.judge(doubtful_settings(guests))
    session.judge(capacity.shortages(session, session.host_state, session.settings, guests))


@check
def for_guests(session: Session) -> None:
    """Check that the nodes offer enough cards for the guests, where there is no host to look at.

    The Node objects tell what is offered. The check is skipped if every guest exists already.
    """
    if session.sees_host or session.is_planned("not-advertised"):
        return
    view = view_of(session, survey_guests)
    there, settings = set(map(full_name, view.cluster.vms)), session.settings
    guests = guests_here(session)
    if any(f"{settings.vm_namespace}/{guest.name}" not in there for guest in guests):
        session.judge(check_fit_nodes.once_cards_are_offered(view, guests))


@check
@cluster_wide
def have_a_card(session: Session) -> None:
    """Refuse if no host of the cluster has a card. A single host of several may have none.

    The check is skipped if the run leaves hosts out, since those may have the cards.
    """

    def has_none(peer: Session) -> bool:
        with suppress(Refusal):
            return select(peer.host_state, peer.settings).is_spared
        return False

    peers = session.peers
    if len(peers) == len(session.roster.hosts) and all(concurrently(has_none, peers)):
        raise Refusal.of(
            "gpu-missing",
            f"no host of the cluster has a card: {', '.join(p.host.name for p in peers)}",
            "Compare with `lspci -Dnn` on each, and name the cards in gpu_pci_addresses.",
        )
