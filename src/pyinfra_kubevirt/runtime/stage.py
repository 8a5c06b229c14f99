"""Stages: deploys that take our settings, and files that can be both run and imported."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, Protocol

import pyinfra
from pyinfra.api.arguments import pop_global_arguments
from pyinfra.api.exceptions import DeployError
from pyinfra.api.host import Host
from pyinfra.api.state import BaseStateCallback, State
from pyinfra.context import ctx_host

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.runtime.node_names import names_are_distinct
from pyinfra_kubevirt.runtime.pyinfra_internals.command import (
    inventory_argument,
    is_verbose,
    take_over_command,
)
from pyinfra_kubevirt.runtime.pyinfra_internals.hosts import reached_hosts
from pyinfra_kubevirt.runtime.run_summary import log_summary
from pyinfra_kubevirt.runtime.session import SETTINGS_KEY, SITE_KEY, STAGE_KEY, Session
from pyinfra_kubevirt.settings import Settings
from pyinfra_kubevirt.stage_commands import name_inventory


class Stage(Protocol):
    def __call__(self, settings: Settings | None = None, **global_arguments: Any) -> None: ...


def stage(name: str) -> Callable[[Callable[[Settings], None]], Stage]:
    """Like pyinfra's `@deploy`. Its operations find the settings on their session.

    A stage with no name is site, which is made of the others.
    """

    def decorate(function: Callable[[Settings], None]) -> Stage:
        @wraps(function, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
        def run(settings: Settings | None = None, **global_arguments: Any) -> None:
            host: Host = ctx_host.get()
            arguments, _ = pop_global_arguments(host.state, host, global_arguments)
            if global_arguments:
                unknown = ", ".join(global_arguments)
                raise DeployError(f"{unknown}: pass settings as Settings(...), or as host data")
            session = Session.of(host)
            is_first = session.last_settings is None
            if is_first and pyinfra.is_cli and host.state.current_deploy_filename is None:
                # pyinfra was given a function, as in `pyinfra_kubevirt.deploys.site`.
                take_over_command()
            with _noting_an_abort(session):
                settings = _admitted(session, name, settings)
                if not any(isinstance(each, _AtTheEnd) for each in host.state.callback_handlers):
                    host.state.add_callback_handler(_AtTheEnd())
                    name_inventory(inventory_argument())
                in_site = not name or session.in_site
                data = {SETTINGS_KEY: settings, STAGE_KEY: name, SITE_KEY: in_site}
                with host.deploy(name, arguments, data):
                    if is_first and len(session.roster.hosts) > 1:
                        names_are_distinct(name="Each host has a node name of its own")
                    function(settings)

        del run.__wrapped__
        return run

    return decorate


@contextmanager
def _noting_an_abort(session: Session) -> Iterator[None]:
    try:
        yield
    except BaseException:
        session.report.was_cut_short = True
        raise


def run_as_file(module_name: str, deploy: Stage) -> None:
    """Run `deploy` if pyinfra was given this file; do nothing if it was imported."""
    # pyinfra runs a file with `exec` and no `__name__`, so the lookup ends in builtins.
    if module_name != "builtins":
        return
    take_over_command()
    deploy()


def _admitted(session: Session, stage: str, given: Settings | None) -> Settings:
    """Return the stage's settings, once the inventory has been checked.

    A bad inventory ends the run, for every host, before it begins.
    """
    host = session.host
    if outer := host.get_deploy_data().get(SETTINGS_KEY):
        return given or outer
    try:
        roster = session.roster
    except Refusal as refusal:
        raise DeployError(f"bad groups; nothing was changed\n{refusal}") from None
    settings = session.last_settings = given or _settings_of(host)
    if session.is_worker and given is None and stage not in roster.stage_settings:
        # Under --limit the control plane never gets here, yet its settings made the cluster.
        roster.require_agreement(stage, roster.control_plane, _settings_of(roster.control_plane))
    try:
        roster.require_agreement(stage, host, settings)
    except Refusal as refusal:
        raise DeployError(f"the hosts disagree; nothing was changed\n{refusal}") from None
    return settings


def _settings_of(host: Host) -> Settings:
    try:
        return Settings.from_data(host.data.dict())
    except Refusal as refusal:
        raise DeployError(f"bad settings for {host.name}; nothing was changed\n{refusal}") from None


class _AtTheEnd(BaseStateCallback):
    @staticmethod
    def host_disconnect(state: State, host: Host) -> None:
        session = Session.of(host)
        if session.is_worker and session.last_settings is not None:
            _release(session.roster.control_plane)
        has_changed = any(each.host == host.name for each in session.report.changes)
        if (times := session.stage_seconds) and (has_changed or is_verbose(state)):
            rows = "".join(f"\n    {name:<28}{seconds:8.1f} s" for name, seconds in times.items())
            host.log(f"Time in each stage:{rows}")
        session.has_ended = True
        reached = reached_hosts(state)
        if host in reached and all(Session.of(each).has_ended for each in reached):
            log_summary(state)


def _release(control_plane: Host) -> None:
    """Disconnect from a control plane that pyinfra did not connect to itself.

    pyinfra closes only what it opened, and a sudo helper may be left on that host.
    """
    if control_plane.connected and control_plane not in reached_hosts(control_plane.state):
        control_plane.connected = False
        control_plane.disconnect()
