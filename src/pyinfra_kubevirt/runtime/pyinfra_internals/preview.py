"""Tells a preview that stands alone from one that precedes a run, and makes one for `drift`."""

import sys
from collections.abc import Callable
from weakref import WeakSet

import pyinfra
from pyinfra.api.state import State, StateStage

_ONLY_PREVIEW = {"--dry", "--json", "--debug-facts", "--debug-operations"}
_previewed_by_us: WeakSet[State] = WeakSet()


def is_dry() -> bool:
    return "--dry" in sys.argv


def has_plan(state: State) -> bool:
    """Tell whether pyinfra previews the operations. With -y it does not."""
    return state.check_for_changes


def is_followed_by_run(state: State) -> bool:
    """Tell whether pyinfra will offer to run what it previews. Only its arguments say so."""
    return pyinfra.is_cli and state not in _previewed_by_us and _ONLY_PREVIEW.isdisjoint(sys.argv)


def preview(state: State, deploy: Callable[[], None]) -> None:
    """Preview `deploy` on the active hosts, as `pyinfra --dry` does."""
    from pyinfra_cli.util import load_func

    _previewed_by_us.add(state)
    # Otherwise pyinfra matches the hosts' operations by count, and a worker has more of them.
    pyinfra.is_cli = True
    state.check_for_changes = True
    state.set_stage(StateStage.Prepare)
    load_func(state, deploy)
