"""The first half of a reset: guests, KubeVirt and the cluster."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from pyinfra_kubevirt.cluster import kubeadm
from pyinfra_kubevirt.cluster.kubeadm import name_conflicts
from pyinfra_kubevirt.facts.boot import BootSetup
from pyinfra_kubevirt.findings import Finding, Refusal, Severity
from pyinfra_kubevirt.gpu import proof_record
from pyinfra_kubevirt.host import paths
from pyinfra_kubevirt.kube.client import Client, concurrently
from pyinfra_kubevirt.kube.wait import wait_gone
from pyinfra_kubevirt.objects import Ref
from pyinfra_kubevirt.objects.cluster import full_name
from pyinfra_kubevirt.objects.labels import KUBEVIRT_API, is_ours
from pyinfra_kubevirt.operations.addons.kubevirt import configure
from pyinfra_kubevirt.operations.cluster.node import node_state
from pyinfra_kubevirt.operations.common import files
from pyinfra_kubevirt.operations.common.converge import KUBEVIRT
from pyinfra_kubevirt.operations.disks import kept
from pyinfra_kubevirt.operations.guests import power
from pyinfra_kubevirt.operations.guests.node_downtime import instances_here
from pyinfra_kubevirt.runtime import Change, Session, Steps, check, step
from pyinfra_kubevirt.templates import render

_DELETE_SECONDS = 300
# kubeadm gives up on a pod that is slow to stop. An etcd that lived on would keep its ports from
# the next install. containerd can also lose track of a container whose start was cancelled, and
# then only its shim shows it. This prints the containers that still run afterwards.
_KILL_CONTAINERS = """
running() { ctr --namespace k8s.io tasks list --quiet 2>/dev/null || true; }
for task in $(running); do ctr --namespace k8s.io tasks delete --force "$task" >&2 || true; done
if running | grep .; then exit; fi
shim='^[^ ]*/containerd-shim[^ ]* -namespace k8s.io .* -address /run/containerd/containerd.sock$'
lost() { pgrep -f "$shim" 2>/dev/null || true; }
for second in $(seq 10); do
    [ "$(lost)" ] || exit 0
    for id in $(lost); do kill -KILL $(pgrep -P "$id") "$id" || true; done
    sleep 1
done
lost | sed 's/^/shim-/'
"""


@check
def require_confirmation(session: Session) -> None:
    settings, known = session.settings, [host.name for host in session.host.inventory]
    named = [*settings.confirm_reset, *settings.confirm_delete_disks]
    strangers = [name for name in named if name not in known]
    if strangers or not any(
        peer.host.name in peer.settings.confirm_reset for peer in _all(session)
    ):
        raise Refusal.of(
            "reset-not-confirmed",
            "a reset removes the cluster from a host, and the settings name "
            f"{', '.join(named) or 'none'}; the hosts are {', '.join(known)}",
            "Add --data confirm_reset=NAME. With --dry it lists all that would go.",
        )
    session.judge(_left_out(session))
    if session.host.name not in settings.confirm_reset:
        session.log("confirm_reset does not name this host, so the host stays as it is")
    elif not settings.builds_cluster or (
        node_state(session).cluster.present and not has_our_cluster(session)
    ):
        raise Refusal(_not_ours(session))
    elif has_our_cluster(session):
        kept.on_host(session)
        session.judge(name_conflicts(node_state(session).cluster, session.node_name))
        _require_no_other_nodes(session, going=settings.confirm_reset)


@step
def guests_off(session: Session) -> Steps:
    if not has_our_cluster(session):
        return
    if (client := api_if_up(session)) is None:
        _require_no_qemu(session)
        return
    if not (instances := instances_here(session)):
        return
    yield Change(f"shut down {', '.join(map(full_name, instances))}")

    def shut_down(instance: Ref) -> tuple[Finding, ...]:
        if client.get(vm := replace(instance, kind="VirtualMachine")):
            return power.stop(session.cluster_handle, vm).findings
        client.delete(instance)
        wait_gone(client, [instance], timeout=session.settings.wait_timeout)
        return ()

    with unless_broken(session, "stopping the guests"):
        client.patch(Ref("v1", "Node", session.node_name), {"spec": {"unschedulable": True}})
        ends = concurrently(shut_down, map(Ref.of, instances))
        session.judge(replace(each, severity=Severity.WARNING) for end in ends for each in end)


@step
def cards_withdrawn(session: Session) -> Steps:
    """Remove a worker's entries from the KubeVirt CR, except those that another node also wants."""
    client = api_if_up(session) if session.is_worker and has_our_cluster(session) else None
    if client and client.list(KUBEVIRT.api_version, KUBEVIRT.kind):
        with unless_broken(session, "withdrawing the cards"):
            yield from configure(session, {session.node_name: []}, waits=False)


