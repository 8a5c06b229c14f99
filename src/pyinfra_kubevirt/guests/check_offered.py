"""Whether the node offers the devices, huge pages and dedicated CPUs that its guests ask for."""

from collections import Counter
from collections.abc import Iterator, Sequence

from pyinfra_kubevirt.addons.permitted_devices import key_of, members
from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.gpu.providers import View
from pyinfra_kubevirt.guests.devices import permits, resources_asked, usb_resource
from pyinfra_kubevirt.guests.huge_pages import page_size
from pyinfra_kubevirt.host.state import HostState
from pyinfra_kubevirt.objects import Object, dig, quantity
from pyinfra_kubevirt.objects.cluster import ClusterState, environment_key, full_name, guest_of
from pyinfra_kubevirt.settings import Settings
from pyinfra_kubevirt.settings.guests import Guest

_CPU_MANAGER_LABEL = "kubevirt.io/cpumanager"


def hardware_is_permitted(
    cluster: ClusterState, host: HostState, settings: Settings
) -> Iterator[Finding]:
    for entry in permits(host, settings.declared_guests) if cluster.kubevirt else ():
        if entry.key not in map(key_of, members(cluster.kubevirt, entry.list_name)):
            problem = f"the KubeVirt CR has no entry for {entry.key} under {entry.list_name}"
            yield Finding("not-permitted", problem, "Run deploys/s06_gpu.py.")


def hardware_is_offered(
    cluster: ClusterState, host: HostState, settings: Settings
) -> Iterator[Finding]:
    view = View.of(cluster, host, settings)
    if any(map(cluster.node, view.nodes)):
        for problem in shortfalls(view, settings.declared_guests):
            yield Finding("not-advertised", problem, "Run deploys/site.py.")


def shortfalls(view: View, guests: Sequence[Guest]) -> Iterator[str]:
    """Describe each thing that a guest needs and that no node offers."""
    for guest in (each for each in guests if not each.is_kept_off):
        for resource, count in _resources_needed(view.host, guest).items():
            offers = (view.cluster.allocatable(resource, node) for node in view.nodes)
            if max(offers, default=0) < count:
                yield f"{view.place} offers too little of {resource} for guest {guest.name}"
        if guest.dedicated_cpus and not any(_pins(view.cluster.node(n)) for n in view.nodes):
            yield f"KubeVirt has not seen that {view.place} can dedicate CPUs to guest {guest.name}"


def _resources_needed(host: HostState, guest: Guest) -> Counter[str]:
    needed = resources_asked(host, guest)
    # A device that is unplugged has a finding of its own, and waiting would not bring it.
    for usb_id in set(guest.usb_devices) - {each.usb_id for each in host.usb_devices}:
        if host.is_seen:
            del needed[usb_resource(usb_id)]
    if guest.hugepages:
        needed[f"hugepages-{page_size(guest)}"] = quantity(guest.memory)
    return needed


def _pins(node: Object | None) -> bool:
    return bool(dig(node, "metadata", "labels", _CPU_MANAGER_LABEL) == "true")


def usb_devices_are_still_attached(
    cluster: ClusterState, host: HostState, settings: Settings
) -> Iterator[Finding]:
    """Warn of a running guest whose USB device has been plugged in again since its start."""
    launchers = cluster.launchers_on(View.of(cluster, host, settings).owner)
    given = {guest_of(pod): cluster.environments.get(full_name(pod), {}) for pod in launchers}
    for guest in settings.declared_guests:
        environment = given.get(f"{settings.vm_namespace}/{guest.name}", {})
        for device in (each for each in host.usb_devices if each.usb_id in guest.usb_devices):
            places = environment.get(environment_key(usb_resource(device.usb_id), "USB"))
            if places and f"{device.bus}:{device.number}" not in places.split(","):
                yield Finding(
                    "usb-replugged",
                    f"guest {guest.name} has lost {device}, which was plugged in again after the "
                    "guest started",
                    f"pyinfra-kubevirt guest restart inventory.py {guest.name}",
                    Severity.WARNING,
                )
