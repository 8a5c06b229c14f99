"""What in the boot configuration gives a function to vfio-pci, whoever put it there."""

import re

from pyinfra_kubevirt.hardware.pci import ADDRESS, PciDevice
from pyinfra_kubevirt.hardware.state import BootFile, HostState, kernel_option

_ALWAYS_READ = re.compile(
    r"/etc/(udev/rules\.d/[^/]+\.rules|tmpfiles\.d/[^/]+\.conf|initramfs-tools/modules"
    rf"|driverctl\.d/pci-{ADDRESS})"
)
_UNIT = re.compile(r"/etc/systemd/system/([^/]+?)(\.d/[^/]+\.conf)?")
_MODULE_LIST = re.compile(r"/etc/(modules|modules-load\.d/[^/]+\.conf|initramfs-tools/modules)")
_MODULE = re.compile(r"vfio[-_]pci\b")
_PULLED_IN = re.compile(rf"(softdep|install)\s+(?!vfio)\S+\s.*{_MODULE.pattern}")


def is_bound_at_boot(state: HostState, function: PciDevice) -> bool:
    by_option = bound_by_cmdline(next_cmdline(state), function) and _loads_vfio(state)
    return by_option or bool(files_that_bind(state, function))


def next_cmdline(state: HostState) -> tuple[str, ...]:
    return state.next_cmdline or state.cmdline


def bound_by_cmdline(cmdline: tuple[str, ...], function: PciDevice) -> bool:
    ids = kernel_option(cmdline, "vfio-pci.ids")
    return any(each.lower().startswith(function.pci_id) for each in ids)


def names_address(file: BootFile, function: PciDevice) -> bool:
    domain = f"{function.domain}:"
    optional = "?" if function.domain == "0000" else ""
    pattern = rf"(?<![\w:])(?:{domain}){optional}{re.escape(function.address.removeprefix(domain))}"
    return bool(re.search(pattern, "\n".join((file.path, *file.lines)), re.IGNORECASE))


def files_that_bind(state: HostState, function: PciDevice) -> list[BootFile]:
    return [file for file in files_that_name(state, function) if _takes_effect(state, file)]


def files_that_name(state: HostState, function: PciDevice) -> list[BootFile]:
    """They would bind it, if the boot used them."""
    any_spelling = re.compile(function.pci_id.replace(":", ".*"), re.IGNORECASE)
    return [
        file
        for file in state.boot_files
        if any("vfio" in line for line in file.lines)
        # A driver that is built into the kernel never reads modprobe.d.
        and not (state.vfio_is_builtin and "/modprobe.d/" in file.path)
        and (
            names_address(file, function)
            or any(any_spelling.search(line) and not _has_address(line) for line in file.lines)
        )
    ]


def _takes_effect(state: HostState, file: BootFile) -> bool:
    if "/modprobe.d/" in file.path:
        return _loads_vfio(state)
    unit = _UNIT.fullmatch(file.path)
    is_started = (unit[1] if unit else file.path) in state.started
    return is_started or bool(_ALWAYS_READ.fullmatch(file.path))


def _loads_vfio(state: HostState) -> bool:
    """No device asks for vfio-pci by itself, so its ids= do nothing until something loads it."""
    options = ("modules_load", "rd.modules_load", "rd.driver.pre")
    entries = [each for option in options for each in kernel_option(next_cmdline(state), option)]
    for file in state.boot_files:
        if _MODULE_LIST.fullmatch(file.path):
            entries += file.lines
        elif "/modprobe.d/" in file.path and any(map(_PULLED_IN.match, file.lines)):
            return True
    return state.vfio_is_builtin or any(map(_MODULE.match, entries))


def _has_address(line: str) -> bool:
    """An id beside an address only guards that address; it says nothing of a twin."""
    return bool(re.search(r"\w\w:\w\w\.[0-7]", line))
