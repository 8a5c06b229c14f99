"""Which hosts of a run are still going, and the order in which pyinfra visits them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import gevent
from pyinfra.api.arguments import pop_global_arguments
from pyinfra.api.host import Host
from pyinfra.api.state import State

from pyinfra_kubevirt.host.role import Role


def is_taking_part(host: Host) -> bool:
    return host in host.state.active_hosts and not has_failed(host)


def has_failed(host: Host) -> bool:
    return host in host.state.failed_hosts


def failed_hosts(state: State) -> set[Host]:
    return state.failed_hosts


def reached_hosts(state: State) -> set[Host]:
    """Return the hosts that pyinfra has connected to, including those that have failed since."""
    return state.activated_hosts


def mark_failed(host: Host) -> None:
    """Make the run exit 1. `State.fail_hosts` would also prompt, even under --dry."""
    host.state.failed_hosts.add(host)


def visit_control_plane_first(state: State) -> None:
    state.active_hosts = _ControlPlaneFirst(state.active_hosts)


def on_each_host(state: State, work: Callable[[Host], None], hosts: Iterable[Host]) -> None:
    """Work on as many hosts at once as `--parallel` allows, and wait for all of them."""
    state.pool.map(work, hosts)


def current_operation(host: Host) -> str:
    """Return an id of the operation that the host is in. It is the same on every host."""
    return host.current_op_hash or ""


def is_in_operation(host: Host) -> bool:
    return host.in_op


def current_names(host: Host) -> set[str]:
    """Return the names of the operation that the host is in."""
    return host.state.get_op_meta(current_operation(host)).names


def current_arguments(host: Host) -> dict[str, Any]:
    """Return the global arguments of the operation that the host is in, or else its defaults."""
    return dict(host.current_op_global_arguments or pop_global_arguments(host.state, host, {})[0])


def will_reach(host: Host, operation: str) -> bool:
    state = host.state
    if not is_taking_part(host):
        return False
    data = state.ops[host].get(operation)
    if not state.is_executing:
        # Whoever waits has left the pool, so an empty one means that the rest are prepared.
        return data is None and len(state.pool) > 0
    has_stopped = state.get_results_for_host(host).error_ops > 0
    return not (data is None or data.operation_meta.is_complete() or has_stopped)


@contextmanager
def out_of_the_pool(state: State) -> Iterator[None]:
    """Give up this greenlet's place in the pool, for which the awaited host may be queueing."""
    current: Any = gevent.getcurrent()
    has_place = current in state.pool
    if has_place:
        state.pool.discard(current)
        gevent.sleep(0)
    yield
    if has_place:
        state.pool.add(current)


class _ControlPlaneFirst(set[Host]):
    """pyinfra takes hosts in the order of a set, so `--serial` could begin with a worker."""

    def __iter__(self) -> Iterator[Host]:
        hosts = set(super().__iter__())
        listed = [each for each in next(iter(hosts)).inventory if each in hosts] if hosts else []
        return iter(sorted(listed, key=lambda host: Role.WORKER in host.groups))
