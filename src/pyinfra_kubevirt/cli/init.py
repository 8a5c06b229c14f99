"""`pyinfra-kubevirt init`: looks at hosts and writes an inventory for them."""

# First, for gevent.
from pyinfra_kubevirt.cli import inventory

# isort: split
from collections.abc import Mapping, Sequence
from pathlib import Path
from shlex import quote
from typing import Any

import click

from pyinfra_kubevirt.checks.chain import Diagnosis
from pyinfra_kubevirt.cli.inventory_text import inventory_text, secret_keys
from pyinfra_kubevirt.cli.options import data_option, gpu_option
from pyinfra_kubevirt.cli.proposal import Proposal, possible_cards, propose
from pyinfra_kubevirt.cli.report import card_table, usb_table
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.host.state import HostState
from pyinfra_kubevirt.remote.readonly_shell import ReadOnlyShell
from pyinfra_kubevirt.stage_commands import stage_argument


@click.command()
@click.argument("targets", metavar="HOST...", nargs=-1, required=True)
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path),
    default="inventory.py",
    show_default=True,
    help="The file to write. It must not exist.",
)
@gpu_option("The GPU to pass through; repeat it for more. Unset, one that the host can spare.")
@click.option("--allow-reboot", is_flag=True, help="Let the stages reboot the host.")
@data_option
def init(
    targets: Sequence[str],
    output: Path,
    gpus: Sequence[str],
    allow_reboot: bool,
    data: Sequence[str],
) -> None:
    """Look at hosts and write an inventory for them. No host is changed.

    HOST is a name, user@host or @local. Of several hosts, the first becomes the control plane
    and the others its workers.
    """
    if output.exists() or output.is_symlink():
        raise _unwritable(output, "it exists, and is never overwritten")
    if gpus and len(targets) > 1:
        message = "an address names a card of one host; set gpu_pci_addresses in the file instead"
        raise click.BadParameter(message, param_hint="--gpu")
    shared = inventory.parse_data(data)
    shared |= {"gpu_pci_addresses": list(gpus)} if gpus else {}
    shared |= {"allow_reboot": True} if allow_reboot else {}
    logins = _logins(targets)
    given = {name: login | shared for name, login in logins.items()}
    hosts = propose({name: (_look_at(name, values), values) for name, values in given.items()})

    for host in hosts:
        cards = card_table(Diagnosis(host.name, {}, host.state), possible_cards(host.state))
        if table := "\n\n".join(filter(None, (cards, usb_table(host.state)))):
            click.echo(f"{host.name}\n{table}\n" if len(hosts) > 1 else f"{table}\n")
    try:
        with output.open("x", encoding="utf-8") as file:
            file.write(inventory_text(hosts))
    except OSError as error:
        raise _unwritable(output, error.strerror or str(error)) from None
    _say_what_follows(click.format_filename(output), hosts)


def _logins(targets: Sequence[str]) -> dict[str, dict[str, Any]]:
    logins: dict[str, dict[str, Any]] = {}
    for name, login in map(inventory.split_login, targets):
        if "," in name or Path(name).is_file():
            message = "expected hosts with spaces between them, not an inventory"
            raise click.BadParameter(message, param_hint="HOST")
        if name in logins:
            raise click.BadParameter(f"{name} is given twice", param_hint="HOST")
        logins[name] = login
    return logins


def _look_at(name: str, given: Mapping[str, Any]) -> HostState:
    host = next(iter(inventory.load_with(name, given).inventory))
    inventory.settings_of(host)
    try:
        return ReadOnlyShell(host).snapshot()
    except Refusal as refusal:
        click.secho(str(refusal), fg="red", err=True)
        raise SystemExit(1) from None
    finally:
        host.disconnect()


def _say_what_follows(file: str, hosts: Sequence[Proposal]) -> None:
    def of(host: Proposal) -> str:
        return f" on {host.name}" if len(hosts) > 1 else ""

    chosen = [
        f"{', '.join(addresses)}{of(host)}"
        for host in hosts
        if (addresses := host.values.get("gpu_pci_addresses"))
    ]
    click.echo(f"Wrote {file}, which passes {' and '.join(chosen) or 'no card'} through.")
    if secrets := dict.fromkeys(key for host in hosts for key in secret_keys(host.values)):
        click.echo(f"Left out as secret: {', '.join(secrets)}. Set them in it from os.environ.")
    blocked = [host for host in hosts if host.obstacles]
    for host in blocked:
        click.echo(f"\nThe stages will stop at this{of(host)}:")
        click.secho("\n".join(map(str, host.obstacles)), fg="red")
    if blocked:
        raise SystemExit(1)
    command = f"pyinfra {quote(file)} {stage_argument('site')}"
    click.echo(f"Preview: {command} --dry\nInstall: {command}")
    if not hosts[0].values["allow_reboot"]:
        click.echo('Binding a card takes a reboot: set "allow_reboot" to let the install do it.')


def _unwritable(output: Path, reason: str) -> Refusal:
    problem = f"cannot write {click.format_filename(output)}: {reason}"
    return Refusal.of("inventory-unwritable", problem, "Name another file with --output.")