@step
def worker_left(session: Session) -> Steps:
    if session.is_worker and has_our_cluster(session):
        client, node = api_if_up(session), session.node_name
        yield Change(f"take node {node} out of the cluster with `kubeadm reset`, network and all")
        _kubeadm_reset(session)
        if client is None:
            problem = f"the cluster is away, so it still lists node {node}"
            session.judge(
                [Finding("node-remains", problem, f"kubectl delete node {node}", Severity.WARNING)]
            )
        else:
            with unless_broken(session, f"deleting node {node}"):
                client.delete(Ref("v1", "Node", node))
                client.delete(proof_record.record_ref(node))
        _forget_cluster(session)


@step
def kubevirt_removed(session: Session) -> Steps:
    """Uninstall KubeVirt, so that its operator removes what it has put on the node.

    The operator itself is removed with the cluster.
    """
    if session.is_worker or not has_our_cluster(session) or (client := api_if_up(session)) is None:
        return
    if not (resources := list(map(Ref.of, client.list(KUBEVIRT.api_version, KUBEVIRT.kind)))):
        return
    # Uninstalling deletes every guest, and with it the claims that it owns.
    machines = client.list(KUBEVIRT_API, "VirtualMachine")
    if left := [vm for vm in machines if not (session.previewing and is_ours(vm))]:
        session.log(
            "KubeVirt is removed only with the cluster, as it still has these VMs: "
            f"{', '.join(map(full_name, left))}"
        )
        return
    yield Change("uninstall KubeVirt")
    _require_no_other_nodes(session, going=())
    with unless_broken(session, "uninstalling KubeVirt"):
        delete_all(session, resources)


@step
def cluster_removed(session: Session) -> Steps:
    if not session.is_worker and has_our_cluster(session):
        yield Change(
            "remove the cluster and every object in it with `kubeadm reset`, network and all"
        )
        _require_no_other_nodes(session, going=())
        _kubeadm_reset(session)
        _forget_cluster(session)


def has_our_cluster(session: Session) -> bool:
    entry = files.read_record(session).cluster
    return node_state(session).cluster.is_recorded_as_ours(entry)


def api_if_up(session: Session) -> Client | None:
    """Return the cluster's client, or None if the host's cluster does not answer.

    That is no error, since a broken cluster is a reason for a reset.
    """
    answers = False
    with session.only_if_up():
        # A control plane that was rebuilt knows nothing of an old worker's disks.
        entry = files.read_record(session).cluster
        if entry is None or node_state(session.control_plane).cluster.is_recorded_as_ours(entry):
            session.cluster.list("v1", "Node")
            answers = True
    return session.cluster if answers else None


def delete_all(session: Session, refs: list[Ref]) -> None:
    for ref in refs:
        session.cluster.delete(ref)
    wait_gone(session.cluster, refs, timeout=min(session.settings.wait_timeout, _DELETE_SECONDS))


@contextmanager
def unless_broken(session: Session, doing: str) -> Iterator[None]:
    """Turn a failure in the block into a warning, unless guests still run on the host.

    Use it only for work that no disk depends on, which the reset can do without.
    """
    try:
        yield
    except Refusal as refusal:
        try:
            _require_no_qemu(session)
        except Refusal as running:
            raise Refusal(*refusal.findings, *running.findings) from None
        skipped = Finding(
            "reset-step-skipped",
            f"{doing} failed, and the reset goes on: {refusal.findings[0].problem}",
            "If the cluster stays, fix it and delete what is left of this node with kubectl.",
            Severity.WARNING,
        )
        session.judge([skipped])


def _require_no_qemu(session: Session) -> None:
    """Refuse if QEMU processes run on the host, which knows that better than a broken cluster."""
    session.forget(BootSetup)
    if count := session.fact(BootSetup).qemu_processes:
        running = Finding(
            "guests-running",
            f"{count} guests still run under QEMU, and a reset would cut their power",
            "Shut them down from within. If they are not this cluster's, add guests-running to "
            "waived_findings.",
        )
        session.judge([running])


