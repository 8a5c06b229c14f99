"""Offers the chosen cards to KubeVirt, and sees the node advertise them."""

import time

from pyinfra_kubevirt.checks.cluster_cards import offered_devices
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.kube.wait import status_with_pods, wait_gone, wait_until
from pyinfra_kubevirt.manifests.kubevirt import permitted_device
from pyinfra_kubevirt.objects import Object, Ref, dig, quantity
from pyinfra_kubevirt.operations._cluster import KUBEVIRT, require
from pyinfra_kubevirt.operations._kubevirt import configure
from pyinfra_kubevirt.runtime import Change, Session, Steps, step
from pyinfra_kubevirt.status import Status, progressing, ready, worst

# The kubelet reports a new resource within ten seconds; a handler that takes longer is stale.
_REGISTRATION_SECONDS = 30


def resources_of(session: Session) -> list[str]:
    return sorted({session.settings.resource_name(card.gpu.pci_id) for card in session.cards})


@step
def permitted(session: Session) -> Steps:
    if not session.is_planned(KUBEVIRT.absent.code):
        require(session, KUBEVIRT)
    models = sorted({card.gpu.pci_id for card in session.cards})
    entries = [permitted_device(session.settings, pci_id) for pci_id in models]
    yield from configure(session, {session.node_name: entries}, mends=("not-permitted",))


@step
def advertised(session: Session) -> Steps:
    if any(
        map(session.is_planned, ("not-permitted", "reboot-pending", "wrong-driver", "no-driver"))
    ):
        session.plan("not-advertised")
        return
    kubevirt = require(session, KUBEVIRT)
    client, node = session.cluster, Ref("v1", "Node", session.node_name)
    timeout = session.settings.wait_timeout
    expected = {
        resource: len(offered_devices(session.host_state, kubevirt, resource))
        for resource in resources_of(session)
    }

    def counts() -> Status:
        return _counts(_node(session, node), session.host_state.boot_id, expected)

    if (status := counts()).is_ready:
        return
    if not session.previewing:
        _wait_for_handler(session, kubevirt)
        stale_at = time.monotonic() + min(_REGISTRATION_SECONDS, timeout / 3)
        wait_until(
            client,
            lambda: ready() if time.monotonic() > stale_at else counts(),
            what="the node to offer the cards",
            timeout=timeout,
            wake_on=[node],
        )
        if (status := counts()).is_ready:
            return
    session.plan("not-advertised")
    yield Change(f"restart the node's virt-handler, as {status.reason}; guests keep running")
    handlers = _handlers(session, kubevirt)
    for handler in handlers:
        client.delete(handler)
    wait_gone(client, handlers, timeout=timeout)
    _wait_for_handler(session, kubevirt)
    wait_until(
        client,
        counts,
        what="the node to offer the cards",
        timeout=timeout,
        wake_on=[node],
        code="not-advertised",
        remedy="See `kubectl -n kubevirt logs -l kubevirt.io=virt-handler`.",
    )


def _node(session: Session, ref: Ref) -> Object:
    node = session.cluster.get(ref)
    if node is None:
        raise Refusal.of(
            "node-missing",
            f"the cluster has no node named {ref.name}",
            "Set node_name, or run deploys/s02_kubernetes.py.",
        )
    return node


def _counts(node: Object, boot_id: str, expected: dict[str, int]) -> Status:
    if (dig(node, "status", "nodeInfo", "bootID") or boot_id) != boot_id:
        return progressing("the node's status dates from before the reboot")
    for resource, count in expected.items():
        actual = quantity(dig(node, "status", "allocatable", resource, default=0))
        if actual != count:
            return progressing(f"the node offers {actual} of {resource} and sysfs predicts {count}")
    return ready()


def _handlers(session: Session, kubevirt: Object) -> list[Ref]:
    pods = session.cluster.list(
        "v1",
        "Pod",
        kubevirt["metadata"]["namespace"],
        "kubevirt.io=virt-handler",
        f"spec.nodeName={session.node_name}",
    )
    return [Ref.of(pod) for pod in pods]


def _wait_for_handler(session: Session, kubevirt: Object) -> None:
    def probe() -> Status:
        pods = _handlers(session, kubevirt)
        statuses = [status_with_pods(session.cluster, pod) for pod in pods]
        return worst(statuses) if pods else progressing("it has no pod on this node")

    wait_until(session.cluster, probe, what="virt-handler", timeout=session.settings.wait_timeout)
