"""Turns our generators into pyinfra operations that preview truthfully and fail cleanly."""

import inspect
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

import gevent
from pyinfra import logger
from pyinfra.api.arguments import ConnectorArguments
from pyinfra.api.arguments_typed import PyinfraOperation
from pyinfra.api.command import PyinfraCommand
from pyinfra.api.host import Host
from pyinfra.api.operation import operation
from pyinfra.api.state import State
from pyinfra.context import ctx_host

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.kube.client import concurrently
from pyinfra_kubevirt.runtime.pyinfra_internals.hosts import current_operation, mark_failed
from pyinfra_kubevirt.runtime.pyinfra_internals.interrupt import (
    Interrupted,
    interruption,
    running_operations,
)
from pyinfra_kubevirt.runtime.pyinfra_internals.ordering import ordered_by_call_site
from pyinfra_kubevirt.runtime.run_report import ReportedChange
from pyinfra_kubevirt.runtime.session import Session
from pyinfra_kubevirt.stage_commands import runnable

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., object])

UNFORESEEABLE = "unforeseeable"
"""A step plans this code if the rest of the preview depends on what that step will find."""

# Each operation that one host does for all, and whether a worker may be that host.
_SHARED: dict[object, bool] = {}


class Change:
    """What an operation yields just before it changes something.

    A preview stops here. A real run comes back, so the code after the yield makes the change.
    Facts that were read before it are forgotten, as are those read until the next yield.
    """

    def __init__(self, description: str, diff: str = "") -> None:
        self.description = description
        self.diff = diff


Steps = Generator[Change, None, None]


def side_by_side(several: Sequence[Steps]) -> Steps:
    """Show the one change of each generator as a single change, and then make them together."""
    pending = [(steps, change) for steps in several if (change := next(steps, None))]
    if pending:
        yield Change("\n    and ".join(change.description for _, change in pending))
        concurrently(list, [steps for steps, _ in pending])


class _Outcome(PyinfraCommand):
    """How pyinfra learns of a change or a failure: the work itself happens in the generator."""

    def __init__(self, description: str, *, ok: bool) -> None:
        super().__init__()
        self._description = description
        self._ok = ok

    def __repr__(self) -> str:
        return self._description

    def execute(self, state: State, host: Host, connector_arguments: ConnectorArguments) -> bool:
        return self._ok


def step(function: Callable[Concatenate[Session, P], Steps]) -> PyinfraOperation[P]:
    """Make an operation that may change something. The operation holds the host's lock."""
    return _as_operation(function, changes=True)


def check(function: Callable[Concatenate[Session, P], None]) -> PyinfraOperation[P]:
    """Make an operation that only looks or waits. It never counts as a change."""
    return _as_operation(function, changes=False)


def cluster_wide(function: F) -> F:
    """Make an operation happen once a run for all hosts of a cluster.

    Put it under `@step` or `@check`. The control plane does the work, or the first worker to get
    there if the control plane takes no part. The other hosts wait, learn what that host's preview
    planned, and stop if it fails.
    """
    _SHARED[function] = True
    return function


def on_control_plane(function: F) -> F:
    """Like `cluster_wide`, for work on the control plane's own host. No worker stands in."""
    _SHARED[function] = False
    return function


