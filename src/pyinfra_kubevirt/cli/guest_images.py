"""The `guest` commands for golden volumes, which hold the imported images."""

# First, for gevent.
from pyinfra_kubevirt.cli.guest_action import Run, action, on_inventory

# isort: split
from collections.abc import Sequence

import click

from pyinfra_kubevirt.cli.guest_listing import read_rows, show
from pyinfra_kubevirt.cli.logins import control_plane
from pyinfra_kubevirt.cli.options import json_option
from pyinfra_kubevirt.objects import Object
from pyinfra_kubevirt.operations import guest as operations
from pyinfra_kubevirt.operations.guests.unused_images import golden_volumes


@on_inventory
@json_option
def images(run: Run, wants_json: bool) -> None:
    """List the golden volumes, and what uses each."""
    rows = read_rows(run, [control_plane(run.state)], golden_volumes)
    show("images", rows, ("Volume", "Size", "Image", "Used by"), _cells, wants_json)


@action
@click.argument("volumes", metavar="VOLUME...", nargs=-1, required=True)
def delete_images(run: Run, volumes: Sequence[str]) -> None:
    """Delete golden volumes that nothing uses."""
    has_changed = run.perform(
        [control_plane(run.state)],
        lambda: operations.delete_images(name="Golden volumes", volume_names=list(volumes)),
    )
    if not has_changed:
        click.echo("Nothing needed to be deleted.")
    elif not run.is_dry:
        click.echo("The golden volumes are deleted.")


def _cells(row: Object) -> list[str]:
    return [row["name"], row["size"], row["image"], ", ".join(row["used_by"]) or "unused"]


COMMANDS = (images, delete_images)
