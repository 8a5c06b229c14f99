"""What the `guest` commands share: their options, and running an operation on the right hosts."""

# First, for gevent.
from pyinfra_kubevirt.cli.inventory import load
from pyinfra_kubevirt.runtime.pyinfra_internals.hosts import failed_hosts

# isort: split
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any

import click
from pyinfra.api.host import Host
from pyinfra.api.state import State

from pyinfra_kubevirt.cli.logins import logged_in
from pyinfra_kubevirt.cli.options import data_option, limit_option
from pyinfra_kubevirt.runtime.pyinfra_internals.execute import execute
from pyinfra_kubevirt.runtime.run_report import RunReport

confirm_option = click.option(
    "--confirm", metavar="NAME", help="The guest's name again, to show that you mean it."
)


@dataclass(frozen=True)
class Run:
    state: State
    is_dry: bool

    def perform(self, hosts: Sequence[Host], deploy: Callable[[], object]) -> bool:
        """Run or preview `deploy`, and return whether it had anything to do. Exits on a failure."""

        def without_result() -> None:
            deploy()

        with logged_in(self.state, hosts):
            execute(self.state, without_result, is_dry=self.is_dry)
        if failed_hosts(self.state):
            raise SystemExit(1)
        return bool(RunReport.of(self.state).changes)

    def act(
        self, hosts: Sequence[Host], name: str, outcome: str, operation: Any, **arguments: Any
    ) -> None:
        """Perform an operation on one guest, and say how that ended."""
        if not self.perform(
            hosts, lambda: operation(name=f"Guest {name}", guest_name=name, **arguments)
        ):
            click.echo(f"Guest {name} needed no change.")
        elif not self.is_dry:
            click.echo(f"Guest {name} {outcome}.")


def on_inventory(function: Callable[..., None]) -> click.Command:
    """Make a command whose first argument is the inventory. `function` gets a `Run` for it."""

    @wraps(function)
    def loaded(
        inventory: str, limit: Sequence[str], data: Sequence[str], is_dry: bool = False, **rest: Any
    ) -> None:
        function(Run(load(inventory, data, limit), is_dry), **rest)

    name = function.__name__.replace("_", "-")
    return click.command(name)(click.argument("inventory")(limit_option(data_option(loaded))))


def action(function: Callable[..., None]) -> click.Command:
    """Like `on_inventory`, for a command that changes something."""
    dry = click.option("--dry", "is_dry", is_flag=True, help="Only say what would be done.")
    return on_inventory(dry(function))
