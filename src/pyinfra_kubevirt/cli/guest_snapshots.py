"""The `guest` commands for snapshots."""

# First, for gevent.
from pyinfra_kubevirt.cli.guest_action import Run, action, confirm_option, on_inventory

# isort: split
from collections.abc import Iterator
from datetime import datetime

import click

from pyinfra_kubevirt.cli.guest_listing import read_rows, show
from pyinfra_kubevirt.cli.logins import hosts_of_disks
from pyinfra_kubevirt.cli.options import json_option
from pyinfra_kubevirt.guests.copies.manifest import time_shown
from pyinfra_kubevirt.guests.copies.names import (
    checked_guest_name,
    checked_label,
    require_confirmed,
)
from pyinfra_kubevirt.objects import Object
from pyinfra_kubevirt.operations import guest as operations
from pyinfra_kubevirt.operations.guests.copies.lookup import acts_on
from pyinfra_kubevirt.operations.guests.copies.snapshots import snapshots_of
from pyinfra_kubevirt.runtime import Session
from pyinfra_kubevirt.settings.guest_values import size_shown


@action
@click.argument("name")
@click.option("--as", "label", metavar="LABEL", required=True, help="The snapshot's label.")
def snapshot(run: Run, name: str, label: str) -> None:
    """Keep a copy of the whole guest on its host."""
    hosts, label = hosts_of_disks(run.state, checked_guest_name(name)), checked_label(label)
    run.act(hosts, name, f"has the snapshot {label}", operations.snapshot, label=label)


@action
@click.argument("name")
@click.option("--to", "label", metavar="LABEL", required=True, help="The snapshot's label.")
@confirm_option
def rollback(run: Run, name: str, label: str, confirm: str | None) -> None:
    """Put a guest back as it was at a snapshot."""
    hosts, label = hosts_of_disks(run.state, checked_guest_name(name)), checked_label(label)
    require_confirmed(name, confirm, f"replace the disks of guest {name}")
    run.act(hosts, name, f"is back at {label}", operations.rollback, label=label, confirm=name)


@action
@click.argument("name")
@click.argument("label")
@confirm_option
def delete_snapshot(run: Run, name: str, label: str, confirm: str | None) -> None:
    """Delete one snapshot of a guest."""
    hosts, label = hosts_of_disks(run.state, checked_guest_name(name)), checked_label(label)
    require_confirmed(name, confirm, f"delete snapshot {label}")
    outcome = f"no longer has the snapshot {label}"
    run.act(hosts, name, outcome, operations.delete_snapshot, label=label, confirm=name)


@on_inventory
@click.argument("name")
@json_option
def snapshots(run: Run, name: str, wants_json: bool) -> None:
    """List a guest's snapshots."""

    def read(session: Session) -> Iterator[Object]:
        for label, manifest in snapshots_of(session, name) if acts_on(session, name) else ():
            yield {
                "label": label,
                "taken": manifest.taken.isoformat() if manifest else None,
                "bytes": manifest.allocated if manifest else None,
                "disks": [disk.name for disk in manifest.disks] if manifest else [],
            }

    rows = read_rows(run, hosts_of_disks(run.state, checked_guest_name(name)), read)
    rows.sort(key=lambda row: row["taken"] or "")
    show("snapshots", rows, ("Label", "Taken", "Data", "Disks"), _cells, wants_json)


def _cells(row: Object) -> list[str]:
    if row["taken"] is None:
        return [row["label"], "unreadable", "-", "-"]
    taken = time_shown(datetime.fromisoformat(row["taken"]))
    return [row["label"], taken, size_shown(row["bytes"]), ", ".join(row["disks"])]


COMMANDS = (snapshot, rollback, delete_snapshot, snapshots)
