"""Stages: deploys that take our settings, and files that can be both run and imported."""

import signal
import sys
from collections.abc import Callable
from functools import wraps
from types import FrameType
from typing import Any, Protocol

import gevent
from pyinfra.api.arguments import pop_global_arguments
from pyinfra.api.exceptions import DeployError
from pyinfra.api.host import Host
from pyinfra.api.state import BaseStateCallback, State
from pyinfra.context import ctx_host

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.runtime.session import SETTINGS_KEY, STAGE_KEY, Session
from pyinfra_kubevirt.runtime.step import Interrupted, running_operations
from pyinfra_kubevirt.settings import Settings


class Stage(Protocol):
    def __call__(self, settings: Settings | None = None, **global_arguments: Any) -> None: ...


def stage(name: str) -> Callable[[Callable[[Settings], None]], Stage]:
    """Like pyinfra's `@deploy`. Its operations find the settings on their session."""

    def decorate(function: Callable[[Settings], None]) -> Stage:
        @wraps(function, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
        def run(settings: Settings | None = None, **global_arguments: Any) -> None:
            host: Host = ctx_host.get()
            arguments, _ = pop_global_arguments(host.state, host, global_arguments)
            if global_arguments:
                unknown = ", ".join(global_arguments)
                raise DeployError(f"{unknown}: pass settings as Settings(...), or as host data")
            settings = settings or _settings_of(host)
            if not any(isinstance(each, _StageTimes) for each in host.state.callback_handlers):
                host.state.add_callback_handler(_StageTimes())
            with host.deploy(name, arguments, {SETTINGS_KEY: settings, STAGE_KEY: name}):
                function(settings)

        del run.__wrapped__
        return run

    return decorate


def run_as_file(module_name: str, deploy: Stage) -> None:
    """Run `deploy` if pyinfra was given this file; do nothing if it was imported."""
    # pyinfra runs a file with `exec` and no `__name__`, so the lookup ends in builtins.
    if module_name != "builtins":
        return
    signal.signal(signal.SIGINT, _interrupt)
    if "--dry" in sys.argv:
        # With -y as well, pyinfra would preview nothing and exit 0.
        ctx_host.get().state.check_for_changes = True
    deploy()


def _settings_of(host: Host) -> Settings:
    try:
        return Session.of(host).settings
    except Refusal as refusal:
        raise DeployError(f"bad settings for {host.name}; nothing was changed\n{refusal}") from None


def _interrupt(_signal: int, _frame: FrameType | None) -> None:
    """pyinfra's own handler exits 0 at once. A second Ctrl-C still does not wait."""
    signal.signal(signal.SIGINT, lambda *_: sys.exit(130))
    if not running_operations:
        sys.exit(130)
    loop = gevent.get_hub().loop
    for running in running_operations:
        loop.run_callback_threadsafe(gevent.kill, running, Interrupted)


class _StageTimes(BaseStateCallback):
    @staticmethod
    def host_disconnect(state: State, host: Host) -> None:
        if times := Session.of(host).stage_seconds:
            rows = "".join(f"\n    {name:<28}{seconds:8.1f} s" for name, seconds in times.items())
            host.log(f"Time in each stage:{rows}")
