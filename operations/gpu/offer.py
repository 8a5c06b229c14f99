"""Offers the chosen cards to KubeVirt, and waits until the node advertises them."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.gpu.check_offered import shortfall, unseen_cards
from pyinfra_kubevirt.gpu.providers import View, provider_of
from pyinfra_kubevirt.gpu.providers.choice import models_unknown, obstacles
from pyinfra_kubevirt.guests.devices import permits
from pyinfra_kubevirt.host.cards import select
from pyinfra_kubevirt.kube.client import concurrently
from pyinfra_kubevirt.kube.reader import ObjectReader
from pyinfra_kubevirt.kube.wait import status_with_pods, wait_gone, wait_until
from pyinfra_kubevirt.objects import Object, Ref, dig
from pyinfra_kubevirt.objects.cluster import ClusterState
from pyinfra_kubevirt.objects.status import Status, progressing, ready, worst
from pyinfra_kubevirt.operations.addons.kubevirt import configure
from pyinfra_kubevirt.operations.common.converge import KUBEVIRT, require
from pyinfra_kubevirt.remote.survey import survey_guests, survey_offers, with_environments
from pyinfra_kubevirt.runtime import Change, Session, Steps, check, cluster_wide, step

# The kubelet reports a new resource within ten seconds; a handler that takes longer is stale.
_REPORT_SECONDS = 10
_REGISTRATION_SECONDS = 30
_HOST_CHANGES = ("reboot-pending", "wrong-driver", "no-driver")


def view_of(
    session: Session, survey: Callable[[ObjectReader], ClusterState] = survey_offers
) -> View:
    """Return a view of the host and the cluster as they are now.

    Refuses if no card can be chosen.
    """
    _ = session.cards
    return View.of(survey(session.objects), session.host_state, session.settings)


def view_with_holders(session: Session) -> View:
    view = view_of(session, survey_guests)
    cluster = with_environments(session.cluster, view.cluster, view.node)
    return View(view.settings, view.host, cluster, view.node)


@check
def provided(session: Session) -> None:
    """Refuse problems that no stage fixes, such as a missing plugin, before anything is written."""
    if any(map(session.is_planned, ("cluster-absent", "node-missing", *_HOST_CHANGES))):
        return
    provider = provider_of(session.settings)
    # Whether a vGPU may be deleted depends on who has it.
    view = view_with_holders(session) if provider.divides_cards else view_of(session)
    if view.node and view.cluster.node(view.node) is None:
        raise Refusal.of(
            "node-missing",
            f"the cluster has no node named {view.node}",
            "Set node_name, or run deploys/s02_kubernetes.py.",
        )
    session.judge([*obstacles(view), *models_unknown(view)])
    session.judge([*provider.cluster_findings(view), *unseen_cards(view)])


def views_of_all(session: Session) -> list[View]:
    """Return a view for each host in this run whose cards could be chosen.

    The other hosts are left out, because they fail in their own steps.
    """
    own = view_of(session)

    def of_peer(peer: Session) -> View | None:
        with suppress(Refusal):
            selection = select(peer.host_state, peer.settings)
            if not any(finding.is_error for finding in selection.findings):
                return View.of(own.cluster, peer.host_state, peer.settings)
        return None

    others = [peer for peer in session.peers if peer is not session]
    return [own, *filter(None, concurrently(of_peer, others))]


@step
@cluster_wide
def permitted(session: Session) -> Steps:
    if not session.is_planned(KUBEVIRT.absent.code):
        require(session, KUBEVIRT)
    shares = {
        view.owner: [
            *provider_of(view.settings).entries(view),
            *permits(view.host, view.settings.declared_guests),
        ]
        for view in views_of_all(session)
    }
    yield from configure(session, shares, fixes=("not-permitted",))


@step
def advertised(session: Session) -> Steps:
    yield from await_offers(session)


def await_offers(session: Session) -> Steps:
    if any(map(session.is_planned, ("not-permitted", "node-missing", *_HOST_CHANGES))):
        session.plan("not-advertised")
        return
    kubevirt = require(session, KUBEVIRT)
    provider, timeout = provider_of(session.settings), session.settings.wait_timeout
    if (status := _counts(session)).is_ready:
        return
    # Only the host can show that virt-handler has missed something.
    if provider.is_virt_handler and session.sees_host:
        if not session.previewing:
            _wait_for_handler(session, kubevirt)
            stale_at = time.monotonic() + min(_REGISTRATION_SECONDS, timeout / 3)
            _wait(session, lambda: ready() if time.monotonic() > stale_at else _counts(session))
            if (status := _counts(session)).is_ready:
                return
        session.plan("not-advertised")
        yield Change(f"restart the node's virt-handler, as {status.reason}; guests keep running")
        restart_handler(session)
        return
    if session.previewing:
        session.plan("not-advertised")
        session.log(f"The run will wait, as {status.reason}")
        return
    _wait(session, lambda: _counts(session))
    if len(session.node_names) > 1 and session.settings.expected_gpu_count is None:
        # With no expected count, wait a little longer: each node's kubelet reports in its own time.
        time.sleep(min(_REPORT_SECONDS, timeout / 30))


def restart_handler(session: Session) -> None:
    """Restart virt-handler to rescan the host, and wait for the node to offer the cards."""
    kubevirt = require(session, KUBEVIRT)
    handlers = _handlers(session, kubevirt)
    for handler in handlers:
        session.cluster.delete(handler)
    wait_gone(session.cluster, handlers, timeout=session.settings.wait_timeout)
    _wait_for_handler(session, kubevirt)
    _wait(session, lambda: _counts(session))


def _counts(session: Session) -> Status:
    provider, view = provider_of(session.settings), view_of(session)
    reported = dig(view.cluster.node(view.node or ""), "status", "nodeInfo", "bootID")
    if (reported or view.boot_id) != view.boot_id:
        return progressing("the node's status dates from before the reboot")
    for offer in provider.offers(view):
        if problem := shortfall(view, offer):
            if provider.divides_cards:
                session.forget()  # The vGPUs are still being made, so read the host again.
            return progressing(problem)
    return ready()


def _wait(session: Session, probe: Callable[[], Status]) -> None:
    remedy = provider_of(session.settings).remedy
    if provider_of(session.settings).is_virt_handler:
        remedy = "See `kubectl -n kubevirt logs -l kubevirt.io=virt-handler`."
    if not session.sees_host:
        drivers = provider_of(session.settings).drivers
        remedy = f"Check the id, and that the cards are {drivers}. {remedy}"
    # With no nodes to watch, the wait polls often instead.
    nodes = session.node_names if provider_of(session.settings).shows_on_node else ()
    wait_until(
        session.cluster,
        probe,
        what="the node to offer the cards",
        timeout=session.settings.wait_timeout,
        wake_on=[Ref("v1", "Node", name) for name in nodes],
        code="not-advertised",
        remedy=remedy,
    )


def handler_started_at(session: Session) -> datetime | None:
    """Return when the node's virt-handler started, by the node's clock."""
    for pod in _handler_pods(session, require(session, KUBEVIRT)):
        for container in dig(pod, "status", "containerStatuses", default=[]):
            if started := dig(container, "state", "running", "startedAt"):
                return datetime.fromisoformat(started)
    return None


def _handlers(session: Session, kubevirt: Object) -> list[Ref]:
    return list(map(Ref.of, _handler_pods(session, kubevirt)))


def _handler_pods(session: Session, kubevirt: Object) -> list[Object]:
    return session.cluster.list(
        "v1",
        "Pod",
        kubevirt["metadata"]["namespace"],
        "kubevirt.io=virt-handler",
        f"spec.nodeName={session.node_name}",
    )


def _wait_for_handler(session: Session, kubevirt: Object) -> None:
    def probe() -> Status:
        pods = _handlers(session, kubevirt)
        statuses = [status_with_pods(session.cluster, pod) for pod in pods]
        return worst(statuses) if pods else progressing("it has no pod on this node")

    wait_until(session.cluster, probe, what="virt-handler", timeout=session.settings.wait_timeout)
