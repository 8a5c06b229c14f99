"""Chooses the hosts that a command needs, and logs in to them."""

# First, for gevent.
from pyinfra_kubevirt.cli.inventory import settings_of
from pyinfra_kubevirt.runtime.pyinfra_internals.hosts import on_each_host

# isort: split
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import click
from pyinfra.api.host import Host
from pyinfra.api.state import State

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.remote.ssh import log_in
from pyinfra_kubevirt.runtime.roster import Roster


def hosts_of_guest(state: State, name: str) -> list[Host]:
    """Return the hosts that declare a guest, or the control plane if no host declares it."""
    return _declaring(state, name) or [control_plane(state)]


def hosts_of_disks(state: State, name: str) -> list[Host]:
    """Return the hosts that declare a guest, or else every host that could have its disks."""
    if declaring := _declaring(state, name):
        return declaring
    _only_control_plane(_within_limit(state))
    return _within_limit(state)


def every_host(state: State) -> list[Host]:
    for host in _within_limit(state):
        settings_of(host)
    return _within_limit(state)


def _declaring(state: State, name: str) -> list[Host]:
    hosts = [
        host
        for host in _within_limit(state)
        if any(guest.name == name for guest in settings_of(host).declared_guests)
    ]
    if hosts:
        _only_control_plane(hosts)
    return hosts


def control_plane(state: State) -> Host:
    plane = _only_control_plane(_within_limit(state))
    settings_of(plane)
    return plane


def _within_limit(state: State) -> list[Host]:
    return [host for host in state.inventory if state.is_host_in_limit(host)]


def _only_control_plane(hosts: Sequence[Host]) -> Host:
    planes = list(dict.fromkeys(Roster.of(host).control_plane for host in hosts))
    if len(planes) > 1:
        names = ", ".join(host.name for host in planes)
        raise click.UsageError(f"this could mean several clusters ({names}); add --limit HOST")
    return planes[0]


@contextmanager
def logged_in(state: State, hosts: Sequence[Host]) -> Iterator[None]:
    """Log in to those of the hosts that answer. A refusal from here on is a problem: exit 1."""
    unreached: list[Refusal] = []

    def connect(host: Host) -> None:
        try:
            log_in(host)
            state.activate_host(host)
        except Refusal as refusal:
            unreached.append(refusal)

    try:
        state.limit_hosts = list(hosts)
        on_each_host(state, connect, hosts)
        if len(unreached) == len(hosts):
            raise unreached[0]
        for refusal in unreached:
            click.secho(f"Going on without a host: {refusal.findings[0].problem}", err=True)
        yield
    except Refusal as refusal:
        show_problem(refusal)
        raise SystemExit(1) from None
    finally:
        # A worker's session logs in to its control plane by itself.
        for host in state.inventory:
            if host.connected:
                host.disconnect()


def show_problem(refusal: Refusal) -> None:
    click.secho(str(refusal), fg="red", err=True)
