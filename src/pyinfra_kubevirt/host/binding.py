"""What in the boot configuration gives a function to vfio-pci, whoever put it there."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from posixpath import basename

from pyinfra_kubevirt.host.pci import ADDRESS, VFIO, PciDevice
from pyinfra_kubevirt.host.state import BootFile, HostState, kernel_option

_ALWAYS_READ = re.compile(
    r"/etc/(udev/rules\.d/[^/]+\.rules|tmpfiles\.d/[^/]+\.conf|initramfs-tools/modules"
    rf"|driverctl\.d/pci-{ADDRESS})"
)
_UNIT = re.compile(r"/etc/systemd/system/([^/]+?)(\.d/[^/]+\.conf)?")
_MODULE_LIST = re.compile(r"/etc/(modules|modules-load\.d/[^/]+\.conf|initramfs-tools/modules)")
_MODULE = re.compile(r"vfio[-_]pci\b")
_PULLED_IN = re.compile(rf"(softdep|install)\s+(?!vfio)\S+\s.*{_MODULE.pattern}")
# dracut's add_drivers only puts a module in the image. These two also load it.
_FORCED = re.compile(rf"(force_drivers|kernel_cmdline.*rd\.driver\.pre)\+?=.*{_MODULE.pattern}")
_OPTIONS = re.compile(rf"(?:options\s+)?{_MODULE.pattern}\s")
_IDS = re.compile(r"\sids=(\S*)")
_BINDS = re.compile(r"driver_override|new_id|/bind\b|driverctl")
_PCI_ID = re.compile(r"\b[0-9a-f]{4}[: ][0-9a-f]{4}\b|\b0x[0-9a-f]{4}\b.*\b0x[0-9a-f]{4}\b", re.I)
_INITRAMFS_MODULES = "/etc/initramfs-tools/modules"
_ANY_ID = 0xFFFFFFFF
CMDLINE = "the kernel command line"


@dataclass(frozen=True)
class IdList:
    """One `ids=` of vfio-pci. `place` is a file's path, or CMDLINE."""

    place: str
    ids: str

    def names(self, function: PciDevice) -> bool:
        return any(_matches(entry, function) for entry in self.ids.strip('"').lower().split(","))


def _matches(entry: str, function: PciDevice) -> bool:
    """Return whether an entry of `ids=` matches the function.

    An entry is vendor:device, and then subvendor, subdevice, class and class mask.
    """
    if not re.fullmatch(r"(0x)?[0-9a-f]{1,8}(:(0x)?[0-9a-f]{1,8}){1,5}", entry):
        return False
    vendor, device, _, _, pci_class, mask = [int(n, 16) for n in f"{entry}:0:0:0:0".split(":")][:6]
    own_vendor, own_device = (int(each, 16) for each in function.pci_id.split(":"))
    has_class = not (pci_class >> 8 ^ int(function.pci_class, 16)) & mask >> 8
    return has_class and vendor in (own_vendor, _ANY_ID) and device in (own_device, _ANY_ID)


def id_lists(state: HostState) -> list[IdList]:
    """Return the next boot's `ids=` lists in the order that the kernel gets them. The last wins."""
    # A driver that is built into the kernel is given no options from files.
    files = () if state.vfio_is_builtin else state.boot_files
    # modprobe reads its folders as one, by file name. A file in /etc hides its namesake in /lib.
    by_name = {
        basename(file.path): file
        for file in sorted(files, key=lambda file: file.path.startswith("/etc/"))
        if "/modprobe.d/" in file.path
    }
    return [
        *(each for name in sorted(by_name) for each in _lists_in(by_name[name])),
        *_lists_on(next_cmdline(state)),
        *(each for file in files if file.path == _INITRAMFS_MODULES for each in _lists_in(file)),
    ]


def _lists_in(file: BootFile) -> Iterator[IdList]:
    for line in filter(_OPTIONS.match, file.lines):
        yield from (IdList(file.path, ids) for ids in _IDS.findall(line))


def _lists_on(cmdline: tuple[str, ...]) -> Iterator[IdList]:
    for word in cmdline[: cmdline.index("--")] if "--" in cmdline else cmdline:
        if ids := kernel_option((word,), "vfio-pci.ids"):
            yield IdList(CMDLINE, ",".join(ids))


def named_by_id(state: HostState, function: PciDevice) -> str | None:
    """Return where the `ids=` list that counts is set, if that list names the function."""
    return next((last.place for last in id_lists(state)[-1:] if last.names(function)), None)


def is_bound_at_boot(state: HostState, function: PciDevice) -> bool:
    by_option = named_by_id(state, function) == CMDLINE and _loads_vfio(state)
    return by_option or bool(files_that_bind(state, function))


