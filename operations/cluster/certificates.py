"""Renews the control plane's certificates and a kubelet's lapsed one. Guests keep running."""

import time
from base64 import b64encode
from collections.abc import Collection
from datetime import UTC, datetime
from shlex import quote

from pyinfra_kubevirt import yamlio
from pyinfra_kubevirt.cluster import certificates as plan
from pyinfra_kubevirt.cluster import kubeadm
from pyinfra_kubevirt.cluster.certificates import AUTHORITIES, KUBELET_CERTIFICATE, LEAVES
from pyinfra_kubevirt.cluster.join import has_joined
from pyinfra_kubevirt.cluster.kubeadm import Progress
from pyinfra_kubevirt.facts._certificates import TASKS
from pyinfra_kubevirt.findings import Finding, Refusal, Severity
from pyinfra_kubevirt.host.check_node import REPLACE_AUTHORITY
from pyinfra_kubevirt.operations.cluster.node import node_state
from pyinfra_kubevirt.operations.common import files
from pyinfra_kubevirt.runtime import Change, Session, Steps, on_control_plane, step
from pyinfra_kubevirt.templates import render

_CONFIG = "/run/pyinfra-kubevirt-signing"
_VERSION = "KUBEADM_VERSION"
_LAPSED = ("kubelet-certificate-expired", "node-not-ready")
_POLL_SECONDS = 3
_WORKERS_LEFT_OUT = Finding(
    "workers-left-out",
    "this run leaves out workers, whose own certificates may have expired too; a few minutes "
    "after the API is back, it evicts the guests of a worker that does not report",
    "Run without --limit. If a worker is off, run deploys/site.py again when it is on.",
    Severity.WARNING,
)


@step
@on_control_plane
def renewed(session: Session) -> Steps:
    """Renew what is due on the control plane. This needs no API, so it works after the end too."""
    if not _is_ours_to_renew(session):
        return
    seen = node_state(session).certificates
    due, expired = seen.first_end(LEAVES, plan.notice(session.settings)), seen.first_end(LEAVES)
    if due or seen.kubelet_has_lapsed:
        session.judge(plan.clock_faults(seen, datetime.now(UTC)))
    if end := seen.first_end(AUTHORITIES):
        raise Refusal.of(
            "certificate-expired",
            f"a certificate authority of the cluster expired on {end:%Y-%m-%d}",
            REPLACE_AUTHORITY,
        )
    restarted = {each.name for each in (seen.containers if due else seen.outdated_containers)}
    actions = []
    if due:
        verb = "expired" if expired else "expire"
        actions.append(f"renew the control plane's certificates, which {verb} on {due:%Y-%m-%d}")
        session.plan("certificate-expiring", *["certificate-expired"] * bool(expired))
    if seen.kubelet_has_lapsed:
        actions.append(_replacing(session))
        # Such a kubelet does not start, so after a boot there is no control plane either.
        session.plan(*_LAPSED, *["certificate-expired"] * (not seen.containers))
    if restarted:
        actions.append(f"restart {', '.join(sorted(restarted))} with their new certificates")
    if not actions:
        return
    if expired and len(session.peers) < len(session.roster.hosts):
        session.judge([_WORKERS_LEFT_OUT])
    yield Change("\n    and ".join(actions) + "; guests keep running")
    if due:
        _kubeadm(session, "certs renew all")
    if seen.kubelet_has_lapsed:
        _replace_kubelet_certificate(session)
    else:
        # A restart ends the kubelet's back-off from containers that the old certificates crashed.
        order = "restart" if expired else "start"
        session.shell.run(f"systemctl {order} kubelet", doing="starting the kubelet")
    _restart(session, restarted)


@step
def worker_admitted(session: Session) -> Steps:
    """Give a worker a new client certificate if its own lapsed, as happens while it is off."""
    if not session.is_worker:
        return
    state = node_state(session)
    if not (state.certificates.kubelet_has_lapsed and has_joined(state.cluster)):
        return
    theirs = node_state(session.control_plane)
    # A stranger gets no certificate. Stage 02 says why it is refused.
    is_member = {*state.cluster.authorities} & {*theirs.cluster.authorities}
    if not (is_member and state.cluster.kubelet_name == session.node_name):
        return
    if theirs.certificates.can_sign:
        session.judge(plan.clock_faults(state.certificates, datetime.now(UTC)))
        session.plan(*_LAPSED)
        yield Change(f"{_replacing(session)}; guests keep running")
        _replace_kubelet_certificate(session)


