"""One PCI function, as sysfs or a listing describes it."""

import re
from dataclasses import asdict, dataclass
from typing import Any

# lspci leaves out a domain of zero, and Intel VMD makes domains of five digits.
ADDRESS = r"(?:[0-9a-f]{4,8}:)?[0-9a-f]{2}:[01][0-9a-f]\.[0-7]"
VFIO = "vfio-pci"
# Stands for a class, or half of an id, that a listing without numbers does not tell.
UNSEEN = "????"

AMD, INTEL, NVIDIA = "1002", "8086", "10de"
CLASSIC_BAR = 256 << 20
"""The most that a GPU's BAR has without Resizable BAR."""
_GPU_CLASSES = {"0300", "0302", "0380", "1200"}
_CONSOLE_VENDORS = {"1a03", "102b"}


def full_address(text: str) -> str:
    """The name that sysfs gives to an address, however it was typed."""
    typed = text.strip().lower()
    if not re.fullmatch(ADDRESS, typed):
        raise ValueError(f"{text!r} is not a PCI address such as 0000:01:00.0")
    *domain, bus, rest = typed.split(":")
    return f"{int(domain[0], 16) if domain else 0:04x}:{bus}:{rest}"


@dataclass(frozen=True, slots=True)
class Bar:
    """A memory window of a device. `start` is None where the host found no room for it."""

    index: int
    start: int | None
    size: int
    is_resizable: bool = False
    largest: int = 0
    """The most that it can be resized to."""


@dataclass(frozen=True, slots=True)
class PcieLink:
    """A function's link, as it runs now and as it could. Speeds are in GT/s."""

    width: int
    top_width: int
    speed: float
    top_speed: float


@dataclass(frozen=True, slots=True, kw_only=True)
class PciDevice:
    """One PCI function. For `can_reset` and `responds`, None means that it was not seen."""

    address: str
    pci_id: str
    pci_class: str
    name: str = ""
    driver: str | None = None
    override: str | None = None
    modules: tuple[str, ...] = ()
    variant_modules: tuple[str, ...] = ()
    group: int | None = None
    parents: tuple[str, ...] = ()
    physfn: str | None = None
    virtual_functions: int = 0
    boot_vga: bool = False
    bars: tuple[Bar, ...] = ()
    can_reset: bool | None = None
    responds: bool | None = None
    is_locked: bool = False
    power_state: str = ""
    numa_node: int | None = None
    link: PcieLink | None = None

    @property
    def vendor(self) -> str:
        return self.pci_id[:4]

    @property
    def has_id(self) -> bool:
        return UNSEEN not in self.pci_id

    @property
    def model(self) -> str:
        """The PCI id, or the name if the id is unknown. It is equal for cards of one model."""
        return self.pci_id if self.has_id else self.name

    @property
    def slot(self) -> str:
        return self.address[:-2]

    @property
    def domain(self) -> str:
        return self.address[:-8]

    @property
    def bus(self) -> int:
        return int(self.address[-7:-5], 16)

    @property
    def has_gpu_class(self) -> bool:
        return self.pci_class in _GPU_CLASSES

    @property
    def is_console(self) -> bool:
        """The display of a server's management controller."""
        return self.has_gpu_class and self.vendor in _CONSOLE_VENDORS

    @property
    def is_gpu(self) -> bool:
        is_intel_npu = (self.vendor, self.pci_class) == (INTEL, "1200") and self.bus == 0
        return self.has_gpu_class and not self.is_console and not is_intel_npu

    @property
    def is_bridge(self) -> bool:
        return self.pci_class in ("0600", "0604")

    @property
    def is_audio(self) -> bool:
        return self.pci_class == "0403"

    @property
    def may_have_drives(self) -> bool:
        """Whether it is a drive, or a controller of drives or of USB."""
        return self.pci_class.startswith(("01", "0c03"))

    @property
    def is_nvswitch(self) -> bool:
        return (self.vendor, self.pci_class) == (NVIDIA, "0680")

    @property
    def on_vfio(self) -> bool:
        """On vfio-pci, or on a variant of it such as nvgrace_gpu_vfio_pci."""
        return "vfio" in (self.driver or "")

    @property
    def on_host_driver(self) -> bool:
        """Whether its driver keeps VFIO from taking its IOMMU group."""
        return self.driver not in (None, "pci-stub") and not self.on_vfio

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        return f"{self.address} [{self.pci_id}]" + (f" ({self.name})" if self.name else "")
