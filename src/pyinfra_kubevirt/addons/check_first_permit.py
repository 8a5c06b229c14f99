"""Finds the guests that the first entry in KubeVirt's permittedHostDevices would shut out.

With no entries KubeVirt allows every device name, so the first entry forbids all the others.
"""

from collections.abc import Iterable, Iterator

from pyinfra_kubevirt.addons.permitted_devices import entries_by_selector, members
from pyinfra_kubevirt.findings import Finding
from pyinfra_kubevirt.objects import Object, dig
from pyinfra_kubevirt.objects.cluster import devices_asked, full_name, is_live, is_template
from pyinfra_kubevirt.objects.labels import is_ours


def begins_to_restrict(live: Object | None, wanted: Object) -> bool:
    before = dig(live, "spec", "configuration", "permittedHostDevices")
    return live is not None and before is None and bool(_names(wanted))


def _names(cr: Object) -> set[str]:
    return {e["resourceName"] for e in (*entries_by_selector(cr).values(), *members(cr, "usb"))}


def shut_out(wanted: Object, vms: Iterable[Object], vmis: Iterable[Object]) -> Iterator[Finding]:
    """Yield a finding if guests ask for devices that the CR `wanted` does not permit.

    Our own guests are left out, because stage 07 gives them the new names.
    """
    names = _names(wanted)
    specs = {full_name(vmi): vmi["spec"] for vmi in vmis if is_live(vmi)}
    for vm in vms:
        specs[full_name(vm)] = {} if is_ours(vm) else dig(vm, "spec", "template", "spec")
    lacking = [
        f"{guest} asks for {asked}"
        for guest, spec in specs.items()
        for asked in dict.fromkeys(devices_asked(spec))
        if asked not in names and not is_template(asked)
    ]
    if lacking:
        problem = (
            "KubeVirt has no permittedHostDevices, so it allows every name; once this library "
            "adds its entries, these guests could not start again"
        )
        yield Finding(
            "guests-shut-out",
            "\n".join([problem, *lacking]),
            "Add their devices to permittedHostDevices first, with externalResourceProvider: true.",
        )