def _is_ours_to_renew(session: Session) -> bool:
    """Tell whether the host has the cluster that the settings describe, in whichever version."""
    state = node_state(session)
    if state.cluster.progress is not Progress.INITIALISED or not state.certificates.can_sign:
        return False
    wanted = kubeadm.documents(session.settings, session.node_name)
    return all(
        each.code != "cluster-different"
        or not each.under(session.settings.waived_findings).is_error
        for each in kubeadm.conflicts(state.cluster, wanted)
    )


def _replacing(session: Session) -> str:
    end = node_state(session).certificates.kubelet_ends
    return f"replace the kubelet's client certificate, which expired on {end:%Y-%m-%d}"


def _replace_kubelet_certificate(session: Session) -> None:
    """Put a new pair where the kubelet keeps its own, so that it goes on rotating from there."""
    name = quote(f"system:node:{node_state(session).cluster.kubelet_name}")
    issue = f"kubeconfig user --org system:nodes --client-name {name}"
    if (pair := plan.client_pair(_kubeadm(session.control_plane, issue))) is None:
        raise _failed(issue, "it printed no certificate and key")
    script = f"""umask 077; current={KUBELET_CERTIFICATE}
new=${{current%current.pem}}$(date +%Y-%m-%d-%H-%M-%S).pem
printf %s {b64encode(pair).decode()} | base64 -d >"$new"; sync "$new"
ln -sfT "$new" "$current~"; mv -fT "$current~" "$current"; sync "${{current%/*}}"
systemctl restart kubelet"""
    session.shell.run(script, doing="replacing the kubelet's certificate", secret=True)


def _kubeadm(session: Session, arguments: str) -> str:
    config = yamlio.dump_all(plan.signing_documents(session.settings, _VERSION))
    # The output goes to a variable first, so a dropped connection cannot end kubeadm half-way.
    script = f"""set -e; config=$(mktemp {_CONFIG}.XXXXXX); log=$config.log
trap 'rm -f "$config" "$log"' EXIT
version=$(kubeadm version -o short)
printf %s {quote(config)} | sed "s/{_VERSION}/$version/" >"$config"
output=$(kubeadm {arguments} --config "$config" 2>"$log") || {{ cat "$log" >&2; exit 1; }}
sync -f {plan.FOLDER}; printf '%s\\n' "$output"
"""
    result = session.shell.attempt(script, secret=True)
    if not result.ok:
        raise _failed(arguments, "\n".join(result.stderr.splitlines()[-12:]))
    return result.stdout


def _failed(arguments: str, reason: str) -> Refusal:
    return Refusal.of(
        "kubeadm-failed",
        f"`kubeadm {arguments}` failed on the control plane:\n{reason}",
        "Fix the cause and run again. `sudo kubeadm certs check-expiration` shows what is due.",
    )


def _restart(session: Session, names: Collection[str]) -> None:
    session.forget()
    if ids := [each.id for each in node_state(session).certificates.outdated_containers]:
        session.progress("restarting the control plane")
        script = render("control-plane-restart.sh", ids=ids, tasks=TASKS)
        session.shell.run(files.logged(script.text), doing="restarting the control plane")
    session.forget_cluster()
    session.cluster.wait_until_serving()
    deadline = time.monotonic() + session.settings.wait_timeout
    while missing := ", ".join(sorted({*names} - _running(session))):
        if time.monotonic() > deadline:
            raise Refusal.of(
                "not-ready",
                f"the certificates are renewed, but {missing} has not started again",
                "See `journalctl -u kubelet` on the host, and run again.",
            )
        session.progress(f"waiting for {missing} to start")
        time.sleep(_POLL_SECONDS)


def _running(session: Session) -> set[str]:
    session.forget()
    return {each.name for each in node_state(session).certificates.containers}
