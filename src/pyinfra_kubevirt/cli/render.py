"""`pyinfra-kubevirt render`: our own objects, from the code that deploys them."""

from pyinfra_kubevirt.cli.inventory import load, settings_of

# isort: split
import click

from pyinfra_kubevirt import yamlio
from pyinfra_kubevirt.addons import pins
from pyinfra_kubevirt.cli import render_downloads
from pyinfra_kubevirt.cli.options import data_option
from pyinfra_kubevirt.cli.render_answer_file import answer_file_for_review
from pyinfra_kubevirt.cli.render_objects import own_objects
from pyinfra_kubevirt.guests.check_settings import doubtful_settings
from pyinfra_kubevirt.objects import Ref
from pyinfra_kubevirt.remote.bundles import bundle
from pyinfra_kubevirt.runtime.roster import role_of
from pyinfra_kubevirt.settings import Settings


@click.command()
@click.argument("inventory")
@data_option
@click.option("--urls", is_flag=True, help="List what a run downloads instead.")
@click.option("--images", is_flag=True, help="List the images that it pulls. Fetches manifests.")
@click.option(
    "--answer-file", "guest_name", metavar="NAME", help="Print the answer file of a guest."
)
def render(
    inventory: str, data: tuple[str, ...], urls: bool, images: bool, guest_name: str | None
) -> None:
    """Print the Kubernetes objects that the library defines, as YAML. Contacts no host."""
    listed = list(load(inventory, data).inventory)
    hosts = {host.name: settings_of(host) for host in listed}
    guests = [guest for each in hosts.values() for guest in each.declared_guests]
    if guest_name is not None:
        if urls or images:
            raise click.UsageError("--answer-file goes with neither --urls nor --images")
        # As bytes, because the file says that it is UTF-8.
        click.echo(answer_file_for_review(guests, guest_name).encode(), nl=False)
        return
    if urls or images:
        lines = [line for each in hosts.values() for line in render_downloads.urls(each) if urls]
        lines += [line for each in hosts.values() if images for line in _images(each)]
        click.echo("\n".join(dict.fromkeys(lines)))
        return
    objects = own_objects(hosts, {host.name: role_of(host) for host in listed})
    for finding in dict.fromkeys(doubtful_settings(guests)):
        click.echo(str(finding), err=True)
    for guest in dict.fromkeys(each.name for each in guests if each.pci_devices):
        click.echo(f"# Left out: the pci_devices of {guest}, whose ids only its host can tell")
    for guest in dict.fromkeys(each.name for each in guests if each.unattended):
        click.echo(f"# Left out: the unattended install of {guest}, which only a run can do")
    for secret in (obj for obj in objects if obj["kind"] == "Secret"):
        # Even an empty one, once applied, could replace the real one.
        click.echo(f"# Left out: {Ref.of(secret)}, with the keys {', '.join(secret['data'])}")
    click.echo(yamlio.dump_all(obj for obj in objects if obj["kind"] != "Secret"), nl=False)


def _images(settings: Settings) -> list[str]:
    bundles = {c: bundle(pins.manifest(settings, c)) for c in pins.components(settings)}
    return render_downloads.images(settings, bundles)
