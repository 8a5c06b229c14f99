"""Joins a worker to the cluster. The token exists briefly, in one Secret and one file in RAM."""

from collections.abc import Iterator
from datetime import UTC, datetime
from shlex import quote

from pyinfra_kubevirt import yamlio
from pyinfra_kubevirt.cluster import join as plan
from pyinfra_kubevirt.cluster.kubeadm import ClusterFiles, Progress
from pyinfra_kubevirt.findings import Finding, Refusal
from pyinfra_kubevirt.host import paths
from pyinfra_kubevirt.host.files import without_tokens
from pyinfra_kubevirt.host.record import ClusterEntry
from pyinfra_kubevirt.objects import Object, Ref
from pyinfra_kubevirt.operations.cluster.installed_version import note_kubernetes
from pyinfra_kubevirt.operations.cluster.node import kubelet_runs, node_state, note_service
from pyinfra_kubevirt.operations.common import files
from pyinfra_kubevirt.runtime import Change, Session, Steps, step

_CONFIG = "/run/pyinfra-kubevirt-join.yaml"
_FIXES = ("node-missing", "node-not-ready", "metrics-silent")
_TIDY = (
    f"rm -f {_CONFIG} {plan.BOOTSTRAP_CONF}; "
    f"sed -i -E 's/[a-z0-9]{{6}}[.][a-z0-9]{{16}}/***/g' {paths.LAST_OUTPUT}"
)


def obstacles(session: Session) -> Iterator[Finding]:
    """Yield the findings that `join` would refuse with, even before the control plane is built."""
    control_plane, worker = session.control_plane, node_state(session).cluster
    theirs = node_state(control_plane)
    yield from plan.conflicts(worker, theirs.cluster, session.settings, session.node_name)
    if theirs.cluster.progress is not Progress.INITIALISED:
        if control_plane not in session.peers:
            yield _no_cluster(session)
    elif theirs.service("kubelet").is_active:
        yield from plan.node_conflicts(worker, _node(session), session.settings)


@step
def join(session: Session) -> Steps:
    """Make this host, which is in the group `workers`, a node of the control plane's cluster.

    Finishes a join that was interrupted, leaves a node of this cluster alone, and refuses any
    other. It never runs `kubeadm reset`. kubeadm, the kubelet and containerd must be there.

    **Example:**

    .. code:: python

        if "workers" in host.groups:
            kubeadm.join(name="Join the cluster")
    """
    if not session.is_worker:
        raise Refusal.of(
            "role-conflict",
            f"{session.host.name} is not in the group workers, so it has no cluster to join",
            "Put the host in the group workers, and its control plane in the group control_plane.",
        )
    note_kubernetes(session)
    session.judge(obstacles(session))
    state, cluster = node_state(session), node_state(session.control_plane).cluster
    if not (state.has_kubeadm or session.is_planned("kubeadm-absent")):
        raise Refusal.of(
            "kubeadm-absent", "kubeadm is not installed", "Run deploys/s02_kubernetes.py."
        )
    is_coming = session.is_planned("cluster-absent")
    if cluster.progress is not Progress.INITIALISED and not is_coming:
        raise Refusal(_no_cluster(session))
    if plan.has_joined(state.cluster) and (is_coming or _node(session)):
        yield from kubelet_runs(session, fixes=("node-not-ready",))
        if not is_coming and _tokens(session):
            yield Change("delete the token that an interrupted join left")
            _delete_tokens(session)
        return
    is_resumed = bool(state.cluster.authorities)
    session.plan(*_FIXES)
    verb = "finish joining" if is_resumed else "join"
    yield Change(
        f"{verb} the cluster of {session.control_plane.host.name} as {session.node_name}, "
        "with `kubeadm join`"
    )
    note_service(session, "kubelet")
    with files.recording(session) as record:
        if not is_resumed:
            record.cluster = ClusterEntry(
                origin="joined", authorities=list(cluster.authorities), disks=[]
            )
        record.cluster = record.cluster or ClusterEntry(origin="found")
    session.shell.run("systemctl enable --quiet kubelet", doing="enabling the kubelet")
    _join_with_a_token(session, cluster, is_resumed=is_resumed)


def _join_with_a_token(session: Session, cluster: ClusterFiles, *, is_resumed: bool) -> None:
    client, node, token = session.cluster, session.node_name, plan.Token.random()
    _delete_tokens(session)
    seconds = session.control_plane.shell.read("date +%s", doing="reading the clock")
    config = yamlio.dump_all([plan.configuration(session.settings, node, cluster, token)])
    try:
        client.apply(token.as_secret(node, datetime.fromtimestamp(int(seconds), UTC)))
        session.progress("kubeadm starts the kubelet and has it join")
        _run_kubeadm(session, config, plan.LEFTOVERS if is_resumed else ())
    finally:
        try:
            client.delete(token.ref)
        except Refusal as refusal:
            session.log(f"The token could not be deleted. It expires by itself.\n{refusal}")


def _tokens(session: Session) -> list[Object]:
    of_type = "type=bootstrap.kubernetes.io/token"
    tokens = session.cluster.list("v1", "Secret", "kube-system", fields=of_type)
    return [each for each in tokens if plan.is_token_for(each, session.node_name)]


def _delete_tokens(session: Session) -> None:
    """Delete this node's join tokens. A killed run's token would stay valid until it expires."""
    for token in _tokens(session):
        session.cluster.delete(Ref.of(token))


def _run_kubeadm(session: Session, config: str, ignored: tuple[str, ...]) -> None:
    ignore = f" --ignore-preflight-errors {','.join(ignored)}" if ignored else ""
    command = f"kubeadm config validate --config {_CONFIG}; kubeadm join --config {_CONFIG}{ignore}"
    # The token stays out of `ps`: printf is a builtin, and the shell reads this script from stdin.
    script = (
        f"trap {quote(_TIDY)} EXIT\n"
        f"rm -f {_CONFIG}; (umask 077; printf %s {quote(config)} >{_CONFIG})\n"
        f"{files.logged(command)}"
    )
    result = session.shell.attempt(script, secret=True)
    if not result.ok:
        last = "\n".join(result.stderr.splitlines()[-25:])
        raise Refusal.of(
            "kubeadm-failed",
            f"`kubeadm join` failed:\n{without_tokens(last)}",
            f"Check that the host reaches {node_state(session.control_plane).cluster.endpoint}, "
            "and see `journalctl -u kubelet` on it. Fix the cause and run again.",
        )


def _node(session: Session) -> Object | None:
    return session.cluster.get(Ref("v1", "Node", session.node_name))


def _no_cluster(session: Session) -> Finding:
    return Finding(
        "cluster-absent",
        f"the control plane, {session.roster.control_plane}, has no cluster to join",
        "Run deploys/s02_kubernetes.py on it first, or in the same run.",
    )
