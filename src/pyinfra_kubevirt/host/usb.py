"""One USB device of the host."""

from dataclasses import dataclass
from datetime import datetime

_INPUT, _STORAGE, _HUB = "03", "08", "09"


@dataclass(frozen=True, kw_only=True)
class UsbDevice:
    port: str
    """Its name in sysfs, such as `1-2.3`."""
    usb_id: str
    name: str = ""
    bus: int = 0
    number: int = 0
    """The kernel gives it a new number each time that it is plugged in."""
    plugged_at: datetime | None = None
    classes: frozenset[str] = frozenset()
    controller: str = ""
    """The PCI address of its controller."""

    @property
    def is_hub(self) -> bool:
        return _HUB in self.classes

    @property
    def is_input(self) -> bool:
        return _INPUT in self.classes

    @property
    def is_storage(self) -> bool:
        return _STORAGE in self.classes

    def __str__(self) -> str:
        return f"USB device {self.usb_id}" + (f" ({self.name})" if self.name else "")
