"""Binds functions to vfio-pci on the running host, and reads the result back."""

from collections.abc import Iterator
from shlex import quote

from pyinfra_kubevirt.checks import host as checks
from pyinfra_kubevirt.findings import Finding, Refusal
from pyinfra_kubevirt.host import boot
from pyinfra_kubevirt.host.cards import Card
from pyinfra_kubevirt.host.check_drivers import bind_one_at_boot
from pyinfra_kubevirt.host.check_iommu import groups_are_isolated, iommu_is_on
from pyinfra_kubevirt.host.pci import VFIO, PciDevice
from pyinfra_kubevirt.host.state import HostState
from pyinfra_kubevirt.operations.common import files
from pyinfra_kubevirt.operations.host import boot as boot_steps
from pyinfra_kubevirt.runtime import Change, Session, Steps, step

_PCI = "/sys/bus/pci"


@step
def without_reboot(session: Session) -> Steps:
    if boot_steps.reasons_to_reboot(session) == boot_steps.pages_owed(session):
        yield from bind_driverless(session, session.functions_to_bind)


@step
def confirm_drivers(session: Session) -> Steps:
    """Check the binding and note it in the record.

    That is no change to the host, so none is yielded.
    """
    state, chosen = session.host_state, session.functions_to_bind
    session.judge(checks.run(checks.BINDING, state, session.settings))
    if not session.previewing:
        with files.recording(session) as record:
            record.initramfs = boot_steps.listed_initramfs(session)
            boot.note_functions(record, state, chosen)
            boot.forget_returned(record, state, chosen)
            record.prepared_in_boot = None
    yield from ()


def bind_driverless(session: Session, functions: boot.Functions) -> Steps:
    state = session.host_state
    unbound = {address: each for address, each in functions.items() if not each.on_vfio}
    if not unbound:
        return
    binds_cards = session.settings.binds_cards
    # Give no advice on how to unbind a device that the host needs.
    spare = [
        each for each in unbound.values() if not (each.is_bridge or state.uses.get(each.address))
    ]
    taken = [found for each in spare for found in _taken(state, each, binds_cards)]
    if refused := [*boot.never_bound(state, unbound), *taken]:
        raise Refusal(*refused)
    cards = [Card(function, (function,)) for function in unbound.values()]
    session.judge([*iommu_is_on(state, cards), *groups_are_isolated(state, cards)])
    session.plan("no-driver", "binding-not-applied")
    yield Change(f"bind {', '.join(unbound)} to {VFIO} now")
    with files.recording(session) as record:
        boot.note_functions(record, state, unbound)
    script = [f"echo {VFIO} >{_PCI}/devices/{address}/driver_override" for address in unbound]
    script += [f"modprobe {VFIO}", *(f"echo {each} >{_PCI}/drivers_probe" for each in unbound)]
    result = session.shell.attempt("set -e\n" + "\n".join(script))
    # The probe reports success even where the driver declined the device.
    session.forget()
    devices = session.host_state.devices
    if left := [each for each in unbound if each not in devices or not devices[each].on_vfio]:
        session.shell.attempt(
            "\n".join(
                f"echo {quote(unbound[each].override or '')} >{_PCI}/devices/{each}/driver_override"
                for each in left
            )
        )
        raise Refusal.of(
            "bind-failed",
            f"{VFIO} did not take {', '.join(left)}\n{result.tail}".strip(),
            "See `sudo dmesg | tail` on the host for the kernel's reason.",
        )


def _taken(state: HostState, function: PciDevice, binds_cards: bool) -> Iterator[Finding]:
    remedy = bind_one_at_boot(state, function, binds_cards)
    if holders := state.holders.get(function.address):
        problem = f"{function} is open in {', '.join(map(str, holders))}; unbinding it would hang"
        yield Finding("card-in-use", problem, remedy)
    elif function.driver:
        problem = f"{function} is on {function.driver}, and a running driver is never unbound"
        yield Finding("wrong-driver", problem, remedy)
