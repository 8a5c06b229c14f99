"""Changes the host's network so that the host undoes it, unless a new login confirms it."""

import time
from collections.abc import Iterator
from contextlib import suppress

import gevent

from pyinfra_kubevirt.facts.files import HostFiles
from pyinfra_kubevirt.facts.network import NetworkSetup
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.host import paths
from pyinfra_kubevirt.host.bridge import NetworkChange
from pyinfra_kubevirt.host.network_state import NetworkState
from pyinfra_kubevirt.operations.common import files
from pyinfra_kubevirt.remote.shell import ConnectionLost
from pyinfra_kubevirt.runtime import Change, Session, Steps, step
from pyinfra_kubevirt.templates import render

_START_UNDO = f"systemd-run --quiet --on-active=2 systemctl start {paths.NETWORK_UNDO_UNIT}.service"
_ANSWER_SECONDS = 45
_UNDO_SECONDS = 300


@step
def none_is_pending(session: Session) -> Steps:
    """Undo a change that an interrupted run left unconfirmed, before its timer does."""
    if files.current(session, paths.NETWORK_UNDO):
        session.plan("network-change-pending")
        yield Change("undo the change of the network that an interrupted run did not confirm")
        with session.shell.reconnecting():
            _attempt(session, _START_UNDO)
            _wait_until_undone(session, _UNDO_SECONDS)
        session.forget_cluster()


def require_ssh(session: Session) -> None:
    if session.shell.link.is_local:
        raise Refusal.of(
            "bridge-unsupported",
            "only a new SSH login can confirm a change of the network, and this run is on @local",
            "Run this from another machine, over SSH.",
        )


def apply(session: Session, change: NetworkChange) -> None:
    before, seconds = session.fact(NetworkSetup), session.settings.lan_undo_timeout
    script = _arm_and_start(session, change, before)
    # Workers that reach the cluster through this host wait for it here.
    with session.shell.reconnecting():
        _attempt(session, script)
        if fault := _confirm(session, change, before, seconds):
            _wait_until_undone(session, _UNDO_SECONDS)
    session.forget()
    session.forget_cluster()
    if fault:
        said = session.shell.attempt(f"tail -n 8 {paths.LAST_OUTPUT}").stdout
        raise Refusal.of(
            "network-change-undone",
            f"the host has put its network back as it was, because {fault}\n{said}".strip(),
            "See `journalctl -u systemd-networkd` on the host, and look for firewall rules that "
            "name the interface. If the network is only slow, raise lan_undo_timeout.",
        )


def _arm_and_start(session: Session, change: NetworkChange, before: NetworkState) -> str:
    present, old = session.fact(HostFiles, tuple(change.files)), before.of(change.addressed_before)
    unit = f"/etc/systemd/system/{paths.NETWORK_UNDO_UNIT}"
    undo = render(
        "network-undo.sh",
        0o600,
        write_files=files.script_for({path: present.get(path) for path in change.files}),
        made=change.made,
        interface=change.addressed_before,
        addresses=sorted(old.addresses),
        routes=sorted(old.routes, key=lambda route: " via " in route),
    )
    forward = render(
        "network-apply.sh",
        0o600,
        write_files=files.script_for(change.files),
        deleted=change.deleted,
    )
    scripts = {
        f"{unit}.service": render("network-undo.service"),
        f"{unit}.timer": render("network-undo.timer", seconds=session.settings.lan_undo_timeout),
        paths.NETWORK_APPLY: forward,
        paths.NETWORK_UNDO: undo,
    }
    return (
        f"rm -f {paths.NETWORK_APPLIED}\n{files.script_for(scripts)}\n"
        f"systemctl enable --quiet {paths.NETWORK_UNDO_UNIT}.timer; sync\n"
        f"systemctl restart {paths.NETWORK_UNDO_UNIT}.timer\n"
        f"systemd-run --quiet --collect --unit {paths.NETWORK_APPLY_UNIT} sh {paths.NETWORK_APPLY}"
    )


def _confirm(session: Session, change: NetworkChange, before: NetworkState, seconds: int) -> str:
    """Disarm the timer once a new login finds all as planned. Otherwise, return what was wrong."""
    disarm = (
        f"exec 9>{paths.NETWORK_LOCK}; flock 9\n[ -e {paths.NETWORK_APPLIED} ] || exit 0\n"
        f"{render('network-disarm.sh').text}echo confirmed"
    )
    fault, has_answered = "netplan did not apply the change", False
    for now in _logins(session, seconds + _ANSWER_SECONDS, "confirming the new network"):
        if now is None:
            fault = fault if has_answered else "it did not answer on SSH after the change"
            continue
        faults = list(change.faults(before, now))
        if not now.is_change_pending:
            return fault if faults else ""
        if now.is_change_applied and faults:
            fault, has_answered = "; ".join(faults), True
        elif now.is_change_applied and "confirmed" in _attempt(session, disarm):
            return ""
    return fault


def _wait_until_undone(session: Session, seconds: int) -> None:
    for now in _logins(session, seconds, "waiting for the host to undo the change of its network"):
        if now and not now.is_change_pending:
            return
    raise Refusal.of(
        "network-change-lost",
        "the host was to undo a change of its network, and has not been seen to",
        f"Run again if it answers. Otherwise, at its console: sudo sh {paths.NETWORK_UNDO}",
    )


def _logins(session: Session, seconds: int, doing: str) -> Iterator[NetworkState | None]:
    """Log in again and again, and yield the network as each login finds it; None if it fails."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        session.progress(doing)
        time.sleep(2)
        seen = None
        with suppress(Refusal), gevent.Timeout(_ANSWER_SECONDS, ConnectionLost.to(session.host)):
            if session.shell.link.try_connect():
                session.forget(NetworkSetup)
                seen = session.fact(NetworkSetup)
        yield seen


def _attempt(session: Session, script: str) -> str:
    """Run a script whose answer may be cut off. The next login shows what became of it."""
    with suppress(ConnectionLost), gevent.Timeout(_ANSWER_SECONDS, ConnectionLost.to(session.host)):
        return session.shell.run(script, doing="changing the network", secret=True)
    return ""