def _as_operation(
    function: Callable[Concatenate[Session, P], Steps | None], *, changes: bool
) -> PyinfraOperation[P]:
    @wraps(function)
    def commands(*args: P.args, **kwargs: P.kwargs) -> Generator[PyinfraCommand, None, None]:
        session = Session.of(ctx_host.get())
        if session.has_failed:
            if not session.previewing:
                yield _Outcome("stopped by an earlier failure", ok=False)
            return

        def perform() -> Iterator[PyinfraCommand]:
            if session.previewing and session.is_planned(UNFORESEEABLE):
                raise Refusal.of(UNFORESEEABLE, "an earlier step decides what this one does", "")
            if changes and not session.previewing:
                session.lock_host()
            yield from _announced(session, function(session, *args, **kwargs))

        if not session.previewing:
            session.report.begin_attempt(session.host.name, session.operation_name)
        started = time.monotonic()
        running_operations.add(gevent.getcurrent())
        try:
            if interruption.is_set():
                raise Interrupted
            with session.progress.shown():
                session.begin_operation()
                if function not in _SHARED:
                    yield from perform()
                elif _is_ours_to_do(session, stands_in=_SHARED[function]):
                    yield from _for_all(session, perform())
        except Refusal as refusal:
            yield from _refused(session, refusal, changes=changes)
        except Interrupted:
            interrupted = Refusal.of("interrupted", "stopped by Ctrl-C", "Run again to resume.")
            yield from _refused(session, interrupted, changes=changes)
        except Exception:
            # This line also brings out the operation's heading, above pyinfra's traceback.
            session.host.log("stopped by an unexpected error", log_func=logger.error)
            raise
        finally:
            running_operations.discard(gevent.getcurrent())
            if not session.previewing:
                session.add_time(time.monotonic() - started)

    signature = inspect.signature(function)
    visible: Any = commands
    visible.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    return ordered_by_call_site(operation()(commands))


def _is_ours_to_do(session: Session, *, stands_in: bool) -> bool:
    """Tell whether this host is to do the cluster-wide operation.

    If another host does the operation, wait for that host and take over its outcome.
    """
    roster, operation = session.roster, current_operation(session.host)
    turn = roster.turn(operation)
    if session.is_worker:
        turn.wait_for(roster.control_plane, operation)
    if turn.doer in (None, session.host):
        return stands_in or not session.is_worker
    turn.ended.wait()
    if turn.has_failed:
        raise Refusal.of(
            "cluster-step-failed",
            f"this host depends on a step that failed on {turn.doer}: "
            + ", ".join(session.operation_names),
            "Fix the error shown for that host and run again.",
        )
    session.plan(*turn.planned)
    session.has_pending_changes |= turn.would_change
    return False


def _for_all(session: Session, commands: Iterator[PyinfraCommand]) -> Iterator[PyinfraCommand]:
    turn = session.roster.turn(current_operation(session.host))
    turn.doer, turn.has_failed = session.host, False
    planned_before = session.planned
    try:
        for command in commands:
            turn.would_change = session.previewing
            yield command
    except Refusal as refusal:
        turn.has_failed = not all(session.is_planned(each.code) for each in refusal.findings)
        raise
    except (Exception, Interrupted):
        turn.has_failed = True
        raise
    finally:
        turn.planned = session.planned - planned_before
        turn.ended.set()


def _announced(session: Session, steps: Steps | None) -> Iterator[PyinfraCommand]:
    if steps is None:
        return
    made: list[ReportedChange] = []
    try:
        for change in steps:
            session.has_pending_changes = session.previewing
            verb = "Would" if session.previewing else "Now:"
            session.host.log_styled(f"{verb} {runnable(change.description)}", fg="green")
            if change.diff and (session.previewing or session.host.state.config.DIFF):
                session.log(f"\n{change.diff}")
            reported = session.report_change(change.description, change.diff)
            yield _Outcome(change.description, ok=True)
            made.append(reported)
            session.roster.read_cache.end()
            session.progress(change.description.partition("\n")[0])
            session.forget()
        for reported in made:
            session.report.finish(reported)
    finally:
        steps.close()
        if made:
            session.forget()


def _refused(session: Session, refusal: Refusal, *, changes: bool) -> Iterator[PyinfraCommand]:
    findings = [finding for finding in refusal.findings if not session.is_planned(finding.code)]
    if not findings:
        if changes:
            name = ", ".join(session.operation_names)
            session.host.log_styled(f"Would run once the steps above are done: {name}", fg="green")
            session.report_change(f"run once the steps above are done: {name}")
            yield _Outcome("waits for earlier steps", ok=True)
        return
    session.host.log_styled("\n".join(map(str, findings)), log_func=logger.error, fg="red")
    session.report.add_errors(session.host.name, session.operation_name, findings)
    arguments: dict[str, Any] = dict(session.host.current_op_global_arguments or {})
    if not (arguments.get("_ignore_errors") or arguments.get("_retries")):
        session.has_failed = True
        mark_failed(session.host)
    if not session.previewing:
        yield _Outcome("refused", ok=False)
