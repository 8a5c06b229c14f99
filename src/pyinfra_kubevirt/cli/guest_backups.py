"""The `guest` commands for backups."""

# First, for gevent.
from pyinfra_kubevirt.cli.guest_action import Run, action, confirm_option, on_inventory

# isort: split
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

import click

from pyinfra_kubevirt.cli.guest_listing import read_rows, show
from pyinfra_kubevirt.cli.inventory import settings_of
from pyinfra_kubevirt.cli.logins import every_host, hosts_of_disks
from pyinfra_kubevirt.cli.options import json_option
from pyinfra_kubevirt.guests.copies.manifest import time_shown
from pyinfra_kubevirt.guests.copies.names import (
    checked_backup_id,
    checked_guest_name,
    require_confirmed,
)
from pyinfra_kubevirt.objects import Object
from pyinfra_kubevirt.operations import guest as operations
from pyinfra_kubevirt.operations.guests.copies.repository import repository_of
from pyinfra_kubevirt.runtime import Session
from pyinfra_kubevirt.runtime.pyinfra_internals.hosts import reached_hosts


@action
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--all", "wants_all", is_flag=True, help="Every guest of this library on the hosts.")
@click.option("--verify", is_flag=True, help="Read each backup again, and compare it.")
def backup(run: Run, names: Sequence[str], wants_all: bool, verify: bool) -> None:
    """Store whole guests in the restic repository."""
    if bool(names) == wants_all:
        raise click.UsageError("Give either the guests' names or --all.")
    named = [host for name in names for host in hosts_of_disks(run.state, checked_guest_name(name))]
    hosts = list(dict.fromkeys(named)) or every_host(run.state)
    chosen = None if wants_all else list(names)
    has_changed = run.perform(
        hosts, lambda: operations.backup(name="Backup", guest_names=chosen, verify=verify)
    )
    if wants_all and (missed := [h.name for h in hosts if h not in reached_hosts(run.state)]):
        raise click.ClickException(f"the guests of {', '.join(missed)} were not backed up")
    if not has_changed:
        click.echo("There is no guest to back up.")
    elif not run.is_dry:
        click.echo(f"Backed up {', '.join(names) or 'every guest'}.")


@action
@click.argument("name")
@click.option("--from", "backup_id", metavar="ID", help="The backup. Without it, the newest.")
@confirm_option
def restore(run: Run, name: str, backup_id: str | None, confirm: str | None) -> None:
    """Bring a guest back from a backup."""
    hosts = hosts_of_disks(run.state, checked_guest_name(name))
    backup_id = None if backup_id is None else checked_backup_id(backup_id)
    run.act(hosts, name, "is restored", operations.restore, backup_id=backup_id, confirm=confirm)


@action
@click.argument("name")
@click.argument("backup_id", metavar="ID")
@confirm_option
def delete_backup(run: Run, name: str, backup_id: str, confirm: str | None) -> None:
    """Delete one backup of a guest."""
    hosts = hosts_of_disks(run.state, checked_guest_name(name))
    require_confirmed(name, confirm, f"delete backup {checked_backup_id(backup_id)}")
    outcome = f"no longer has the backup {backup_id}"
    run.act(hosts, name, outcome, operations.delete_backup, backup_id=backup_id, confirm=name)


@on_inventory
@click.argument("name", required=False)
@json_option
def backups(run: Run, name: str | None, wants_json: bool) -> None:
    """List the backups of one guest, or of all."""

    def read(session: Session) -> Iterator[Object]:
        wanted = f"{session.settings.vm_namespace}/{name}"
        for each in repository_of(session).existing_backups():
            if name is None or each.guest == wanted:
                taken = each.taken.astimezone(UTC).isoformat()
                yield {"id": each.short_id, "guest": each.guest, "taken": taken, "node": each.node}

    hosts = every_host(run.state)
    if name is not None:
        hosts = hosts_of_disks(run.state, checked_guest_name(name))
    rows = read_rows(run, [h for h in hosts if settings_of(h).backup_repository] or hosts, read)
    rows.sort(key=lambda row: row["taken"])
    show("backups", rows, ("Id", "Guest", "Taken", "Node"), _cells, wants_json)


def _cells(row: Object) -> list[str]:
    return [row["id"], row["guest"], time_shown(datetime.fromisoformat(row["taken"])), row["node"]]


COMMANDS = (backup, restore, delete_backup, backups)
