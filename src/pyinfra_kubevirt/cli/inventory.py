"""Loads whatever the pyinfra command takes as an inventory, without connecting."""

# It patches the standard library for gevent, so it must come before anything that uses sockets.
import pyinfra_cli  # noqa: F401

# isort: split
import logging
import sys
from collections.abc import Iterable, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import click
from pyinfra.api.config import Config
from pyinfra.api.exceptions import PyinfraError
from pyinfra.api.host import Host
from pyinfra.api.inventory import Inventory
from pyinfra.api.state import State
from pyinfra.context import ctx_config, ctx_inventory, ctx_state
from pyinfra_cli.inventory import make_inventory
from pyinfra_cli.util import exec_file, parse_cli_arg

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.settings import Settings
from pyinfra_kubevirt.stage_commands import name_inventory


def parse_data(pairs: Iterable[str]) -> dict[str, Any]:
    """`key=value` arguments, read as pyinfra reads its `--data`."""
    data = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise click.BadParameter("expected key=value", param_hint="--data")
        data[key] = parse_cli_arg(value)
    return data


def split_login(target: str) -> tuple[str, dict[str, Any]]:
    """Split `user@host` into the host's name and its `ssh_user` data.

    pyinfra itself would look up the whole of `user@host` as a host name.
    """
    user, _, name = target.partition("@")
    if user and name and "," not in target and not Path(target).exists():
        return name, {"ssh_user": user}
    return target, {}


def load(inventory: str, data: Iterable[str] = (), limit: Iterable[str] = ()) -> State:
    """Return a state that has at least one host. `data` holds `key=value` overrides."""
    name, login = split_login(inventory)
    state = load_with(name, login | parse_data(data))
    name_inventory(name)
    if chosen := [host for pattern in limit for host in _matching(state.inventory, pattern)]:
        state.limit_hosts = chosen
    return state


def _matching(hosts: Inventory, pattern: str) -> list[Host]:
    """Match as pyinfra's --limit does, but refuse a pattern that matches nothing."""
    found = hosts.groups.get(pattern) or [host for host in hosts if fnmatch(host.name, pattern)]
    if not found:
        names = ", ".join(host.name for host in hosts)
        message = f"{pattern!r} matches no group and no host; the hosts are {names}"
        raise click.BadParameter(message, param_hint="--limit")
    return found


def load_with(inventory: str, overrides: Mapping[str, Any]) -> State:
    logging.getLogger("paramiko").addHandler(logging.NullHandler())
    state, config = State(), Config()
    state.cwd = str(Path.cwd())
    sys.path.append(state.cwd)
    ctx_state.set(state)
    ctx_config.set(config)
    if not inventory or (inventory.endswith(".py") and not Path(inventory).is_file()):
        raise _bad(inventory, "there is no such file")
    if "ssh_user" in overrides and Path(inventory).is_dir():
        # pyinfra would try to read the folder that shares the host's name.
        inventory = f"@ssh/{inventory}"
    try:
        if Path("config.py").is_file():
            exec_file("config.py")
        hosts: Inventory = make_inventory(inventory, dict(overrides), cwd=state.cwd)
        if not len(hosts):
            raise _bad(inventory, "it is neither a file with hosts nor a host name that resolves")
        ctx_inventory.set(hosts)
        state.init(hosts, config)
    except SystemExit as stop:
        raise _bad(inventory, str(stop.code)) from None
    except (PyinfraError, click.ClickException, SyntaxError, OSError, TypeError, ValueError) as e:
        raise _bad(inventory, _reason(e)) from None
    return state


def settings_of(host: Host) -> Settings:
    return Settings.from_data(host.data.dict())


def _reason(error: Exception) -> str:
    cause = getattr(error, "exception", error)
    return f"{type(cause).__name__}: {cause}"


def _bad(inventory: str, reason: str) -> Refusal:
    return Refusal.of(
        "bad-inventory",
        f"cannot use {inventory!r} as an inventory: {reason}",
        "Give an inventory file, user@host or @local. `pyinfra-kubevirt init HOST` writes a file.",
    )