def may_be_bound_by(state: HostState, function: PciDevice) -> str | None:
    """Return a file or unit that runs at boot and binds devices in a way that we cannot read."""
    seen = {basename(file.path): file for file in state.boot_files}
    for file in state.boot_files:
        if "/modprobe.d/" in file.path:
            if any(_is_unreadable(line, function) for line in file.lines):
                return file.path
        elif _takes_effect(state, file) and not _names_devices(file):
            is_script = _UNIT.fullmatch(file.path) or file.path in state.started
            lines = (line for line in file.lines if "vfio" in line)
            if any(_BINDS.search(line) or (is_script and _runs_a_script(line)) for line in lines):
                return file.path
    unread = (name for name in sorted(state.started) if basename(name) not in seen)
    return next((name for name in unread if "vfio" in basename(name)), None)


def _is_unreadable(line: str, function: PciDevice) -> bool:
    """Whether a line of modprobe.d runs a script for the function, or goes on in the next line."""
    match line.split(maxsplit=2):
        case ["install", module, command]:
            is_its_driver = module.replace("-", "_") in function.modules
            return (is_its_driver or "vfio" in line) and _runs_a_script(command)
    return bool(_OPTIONS.match(line)) and line.endswith("\\")


def _runs_a_script(command: str) -> bool:
    """Return whether a command does more than load modules or refuse to load them."""
    if re.match(r"(?!Exec)[A-Z][A-Za-z]+=", command):
        return False
    parts = (part.split() for part in re.split(r"[;&|{}]|^Exec\w+=", command))
    return any(basename(words[0]) not in ("modprobe", "true", "false") for words in parts if words)


def _names_devices(file: BootFile) -> bool:
    return any(_has_address(line) or _PCI_ID.search(line) for line in (file.path, *file.lines))


def next_cmdline(state: HostState) -> tuple[str, ...]:
    return state.next_cmdline or state.cmdline


def bound_by_cmdline(cmdline: tuple[str, ...], function: PciDevice) -> bool:
    return any(last.names(function) for last in [*_lists_on(cmdline)][-1:])


def names_address(file: BootFile, function: PciDevice) -> bool:
    domain = f"{function.domain}:"
    optional = "?" if function.domain == "0000" else ""
    pattern = rf"(?<![\w:])(?:{domain}){optional}{re.escape(function.address.removeprefix(domain))}"
    return bool(re.search(pattern, "\n".join((file.path, *file.lines)), re.IGNORECASE))


def files_that_bind(state: HostState, function: PciDevice) -> list[BootFile]:
    return [file for file in files_that_name(state, function) if _takes_effect(state, file)]


def files_that_name(state: HostState, function: PciDevice) -> list[BootFile]:
    """Return the boot files that would bind the function to vfio-pci, if the boot used them."""
    any_spelling = re.compile(function.pci_id.replace(":", ".*"), re.IGNORECASE)
    by_id = named_by_id(state, function)
    return [
        file
        for file in state.boot_files
        if any("vfio" in line for line in file.lines)
        # A driver that is built into the kernel never reads modprobe.d.
        and not (state.vfio_is_builtin and "/modprobe.d/" in file.path)
        and (
            file.path == by_id
            or names_address(file, function)
            or any(
                any_spelling.search(line) and not (_has_address(line) or _OPTIONS.match(line))
                for line in file.lines
            )
        )
    ]


def _takes_effect(state: HostState, file: BootFile) -> bool:
    if "/modprobe.d/" in file.path:
        return _loads_vfio(state)
    unit = _UNIT.fullmatch(file.path)
    is_started = (unit[1] if unit else file.path) in state.started
    return is_started or bool(_ALWAYS_READ.fullmatch(file.path))


def _loads_vfio(state: HostState) -> bool:
    """Return whether the next boot loads vfio-pci.

    No device asks for vfio-pci by itself, so its ids= do nothing until something loads it.
    """
    options = ("modules_load", "rd.modules_load", "rd.driver.pre")
    entries = [each for option in options for each in kernel_option(next_cmdline(state), option)]
    for file in state.boot_files:
        if _MODULE_LIST.fullmatch(file.path):
            entries += file.lines
        elif file.path.startswith("/etc/dracut."):
            entries += [VFIO for line in file.lines if _FORCED.match(line)]
        elif "/modprobe.d/" in file.path and any(map(_PULLED_IN.match, file.lines)):
            return True
    return state.vfio_is_builtin or any(map(_MODULE.match, entries))


def _has_address(line: str) -> bool:
    """Return whether a line holds a PCI address.

    An id beside an address only guards that address. It does not bind other cards with that id.
    """
    return bool(re.search(r"\w\w:\w\w\.[0-7]", line))
