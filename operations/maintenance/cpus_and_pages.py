"""Sets the host and its kubelet up for the guests' dedicated CPUs and huge pages."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass

from pyinfra_kubevirt import yamlio
from pyinfra_kubevirt.cluster.kubelet_policy import STATE_FILES, STATIC, kubelet_policy
from pyinfra_kubevirt.findings import Finding, Refusal
from pyinfra_kubevirt.guests.huge_pages import pages_needed
from pyinfra_kubevirt.host import paths
from pyinfra_kubevirt.host.files import HEADER, File
from pyinfra_kubevirt.host.huge_pages import Pool
from pyinfra_kubevirt.operations.cluster.node import node_state
from pyinfra_kubevirt.operations.common import files
from pyinfra_kubevirt.operations.guests.node_downtime import shut_down_guests, start_again
from pyinfra_kubevirt.operations.maintenance import reboot
from pyinfra_kubevirt.remote.shell import ConnectionLost
from pyinfra_kubevirt.runtime import Change, Session, Steps, step
from pyinfra_kubevirt.templates import render

_POLICY_FILES = (paths.KUBELET_POLICY_DROP_IN, paths.KUBELET_POLICY)


@dataclass(frozen=True)
class _Plan:
    files: files.Wanted
    pins: bool
    pages: dict[Pool, int]
    released: dict[Pool, int]
    """The pools that no guest needs any more, each with its count from before we came."""
    actions: list[str]


def obstacles(session: Session) -> Iterator[Finding]:
    """Yield the finding that `configured` would refuse with."""
    lacks_consent = _plan(session) and not session.settings.allow_guest_shutdown
    if lacks_consent and (guests := reboot.guests_on_host(session)):
        yield Finding(
            "guests-running",
            "dedicated_cpus or hugepages has changed, so the kubelet must restart with no "
            f"guest running, and these run: {', '.join(guests)}",
            "Set allow_guest_shutdown=True, or stop them yourself, and run again.",
            is_waivable=False,
        )


@step
def configured(session: Session) -> Steps:
    if (plan := _plan(session)) is None:
        return
    session.judge(obstacles(session))
    guests, state = reboot.guests_on_host(session), session.host_state
    is_running = state.node.has_kubelet and node_state(session).service("kubelet").is_active
    actions = [f"shut down {', '.join(guests)}"] * bool(guests) + plan.actions
    actions += ["restart the kubelet"] * is_running
    if any(pool.count(state) < count for pool, count in plan.pages.items()):
        verb = "reboot" if session.settings.allow_reboot else "ask for a reboot"
        actions.append(f"{verb}, if the running host has no room for the pages")
    session.plan("cpu-policy-missing", "hugepages-missing")
    yield Change("\n    and ".join(actions), files.diffs(session, plan.files))
    # As in a reboot, only one host's guests are down at a time.
    with session.roster.rebooting if guests else nullcontext():
        stopped = shut_down_guests(session) if guests else []
        try:
            _apply(session, plan, is_running)
        except Refusal:
            if stopped:
                start_again(session, stopped)
            raise
        if stopped and not reboot.is_coming(session):
            start_again(session, stopped)


def _apply(session: Session, plan: _Plan, is_running: bool) -> None:
    with files.recording(session) as record:
        for pool in plan.pages:
            record.huge_pages_before.setdefault(pool.path, pool.count(session.host_state))
    _write_and_restart(session, plan, is_running)
    with files.recording(session) as record:
        for pool in plan.released:
            del record.huge_pages_before[pool.path]
    session.forget()


def _plan(session: Session) -> _Plan | None:
    """Return what differs from what the guests need, or None if nothing does."""
    state, settings, record = session.host_state, session.settings, files.read_record(session)
    policy, needed = kubelet_policy(state, settings), pages_needed(state, settings)
    if not (settings.builds_cluster and (policy or needed or record.wrote(paths.CPUS_AND_PAGES))):
        return None
    before = {Pool.at(path): count for path, count in record.huge_pages_before.items()}
    # Pages that were there before we came are someone else's, so ours come on top.
    pages = {pool: before.get(pool, pool.count(state)) + needed[pool] for pool in sorted(needed)}
    released = {pool: count for pool, count in before.items() if pool not in pages}
    # The order matters: the kubelet does not start if the drop-in names a folder that is missing.
    wanted = {
        paths.CPUS_AND_PAGES: render("cpus-and-pages.conf", state_files=STATE_FILES, pages=pages),
        **dict.fromkeys(() if policy else _POLICY_FILES),
    }
    if policy:
        wanted[paths.KUBELET_POLICY] = File.of(f"{HEADER}\n{yamlio.dump_all([policy])}")
        wanted[paths.KUBELET_POLICY_DROP_IN] = render("kubelet-policy.conf")
    differing = files.differing(session, wanted)
    actions = [f"reserve {n} {pool}" for pool, n in pages.items() if pool.count(state) != n]
    actions += [f"free the guests' {pool}" for pool in released]
    is_unpinned = policy and state.node.cpu_policy not in (None, STATIC)
    if is_unpinned or differing.keys() & _POLICY_FILES:
        actions.append(f"have the kubelet {'dedicate' if policy else 'share all'} CPUs")
    # Pages that did not fit would not fit on a second try either, so those wait for a reboot.
    if not (differing or released or is_unpinned):
        return None
    return _Plan(
        wanted, bool(policy), pages, released, actions or [f"write {', '.join(differing)}"]
    )


def _write_and_restart(session: Session, plan: _Plan, is_running: bool) -> None:
    """Do both in one command, which the host finishes even if the run dies."""
    script = render(
        "kubelet-restart.sh",
        state_files=STATE_FILES,
        timeout=session.settings.wait_timeout,
        released=plan.released,
        reserves_pages=bool(plan.pages),
        is_running=is_running,
        policy=STATIC if plan.pins else "",
    )
    try:
        files.write(session, plan.files, then=files.logged(script.text))
    except ConnectionLost:
        raise
    except Refusal as refusal:
        if not is_running:
            raise
        raise Refusal.of(
            "kubelet-policy-failed",
            "the kubelet did not start with the new settings, so it was started again without "
            f"dedicated CPUs\n{refusal.findings[0].problem}",
            "See `journalctl -u kubelet` on the host. A --config-dir or a CPU policy of your own "
            "in /etc/default/kubelet overrides ours. A guest whose settings changed stays off "
            "until site has run to its end.",
        ) from None
