"""Take a card through VFIO, as QEMU does for a guest. Numbers are from linux/vfio.h."""

import errno
import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")

SET_IOMMU = 0x3B66
GROUP_GET_STATUS = 0x3B67
GROUP_SET_CONTAINER = 0x3B68
GROUP_GET_DEVICE_FD = 0x3B6A
DEVICE_GET_REGION_INFO = 0x3B6C

TYPE1V2_IOMMU = 3
GROUP_VIABLE = 1
CONFIG_REGION = 7
GROUP_STATUS = struct.Struct("II")  # size, flags
REGION_INFO = struct.Struct("IIIIQQ")  # size, flags, index, capabilities, length, offset


@contextmanager
def open_card(address: str) -> Iterator[str]:
    """Hold the card, and give its `vendor:device` id as read through VFIO.

    Raises OSError where the kernel would not give it to a guest.
    """
    number = (PCI_DEVICES / address / "iommu_group").resolve(strict=True).name
    with ExitStack() as stack:

        def held(descriptor: int) -> int:
            stack.callback(os.close, descriptor)
            return descriptor

        container = held(os.open("/dev/vfio/vfio", os.O_RDWR))
        group = held(os.open(f"/dev/vfio/{number}", os.O_RDWR))
        _, flags = _ask(group, GROUP_GET_STATUS, GROUP_STATUS, 0)
        if not flags & GROUP_VIABLE:
            raise OSError(errno.EPERM, f"vfio {address}: group {number} is not viable")
        fcntl.ioctl(group, GROUP_SET_CONTAINER, struct.pack("i", container))
        fcntl.ioctl(container, SET_IOMMU, TYPE1V2_IOMMU)
        device = held(fcntl.ioctl(group, GROUP_GET_DEVICE_FD, bytearray(f"{address}\0".encode())))

        *_, offset = _ask(device, DEVICE_GET_REGION_INFO, REGION_INFO, 0, CONFIG_REGION, 0, 0, 0)
        vendor, model = struct.unpack("<HH", os.pread(device, 4, offset))
        if vendor == 0xFFFF:
            raise OSError(errno.ENODEV, f"vfio {address}: the card does not answer")
        yield f"{vendor:04x}:{model:04x}"


def _ask(descriptor: int, request: int, layout: struct.Struct, *fields: int) -> tuple[int, ...]:
    return layout.unpack(fcntl.ioctl(descriptor, request, layout.pack(layout.size, *fields)))
