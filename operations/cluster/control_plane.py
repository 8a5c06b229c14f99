"""The checks before `kubeadm init`, and the steps after it that make the node usable."""

from collections.abc import Iterator
from shlex import quote

from pyinfra_kubevirt.addons import patches
from pyinfra_kubevirt.cluster import kubeadm
from pyinfra_kubevirt.facts.kubeadm import KUBECONFIGS, Resolved
from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.kube.wait import wait_ready
from pyinfra_kubevirt.objects import Ref, dig
from pyinfra_kubevirt.objects.labels import CONTROL_PLANE
from pyinfra_kubevirt.operations.cluster import apt_key, join
from pyinfra_kubevirt.operations.cluster.containerd import missing_consent
from pyinfra_kubevirt.operations.cluster.node import node_state
from pyinfra_kubevirt.operations.cluster.packages import conflicting_sources
from pyinfra_kubevirt.operations.common import files
from pyinfra_kubevirt.operations.common.bundles import upstream
from pyinfra_kubevirt.operations.common.converge import converge
from pyinfra_kubevirt.operations.common.foreign_addons import listed
from pyinfra_kubevirt.runtime import (
    Change,
    Session,
    Steps,
    check,
    cluster_wide,
    on_control_plane,
    step,
)


def obstacles(session: Session) -> list[Finding]:
    """Return the findings that stage 02 would refuse with, before anything is changed."""
    wanted = kubeadm.documents(session.settings, session.node_name)
    own = kubeadm.conflicts(node_state(session).cluster, wanted)
    return [
        *(join.obstacles(session) if session.is_worker else own),
        *_endpoint_obstacles(session),
        *missing_consent(session),
        *conflicting_sources(session),
        *apt_key.obstacles(session),
    ]


def _endpoint_obstacles(session: Session) -> Iterator[Finding]:
    cluster, name = node_state(session).cluster, session.settings.control_plane_endpoint
    yield from kubeadm.endpoint_conflicts(cluster, session.settings)
    if name and not cluster.is_finalised:
        own = [str(address) for address in session.control_plane.host_state.addresses]
        found = session.fact(Resolved, name)
        yield from kubeadm.endpoint_faults(name, found, own, is_worker=session.is_worker)


@step
@cluster_wide
def pod_network(session: Session) -> Steps:
    bundle, agents = upstream(session, "calico"), listed(session, "apps/v1", "DaemonSet")
    running = next((each for each in agents if Ref.of(each).name == patches.CALICO_NODE), None)
    # Read the control plane's record: this may run on a worker, whose record says only "joined".
    plane = session.control_plane
    entry = files.read_record(plane).cluster
    is_ours = node_state(plane).cluster.is_recorded_as_ours(entry)
    bundle = patches.calico(bundle, running, is_our_cluster=is_ours)
    yield from converge(session, bundle, fixes=("node-not-ready",))


@step
@on_control_plane
def schedulable(session: Session) -> Steps:
    if session.is_planned("cluster-absent"):
        return
    ref = Ref("v1", "Node", session.node_name)
    node = session.cluster.get(ref)
    if dig(node, "spec", "unschedulable"):
        cordoned = Finding(
            "node-cordoned",
            f"node {ref.name} is cordoned, so nothing new can start on it",
            f"When its maintenance is over: kubectl uncordon {ref.name}",
            Severity.WARNING,
        )
        session.judge([cordoned])
    overrides = session.settings.kubeadm_overrides
    if dig(overrides, "InitConfiguration", "nodeRegistration", "taints"):
        return
    if any(taint["key"] == CONTROL_PLANE for taint in dig(node, "spec", "taints", default=[])):
        yield Change(f"remove the taint {CONTROL_PLANE} from node {ref.name}")
        taints = dig(session.cluster.get(ref), "spec", "taints", default=[])
        kept = [taint for taint in taints if taint["key"] != CONTROL_PLANE]
        session.cluster.patch(ref, {"spec": {"taints": kept}})


@check
def takes_pods(session: Session) -> None:
    if not session.previewing:
        # Pods are refused until their namespace has this account, which can come after Ready.
        account = Ref("v1", "ServiceAccount", "default", "default")
        wait_ready(
            session.cluster,
            [Ref("v1", "Node", session.node_name), account],
            timeout=session.settings.wait_timeout,
            what="the node to take pods",
        )


@step
@on_control_plane
def kubeconfig(session: Session) -> Steps:
    """Copy admin.conf to the login user's home. Never overwrite a file that they made or edited."""
    state, user = node_state(session), session.shell.user
    record = files.read_record(session)
    admin = state.digests.get(kubeadm.ADMIN_CONF)
    places = [f"{state.home}/{name}" for name in KUBECONFIGS] if state.home else []
    is_renewed = session.is_planned("certificate-expiring")
    if not places or (admin and admin in map(state.digests.get, places) and not is_renewed):
        return
    free = [
        path
        for path in places
        if path not in state.digests
        or (record.wrote(path) and record.files[path].sha256 == state.digests[path])
    ]
    if not free:
        theirs = Finding(
            "kubeconfig-kept",
            f"{' and '.join(places)} are not as this library left them, so both files "
            "stay as they are",
            f"To get a fresh copy of {kubeadm.ADMIN_CONF}, move one of the two files away "
            "and run again.",
            Severity.WARNING,
        )
        session.judge([theirs])
        return
    path = free[0]
    beside = "" if path == places[0] else f"; {places[0]} is their own and stays"
    yield Change(f"give {user} the cluster's kubeconfig as {path}{beside}")
    # Write as the user, because root would follow any link that the user had put there.
    copy = 'umask 077; mkdir -p "${1%/*}"; cat >"$1.new~"; sync "$1.new~"; mv -fT "$1.new~" "$1"'
    script = f"runuser -u {quote(user)} -- sh -ec {quote(copy)} sh {quote(path)}"
    files.create_by(session, f"{script} <{kubeadm.ADMIN_CONF}", path, admin)
