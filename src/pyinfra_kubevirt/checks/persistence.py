"""Whether the next boot would put the cards on vfio-pci again, whoever arranged it."""

import re
from collections.abc import Iterator, Sequence

from pyinfra_kubevirt.checks.drivers import bind_at_boot
from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.hardware.cards import Card, functions_of
from pyinfra_kubevirt.hardware.pci import VFIO, PciDevice
from pyinfra_kubevirt.hardware.state import BootFile, HostState, kernel_option, kernel_switch


def binding_survives_a_reboot(state: HostState, cards: Sequence[Card]) -> Iterator[Finding]:
    stale: dict[str, None] = {}
    for function in functions_of(cards).values():
        files = _files_that_bind(state, function)
        stale.update(dict.fromkeys(file.path for file in files if file.newer_than_initramfs))
        is_arranged = files or _bound_by_cmdline(_next_cmdline(state), function)
        if function.on_vfio and not is_arranged:
            was_option = _bound_by_cmdline(state.cmdline, function)
            reason = "GRUB no longer passes its id" if was_option else "no boot setting names it"
            yield Finding(
                "binding-not-persistent",
                f"{function.address} is on {function.driver} now, but {reason}, so the next boot "
                "would lose the binding",
                bind_at_boot(cards),
                Severity.WARNING,
            )
        elif is_arranged and not function.on_vfio:
            yield Finding(
                "binding-not-applied",
                f"{files[0].path if files else 'the kernel command line'} gives "
                f"{function.address} to {VFIO}, but this boot did not",
                f"Reboot. If the host has rebooted since: {bind_at_boot(cards)}",
                Severity.WARNING,
            )
    if stale:
        yield Finding(
            "initramfs-stale",
            f"{', '.join(stale)} changed after the initramfs was built",
            "sudo update-initramfs -u",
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
    """A binding by address always wins. One by id is a race, unless vfio-pci is sure to lead."""
    kept_away = _kept_away(state)
    for function in functions_of(cards).values():
        if any(_names_address(file, function) for file in _files_that_bind(state, function)):
            continue
        if state.vfio_is_builtin and _bound_by_cmdline(_next_cmdline(state), function):
            continue
        rivals = [module for module in function.modules if _canonical(module) not in kept_away]
        if rivals and not function.on_host_driver:
            yield Finding(
                "rival-driver",
                f"{' or '.join(rivals)} could take {function.address} at the next boot",
                bind_at_boot(cards),
                Severity.WARNING,
            )


def _canonical(name: str) -> str:
    return name.replace("-", "_")


def _next_cmdline(state: HostState) -> tuple[str, ...]:
    return state.next_cmdline or state.cmdline


def _bound_by_cmdline(cmdline: tuple[str, ...], function: PciDevice) -> bool:
    ids = kernel_option(cmdline, "vfio-pci.ids")
    return any(each.lower().startswith(function.pci_id) for each in ids)


def _names_address(file: BootFile, function: PciDevice) -> bool:
    domain = f"{function.domain}:"
    optional = "?" if function.domain == "0000" else ""
    pattern = rf"(?<![\w:])(?:{domain}){optional}{re.escape(function.address.removeprefix(domain))}"
    return bool(re.search(pattern, "\n".join((file.path, *file.lines)), re.IGNORECASE))


def _files_that_bind(state: HostState, function: PciDevice) -> list[BootFile]:
    any_spelling = re.compile(function.pci_id.replace(":", ".*"), re.IGNORECASE)
    return [
        file
        for file in state.boot_files
        if any("vfio" in line for line in file.lines)
        # A driver that is built into the kernel never reads modprobe.d.
        and not (state.vfio_is_builtin and "/modprobe.d/" in file.path)
        and (
            _names_address(file, function)
            or any(any_spelling.search(line) and not _has_address(line) for line in file.lines)
        )
    ]


def _has_address(line: str) -> bool:
    """An id beside an address only guards that address; it says nothing of a twin."""
    return bool(re.search(r"\w\w:\w\w\.[0-7]", line))


def _kept_away(state: HostState) -> set[str]:
    modules = {
        _canonical(module)
        for option in ("modprobe.blacklist", "module_blacklist")
        for module in kernel_option(_next_cmdline(state), option)
    }
    for file in state.boot_files:
        for line in file.lines:
            match _canonical(line).split():
                case ["blacklist" | "install", module, *_]:
                    modules.add(module)
                case ["softdep", module, "pre:", *first] if "vfio_pci" in first:
                    modules.add(module)
    return modules