def _not_ours(session: Session) -> Finding:
    problem = "we did not create the cluster on this host, so we do not reset it"
    remedy = (
        "Back up its volumes, and remove it by the means that made it. A reset then undoes this "
        "library's changes to the host."
    )
    entry = files.read_record(session).cluster if session.settings.builds_cluster else None
    if entry and entry.origin == "created" and not entry.authorities:
        problem = "our `kubeadm init` was cut short, and nothing shows that it made this cluster"
        remedy += (
            " If nobody has made a cluster here since, hand this one over: "
            f"sudo cp {kubeadm.CA} {paths.OUR_CA}"
        )
    return Finding("cluster-not-ours", problem, remedy)


def _left_out(session: Session) -> Iterator[Finding]:
    """Yield a finding if --limit leaves out hosts that are to be reset.

    It is an error if all of them are left out, since the run would then do nothing.
    """
    named = []
    for peer in _all(session):
        with suppress(Refusal):
            named += [peer.host] * (peer.host.name in peer.settings.confirm_reset)
    if names := [host.name for host in named if not host.state.is_host_in_limit(host)]:
        yield Finding(
            "host-left-out",
            f"confirm_reset names {', '.join(names)}, which --limit leaves out of this run",
            "Add that host to --limit, or drop --limit.",
            Severity.ERROR if len(names) == len(named) else Severity.WARNING,
        )


def _all(session: Session) -> Iterator[Session]:
    return map(Session.of, session.host.inventory)


def _require_no_other_nodes(session: Session, going: tuple[str, ...]) -> None:
    """Refuse to reset the control plane while other nodes remain in the cluster.

    Their disks would be left with no record. If the cluster is down, the nodes are taken from the
    inventory.
    """
    if session.is_worker:
        return
    if client := api_if_up(session):
        leaving = {peer.node_name for peer in session.peers if peer.host.name in going}
        nodes = (Ref.of(node).name for node in client.list("v1", "Node"))
        if others := [name for name in nodes if name not in {session.node_name, *leaving}]:
            raise Refusal(
                _remaining(others, "If a node is gone for good: kubectl delete node NAME")
            )
        return

    def remains(worker: Session) -> bool:
        with suppress(Refusal):
            if worker in session.peers:
                return worker.host.name not in going and has_our_cluster(worker)
        return True

    workers = (peer for peer in map(Session.of, session.roster.hosts) if peer.is_worker)
    if others := [worker.host.name for worker in workers if remains(worker)]:
        otherwise = (
            "A host that this run does not reach counts as a node. If it is none, add "
            "workers-remain to waived_findings."
        )
        session.judge([_remaining(others, otherwise)])


def _remaining(nodes: list[str], otherwise: str) -> Finding:
    return Finding(
        "workers-remain",
        f"the control plane goes last, and the cluster still has {', '.join(nodes)}",
        f"Name them in confirm_reset too. {otherwise}",
    )


def _kubeadm_reset(session: Session) -> None:
    _require_no_qemu(session)
    session.progress("kubeadm removes the node's pods and files")
    reset = f"kubeadm reset --force --cri-socket {kubeadm.CRI_SOCKET}"
    session.shell.run(files.logged(reset), doing="`kubeadm reset`")
    session.forget()
    # `kubeadm reset` only warns of what it could not remove, so check.
    if left := node_state(session).cluster.present:
        raise session.shell.failure("`kubeadm reset`", f"it left {', '.join(sorted(left))}")
    if running := session.shell.run(_KILL_CONTAINERS, doing="ending leftover pods").split():
        raise session.shell.failure("`kubeadm reset`", f"it left {', '.join(running)} running")
    cleanup = render("network-cleanup.sh", pod_cidr=session.settings.pod_cidr)
    if error := session.shell.run(cleanup.text, doing="removing the pod network").strip():
        problem = f"kube-proxy's firewall rules may remain, as it could not remove them: {error}"
        session.judge([Finding("rules-remain", problem, "Reboot the host.", Severity.WARNING)])


def _forget_cluster(session: Session) -> None:
    with files.recording(session) as record:
        record.cluster = None
    session.forget_cluster()
