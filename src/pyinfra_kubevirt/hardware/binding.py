"""What in the boot configuration gives a function to vfio-pci, whoever put it there."""

import re

from pyinfra_kubevirt.hardware.pci import PciDevice
from pyinfra_kubevirt.hardware.state import BootFile, HostState, kernel_option


def is_bound_at_boot(state: HostState, function: PciDevice) -> bool:
    return bool(files_that_bind(state, function)) or bound_by_cmdline(next_cmdline(state), function)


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


def _has_address(line: str) -> bool:
    """An id beside an address only guards that address; it says nothing of a twin."""
    return bool(re.search(r"\w\w:\w\w\.[0-7]", line))
