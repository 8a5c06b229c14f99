"""Reads the pyinfra command, and adjusts one that runs our stages with no deploy file."""

import gc
import signal
import sys
from logging import DEBUG
from pathlib import Path

import pyinfra
from pyinfra import logger
from pyinfra.api.state import State, StateStage
from pyinfra.context import ctx_host

from pyinfra_kubevirt.runtime.pyinfra_internals.interrupt import (
    on_ctrl_c,
)
from pyinfra_kubevirt.runtime.pyinfra_internals.ordering import use_quick_ordering
from pyinfra_kubevirt.runtime.pyinfra_internals.preview import is_dry
from pyinfra_kubevirt.runtime.pyinfra_internals.quiet_log import hide_unchanged_operations


def inventory_argument() -> str:
    """Return the inventory as the pyinfra command was given it, or "" under another program."""
    if Path(sys.argv[0]).name != "pyinfra":
        return ""
    from pyinfra_cli.cli import cli

    parsed = cli.make_context("pyinfra", sys.argv[1:], resilient_parsing=True)
    return str(parsed.params.get("inventory") or "")


def is_verbose(state: State) -> bool:
    return state.print_noop_info


def has_stopped_early(state: State) -> bool:
    """Tell, as the hosts disconnect, whether the command has left out some of its work."""
    return pyinfra.is_cli and state.current_stage != StateStage.Disconnect


def take_over_command() -> None:
    signal.signal(signal.SIGINT, on_ctrl_c)
    # What was imported lives to the end, so the collector need not walk it again and again.
    gc.freeze()
    use_quick_ordering()
    state = ctx_host.get().state
    # With --no-wait the hosts' headings are interleaved, so none can be held back.
    if not (is_verbose(state) or "--no-wait" in sys.argv or logger.isEnabledFor(DEBUG)):
        hide_unchanged_operations()
    if is_dry():
        # With -y as well, pyinfra would preview nothing and exit 0.
        state.check_for_changes = True
