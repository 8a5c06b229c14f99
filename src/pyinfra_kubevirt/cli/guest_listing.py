"""Runs a `guest` command that only lists things, and prints its rows."""

# First, for gevent.
from pyinfra_kubevirt.cli.guest_action import Run

# isort: split
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import click
from pyinfra.api.host import Host

from pyinfra_kubevirt.cli.report import aligned
from pyinfra_kubevirt.objects import Object
from pyinfra_kubevirt.runtime import Session, check


def read_rows(
    run: Run, hosts: Sequence[Host], read: Callable[[Session], Iterable[Object]]
) -> list[Object]:
    """Return what `read` finds on the hosts, each row once. It takes no lock."""
    rows: list[Object] = []

    @check
    def look(session: Session) -> None:
        rows.extend(row for row in list(read(session)) if row not in rows)

    replace(run, is_dry=True).perform(hosts, lambda: look(name="Look"))
    return rows


def show(
    kind: str,
    rows: list[Object],
    heading: Sequence[str],
    cells: Callable[[Object], Sequence[str]],
    wants_json: bool,
) -> None:
    if wants_json:
        click.echo(json.dumps({kind: rows}))
    else:
        table = aligned([heading, *map(cells, rows)])
        click.echo("\n".join(table) if rows else f"There are no {kind}.")
