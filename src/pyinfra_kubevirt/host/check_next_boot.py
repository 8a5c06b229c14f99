"""Whether the next boot would put the cards on vfio-pci again, whoever arranged it."""

from collections.abc import Iterator, Sequence

from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.host.binding import (
    CMDLINE,
    bound_by_cmdline,
    files_that_bind,
    files_that_name,
    id_lists,
    is_bound_at_boot,
    may_be_bound_by,
    named_by_id,
    names_address,
    next_cmdline,
)
from pyinfra_kubevirt.host.cards import Card, functions_of
from pyinfra_kubevirt.host.check_drivers import bind_at_boot, keep_by_driverctl
from pyinfra_kubevirt.host.pci import VFIO, PciDevice
from pyinfra_kubevirt.host.state import HostState, kernel_option, kernel_switch


def binding_survives_a_reboot(state: HostState, cards: Sequence[Card]) -> Iterator[Finding]:
    stale: dict[str, None] = {}
    for function in functions_of(cards).values():
        files = files_that_bind(state, function)
        stale.update(dict.fromkeys(file.path for file in files if file.newer_than_initramfs))
        is_arranged = is_bound_at_boot(state, function)
        if function.on_vfio and not is_arranged and (place := _named_in(state, function)):
            yield Finding(
                "persistence-unseen",
                f"{place} gives {function.address} to {VFIO}, but nothing was seen that runs it "
                f"or loads {VFIO} at boot",
                _remedy(state, cards, function),
                Severity.UNCHECKED,
            )
        elif function.on_vfio and not is_arranged and (place := may_be_bound_by(state, function)):
            yield Finding(
                "persistence-unseen",
                f"{place} may give {function.address} to {VFIO} at boot, but which devices it "
                "picks cannot be read from it",
                "Reboot and run the doctor again, to see whether the binding stays. Or bind by "
                f"address: {_remedy(state, cards, function)}",
                Severity.UNCHECKED,
            )
        elif function.on_vfio and not is_arranged:
            yield Finding(
                "binding-not-persistent",
                f"{function.address} is on {function.driver} now, but "
                f"{_why_lost(state, function)}, so the next boot would lose the binding",
                _remedy(state, cards, function),
                Severity.WARNING,
            )
        elif is_arranged and not function.on_vfio:
            yield Finding(
                "binding-not-applied",
                f"{files[0].path if files else CMDLINE} gives "
                f"{function.address} to {VFIO}, but this boot did not",
                f"Reboot. If the host has rebooted since: {bind_at_boot(state, cards)}",
                Severity.WARNING,
            )
    if stale:
        yield Finding(
            "initramfs-stale",
            f"{', '.join(stale)} changed after the initramfs was built",
            # Debian 13's dracut brings no update-initramfs.
            "sudo dpkg-reconfigure dracut" if state.uses_dracut else "sudo update-initramfs -u",
            Severity.WARNING,
        )


def iommu_survives_a_reboot(state: HostState, cards: Sequence[Card]) -> Iterator[Finding]:
    if not state.iommu_is_on or state.next_cmdline is None:
        return
    for option in ("intel_iommu", "amd_iommu", "iommu"):
        now, then = (kernel_switch(line, option) for line in (state.cmdline, state.next_cmdline))
        is_dropped = option == "intel_iommu" and now == "on" and then is None
        if is_dropped or (then == "off" and now != "off"):
            change = f"without {option}=on" if is_dropped else f"with {option}=off"
            yield Finding(
                "iommu-not-persistent",
                f"GRUB will boot {change}, so the IOMMU may be off after a reboot",
                "Correct GRUB_CMDLINE_LINUX in /etc/default/grub, then: sudo update-grub",
                Severity.WARNING,
            )


def no_driver_comes_first(state: HostState, cards: Sequence[Card]) -> Iterator[Finding]:
    """Warn if another driver could take a card before vfio-pci at the next boot.

    A binding by address always wins. A binding by id is a race, unless vfio-pci is sure to load
    first.
    """
    kept_away = _kept_away(state)
    for function in functions_of(cards).values():
        if any(names_address(file, function) for file in files_that_bind(state, function)):
            continue
        if state.vfio_is_builtin and bound_by_cmdline(next_cmdline(state), function):
            continue
        if may_be_bound_by(state, function):
            continue
        rivals = [module for module in function.modules if _canonical(module) not in kept_away]
        if rivals and not function.on_host_driver:
            yield Finding(
                "rival-driver",
                f"{' or '.join(rivals)} could take {function.address} at the next boot",
                _remedy(state, cards, function),
                Severity.WARNING,
            )


def _remedy(state: HostState, cards: Sequence[Card], function: PciDevice) -> str:
    # Stage 00 leaves alone a function that is on a variant of vfio-pci.
    if function.driver and function.on_vfio and function.driver != VFIO:
        return keep_by_driverctl(function, function.driver)
    return bind_at_boot(state, cards)


def _why_lost(state: HostState, function: PciDevice) -> str:
    lists = id_lists(state)
    if place := next((each.place for each in lists if each.names(function)), None):
        return (
            f"the ids= that names it in {place} is replaced by a later one in {lists[-1].place} "
            "(only the last counts)"
        )
    if bound_by_cmdline(state.cmdline, function):
        return "GRUB no longer passes its id"
    return "no boot setting names it"


def _named_in(state: HostState, function: PciDevice) -> str | None:
    if place := named_by_id(state, function):
        return place
    return next((file.path for file in files_that_name(state, function)), None)


def _canonical(name: str) -> str:
    return name.replace("-", "_")


def _kept_away(state: HostState) -> set[str]:
    of_dracut = ("rd.driver.blacklist",) if state.uses_dracut else ()
    modules = {
        _canonical(module)
        for option in ("modprobe.blacklist", "module_blacklist", *of_dracut)
        for module in kernel_option(next_cmdline(state), option)
    }
    for file in state.boot_files:
        for line in file.lines:
            match _canonical(line).split():
                case ["blacklist" | "install", module, *_]:
                    modules.add(module)
                case ["softdep", module, "pre:", *first] if "vfio_pci" in first:
                    modules.add(module)
    return modules
