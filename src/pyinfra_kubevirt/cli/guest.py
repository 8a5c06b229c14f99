"""`pyinfra-kubevirt guest`: everyday actions on guests."""

# First, for gevent.
from pyinfra_kubevirt.cli.guest_action import Run, action, confirm_option

# isort: split
import click

from pyinfra_kubevirt.cli import guest_backups, guest_images, guest_snapshots
from pyinfra_kubevirt.cli.guest_connect import connect
from pyinfra_kubevirt.cli.logins import hosts_of_disks, hosts_of_guest
from pyinfra_kubevirt.guests.copies.names import checked_guest_name, require_confirmed
from pyinfra_kubevirt.operations import guest as operations


@action
@click.argument("name")
def start(run: Run, name: str) -> None:
    """Start a guest, and wait until it runs."""
    run.act(hosts_of_guest(run.state, name), name, "is running", operations.start)


@action
@click.argument("name")
def stop(run: Run, name: str) -> None:
    """Shut a guest down, and wait until its cards are free."""
    run.act(hosts_of_guest(run.state, name), name, "is off", operations.stop)


@action
@click.argument("name")
def restart(run: Run, name: str) -> None:
    """Shut a guest down and start it again."""
    run.act(hosts_of_guest(run.state, name), name, "is running again", operations.restart)


@action
@click.argument("name")
@click.argument("new")
def clone(run: Run, name: str, new: str) -> None:
    """Copy a guest as a new one, with its own identity and TPM."""
    hosts, new = hosts_of_disks(run.state, checked_guest_name(name)), checked_guest_name(new)
    run.act(hosts, name, f"is cloned as {new}", operations.clone, new_name=new)


@action
@click.argument("name")
@click.argument("new")
def rename(run: Run, name: str, new: str) -> None:
    """Give a guest another name, keeping its identity and TPM."""
    hosts, new = hosts_of_disks(run.state, checked_guest_name(name)), checked_guest_name(new)
    run.act(hosts, name, f"is renamed to {new}", operations.rename, new_name=new)


@action
@click.argument("name")
@click.option("--to", "path", metavar="PATH", help="The image's path on the host.")
def template(run: Run, name: str, path: str | None) -> None:
    """Generalize a copy of a Windows guest into an image."""
    hosts = hosts_of_disks(run.state, checked_guest_name(name))
    run.act(hosts, name, "has been copied into a template", operations.template, path=path)


@action
@click.argument("name")
@confirm_option
@click.option("--delete-disks", is_flag=True, help="Also delete its disks, TPM and snapshots.")
def remove(run: Run, name: str, confirm: str | None, delete_disks: bool) -> None:
    """Remove a guest. Its disks stay, unless you ask otherwise."""
    require_confirmed(checked_guest_name(name), confirm, f"remove guest {name}")
    hosts = hosts_of_disks(run.state, name)
    run.act(hosts, name, "is removed", operations.remove, confirm=name, delete_disks=delete_disks)


@click.group(
    commands=[
        *(start, stop, restart, connect, clone, template, rename, remove),
        *guest_snapshots.COMMANDS,
        *guest_backups.COMMANDS,
        *guest_images.COMMANDS,
    ]
)
def guest() -> None:
    """Run, reach, copy, back up or remove a guest."""
