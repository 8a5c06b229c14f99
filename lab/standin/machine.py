"""The node under the stand-ins: the lab guest itself, or a folder that the cluster rig laid out."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

Devices = dict[str, str]  # PCI address by IOMMU group number, or `bus:number` by USB node


def device_node(unit: str) -> str:
    return unit if unit.startswith("/dev/bus/usb/") else f"/dev/vfio/{unit}"


def resource_variable(resource: str, unit: str) -> str:
    bus = "USB" if device_node(unit) == unit else "PCI"
    return f"{bus}_RESOURCE_" + resource.upper().replace("/", "_").replace(".", "_")


def is_uuid(unit: str) -> bool:
    return "-" in unit


def id_of(card: Path) -> str:
    return ":".join((card / part).read_text().strip()[2:] for part in ("vendor", "device"))


def driver_of(card: Path) -> str | None:
    return (card / "driver").resolve().name if (card / "driver").exists() else None


def group_of(card: Path) -> str:
    return (card / "iommu_group").resolve().name


class Machine:
    def __init__(self, name: str, root: Path) -> None:
        self.name, self.root = name, root
        self.advertised: dict[str, Devices] = {}

    def path(self, path: str) -> Path:
        return self.root / path.lstrip("/")

    def card(self, address: str) -> Path:
        """For the UUID of a mediated device, its parent."""
        if is_uuid(address):
            return next(t for t in self.mdev_types() if (t / "devices" / address).exists()).parents[
                1
            ]
        return self.path(f"/sys/bus/pci/devices/{address}")

    def cards(self) -> list[Path]:
        return sorted(self.path("/sys/bus/pci/devices").iterdir())

    def mdev_types(self) -> list[Path]:
        return sorted(self.path("/sys/bus/pci/devices").glob("*/mdev_supported_types/*"))

    def bind(self, address: str, driver: str) -> None:
        raise NotImplementedError("in the lab only the product binds cards")

    def advertise(self, resource: str, devices: Devices) -> None:
        self.advertised[resource] = devices

    def withdraw(self, resource: str) -> None:
        del self.advertised[resource]

    def open_card(self, address: str) -> AbstractContextManager[Any]:
        """Hold the card as QEMU would, or raise OSError."""
        raise NotImplementedError

    def kill_card(self, address: str) -> None:
        raise NotImplementedError("a real card cannot be made to fail its reset")


class RealMachine(Machine):
    """Cards go through the real kubelet and the real VFIO."""

    def __init__(self, name: str) -> None:
        super().__init__(name, Path("/"))
        self._plugins: dict[str, Any] = {}

    def advertise(self, resource: str, devices: Devices) -> None:
        from lab.standin.device_plugin import DevicePlugin  # needs grpc, which the rig lacks

        self._plugins[resource] = DevicePlugin(resource, devices)
        self._plugins[resource].start()
        super().advertise(resource, devices)

    def withdraw(self, resource: str) -> None:
        self._plugins.pop(resource).stop()
        super().withdraw(resource)

    def open_card(self, address: str) -> AbstractContextManager[Any]:
        from lab.standin.card import open_card

        return open_card(address)


class FolderMachine(Machine):
    """Cards are files in a stand-in sysfs."""

    @contextmanager
    def open_card(self, address: str) -> Iterator[None]:
        card = self.card(address)
        if (card / "config").read_bytes()[:2] == b"\xff\xff":
            raise OSError(f"Unknown PCI header type '127' for device '{address}'")
        group = (card / "iommu_group").resolve()
        for member in () if is_uuid(address) else (group / "devices").iterdir():
            if driver_of(member) not in (None, "vfio-pci", "pci-stub", "pcieport"):
                raise OSError(f"vfio {address}: group {group.name} is not viable")
        yield

    def bind(self, address: str, driver: str) -> None:
        card, folder = self.card(address).resolve(), self.path(f"/sys/bus/pci/drivers/{driver}")
        folder.mkdir(exist_ok=True)
        (card / "driver" / address).unlink(missing_ok=True)
        (card / "driver").unlink(missing_ok=True)
        (card / "driver").symlink_to(os.path.relpath(folder.resolve(), card))
        (folder / address).symlink_to(os.path.relpath(card, folder.resolve()))
        self.path(f"/dev/vfio/{group_of(card)}").unlink(missing_ok=True)
        if driver == "vfio-pci":
            self.path(f"/dev/vfio/{group_of(card)}").touch()

    def kill_card(self, address: str) -> None:
        (self.card(address) / "config").write_bytes(b"\xff" * 256)
