"""Which guests and copies still need each golden volume."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import product

from pyinfra_kubevirt.disks import volumes
from pyinfra_kubevirt.disks.vm_volumes import volumes_of
from pyinfra_kubevirt.objects import Object, Ref, dig
from pyinfra_kubevirt.objects.cluster import volume_node
from pyinfra_kubevirt.objects.labels import is_ours
from pyinfra_kubevirt.settings.guests import Guest, ImageTarget


def golden_users(
    namespace: str,
    data_volumes: Iterable[Object],
    machines: Iterable[Object],
    guests: Iterable[Guest],
) -> dict[str, list[str]]:
    """Return what needs each of our golden volumes in a namespace, by the volume's name.

    A disk that has been copied from a golden volume does not need it any more, but its declared
    guest does: site would import the image again.
    """
    everywhere = list(data_volumes)
    here = {Ref.of(each).name: each for each in everywhere if Ref.of(each).namespace == namespace}
    users: dict[str, list[str]] = {
        name: []
        for name, each in sorted(here.items())
        if name.startswith(volumes.GOLDEN_PREFIX) and is_ours(each) and not _is_a_disk(name)
    }
    needs = [(name, f"guest {g.name}") for g in guests for name in _goldens_of(g, here)]
    needs += [(name, f"VM {Ref.of(vm).name}") for vm in machines for name in volumes_of(vm)]
    needs += [
        (source["name"], f"the unfinished copy {Ref.of(each).name}")
        for each in everywhere
        if (source := dig(each, "spec", "source", "pvc")) and source["namespace"] == namespace
        if not volumes.is_complete(each)
    ]
    for name, user in dict.fromkeys(needs):
        users.get(name, []).append(user)
    return users


def _is_a_disk(name: str) -> bool:
    """Tell whether a volume is a guest's disk. A guest's name may begin with `golden-` too."""
    is_cd = name.endswith(("-installer", "-installer-driver"))
    return bool(is_cd or volumes.guest_of_disk(name) or volumes.further_disk_of(name))


def _goldens_of(guest: Guest, by_name: Mapping[str, Object]) -> Iterator[str]:
    """Yield the golden volumes that site would look for, on whichever node the guest lives."""
    unmade = [
        disk
        for disk in guest.disks
        if disk.image
        if not volumes.is_complete(by_name.get(volumes.further_name(guest.name, disk.name)))
    ]
    targets: list[ImageTarget] = [guest, *unmade]
    workers = {"", *(volume_node(each) or "" for each in by_name.values())}
    for target, worker in product(targets, sorted(workers)):
        series = volumes.our_generations(volumes.golden_name(target, worker), by_name)
        complete = [name for name in series if volumes.is_complete(by_name[name])]
        if complete:
            yield from series[series.index(complete[-1]) :]
        else:
            # A disk that has grown goes on with the volume of its earlier size.
            yield from volumes.goldens_of_any_size(target, worker, by_name)
