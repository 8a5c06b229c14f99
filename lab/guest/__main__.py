"""`python -m lab.guest`: drive the lab guest by hand."""

import os
import sys

import click

from lab.guest.demo import run_demo
from lab.guest.inventory import write_inventory
from lab.guest.machine import Guest
from lab.guest.tools import LabError, say

guest = Guest()


@click.group()
def cli() -> None:
    """A throwaway Debian host under QEMU, with an IOMMU and emulated cards."""


@cli.command()
def demo() -> None:
    """Boot the guest and run deploys/site.py on it."""
    sys.exit(run_demo(guest))


@cli.command()
def up() -> None:
    """Build and boot the guest, or bring a running one's stand-ins up to date."""
    guest.up()
    say(f"The guest is up. Its inventory is {write_inventory(guest)}")


@cli.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("command", nargs=-1)
def ssh(command: tuple[str, ...]) -> None:
    """Log in, or run COMMAND there."""
    os.execvp("ssh", [*guest.ssh_command(), *command])


@cli.command()
def inventory() -> None:
    """Write the running guest's inventory and print its path."""
    guest.ssh_command()  # refuses if there is no guest to describe
    click.echo(write_inventory(guest))


@cli.command()
def stop() -> None:
    """Power off and keep the disk."""
    guest.stop()


@cli.command()
def reset() -> None:
    """Power off and throw the disk away, so that `up` gives a bare host."""
    guest.reset()


@cli.command()
@click.argument("name")
def save(name: str) -> None:
    """Power off and keep a copy of the disk as NAME."""
    guest.save(name)


@cli.command()
@click.argument("name")
def restore(name: str) -> None:
    """Power off and go back to the disk saved as NAME; `up` boots it."""
    guest.restore(name)


if __name__ == "__main__":
    try:
        cli(prog_name="python -m lab.guest")
    except LabError as error:
        sys.exit(f"lab: {error}")
