"""`pyinfra-kubevirt render`: our own objects, from the code that deploys them."""

from pyinfra_kubevirt.cli.inventory import load, settings_of

# isort: split
import click

from pyinfra_kubevirt import yamlio
from pyinfra_kubevirt.manifests.rendering import own_objects
from pyinfra_kubevirt.objects import Ref


@click.command()
@click.argument("inventory")
@click.option("--data", multiple=True, metavar="KEY=VALUE", help="Override a setting.")
def render(inventory: str, data: tuple[str, ...]) -> None:
    """Print our own objects as a YAML stream. Contacts no host."""
    objects = own_objects(
        {host.name: settings_of(host) for host in load(inventory, data).inventory}
    )
    for secret in (obj for obj in objects if obj["kind"] == "Secret"):
        # Even an empty one, once applied, could replace the real one.
        click.echo(f"# Left out: {Ref.of(secret)}, with the keys {', '.join(secret['data'])}")
    click.echo(yamlio.dump_all(obj for obj in objects if obj["kind"] != "Secret"), nl=False)
