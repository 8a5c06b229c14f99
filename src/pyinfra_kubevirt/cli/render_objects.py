"""All of our own objects, as far as the settings alone determine them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from pyinfra_kubevirt.addons import kubevirt, metallb, minio
from pyinfra_kubevirt.addons.cdi import authority, cdi
from pyinfra_kubevirt.cli import render_platform
from pyinfra_kubevirt.disks import volumes
from pyinfra_kubevirt.findings import Finding, Refusal
from pyinfra_kubevirt.gpu.providers import View, provider_of
from pyinfra_kubevirt.gpu.providers.choice import models_unknown, obstacles
from pyinfra_kubevirt.guests.devices import permits
from pyinfra_kubevirt.guests.host_hardware import hardware_request, lan_network
from pyinfra_kubevirt.guests.network import attachment
from pyinfra_kubevirt.guests.placement import Homes, Placement
from pyinfra_kubevirt.guests.service import service
from pyinfra_kubevirt.guests.vm import boot_secrets, virtual_machine
from pyinfra_kubevirt.host.role import Role
from pyinfra_kubevirt.host.state import HostState
from pyinfra_kubevirt.objects import Object, Ref
from pyinfra_kubevirt.objects.labels import managed, namespace
from pyinfra_kubevirt.redaction import without_url_secrets
from pyinfra_kubevirt.settings import Settings
from pyinfra_kubevirt.settings.agreement import namesakes
from pyinfra_kubevirt.settings.guests import Guest, ImageTarget

# A deploy uses the Service's address, which only the cluster knows.
_OBJECT_STORE = f"{minio.SERVICE.name}.{minio.NAMESPACE}.svc"


def own_objects(
    hosts: Mapping[str, Settings], roles: Mapping[str, Role] | None = None
) -> list[Object]:
    """Return this library's objects for one cluster, each object once.

    `hosts` is keyed by the hosts' names in the inventory.
    """
    resource = None
    found: dict[Ref, Object] = {}
    roles = roles or dict.fromkeys(hosts, Role.ALONE)
    homes = _homes({name: each for name, each in hosts.items() if roles[name] is not Role.ALONE})
    for name, settings in hosts.items():
        guests = settings.declared_guests
        if roles[name] is not Role.ALONE:
            guests = tuple(guest for guest in guests if homes[guest.name] == name)
            settings = settings.model_copy(update={"node_name": settings.node_name or name})
        host = HostState(is_seen=False, role=roles[name])
        view = View(settings, host, node=settings.node_name or name)
        if name == "@local" and not settings.builds_cluster:
            view = replace(view, node=settings.node_name)
        if faults := [*models_unknown(view), *obstacles(view)]:
            raise Refusal(*faults)
        entries = [*provider_of(settings).entries(view), *permits(host, guests)]
        resource = kubevirt.custom_resource(settings, resource, {view.owner: entries})
        found[kubevirt.REF] = resource
        for obj in _of_host(view, guests):
            if found.setdefault(Ref.of(obj), obj) != obj:
                raise Refusal.of(
                    "hosts-disagree",
                    f"{name} and an earlier host describe {Ref.of(obj)} differently",
                    "Give guests distinct names, and render one cluster at a time.",
                )
    return [*render_platform.machine_configs(hosts), *found.values()]


def _homes(grouped: Mapping[str, Settings]) -> Homes:
    """Place the guests by the settings alone: each goes to its first host that has a card."""

    def lack(host: str, guests: Sequence[Guest]) -> str:
        return "it has no card" if guests[-1].gpus and grouped[host].expected_gpu_count == 0 else ""

    declared = {name: each.declared_guests for name, each in grouped.items()}
    homes = Placement(declared, {name: name for name in grouped}, lack).homes()
    faults = [*namesakes(declared), *(each for each in homes.values() if isinstance(each, Finding))]
    waived = {code for each in grouped.values() for code in each.waived_findings}
    if errors := [each for each in faults if each.under(waived).is_error]:
        raise Refusal(*errors)
    return homes


def _of_host(view: View, guests: Sequence[Guest]) -> Iterator[Object]:
    settings = view.settings
    for_cards = managed(provider_of(settings).objects(view, settings.vm_namespace))
    yield from render_platform.storage(settings)
    yield cdi(settings)
    if settings.metallb_addresses:
        yield from metallb.pool(settings)
    if settings.has_guests or for_cards:
        yield namespace(settings.vm_namespace)
        yield from authority(settings)
    yield from for_cards
    if settings.uses_minio:
        unknown = minio.Credentials("", "")
        yield from minio.object_store(settings, unknown, settings.volume_class)
    for guest in guests:
        yield from _of_guest(view, guest)


def _of_guest(view: View, guest: Guest) -> Iterator[Object]:
    settings, cards = view.settings, hardware_request(view, guest)
    disk = volumes.volume_ref(settings.vm_namespace, volumes.disk_name(guest))
    golden = _golden(view, guest)
    own = [golden, *volumes.guest_volumes(guest, disk, golden, settings.node_name)]
    for each in guest.disks:
        ref = volumes.volume_ref(settings.vm_namespace, volumes.further_name(guest.name, each.name))
        original = _golden(view, each) if each.image else None
        further = volumes.further_volume(ref, each, original, settings.node_name)
        own += filter(None, (original, further))
    for volume in own:
        yield volumes.in_class(volume, settings.volume_class)
    yield from boot_secrets(settings, guest)
    if guest.lan:
        yield attachment(settings, guest.lan, view.host)
    yield virtual_machine(settings, guest, disk.name, cards, lan_network=lan_network(view, guest))
    yield service(settings, guest)


def _golden(view: View, target: ImageTarget) -> Object:
    settings = view.settings
    worker = view.owner if view.host.role is Role.WORKER else ""
    ref = volumes.volume_ref(settings.vm_namespace, volumes.golden_name(target, worker))
    source = volumes.direct_source(target, bool(settings.private_ca))
    if target.image_url and without_url_secrets(target.image_url) != target.image_url:
        source["http"]["url"] = f"{target.image}?REDACTED"
    if settings.uses_minio and target.image_remote_path:
        source = minio.s3_source(_OBJECT_STORE, ref.name)
    return volumes.golden(ref, target, source, volumes.golden_size(target), settings.node_name, {})
