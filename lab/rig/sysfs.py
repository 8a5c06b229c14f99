"""A stand-in sysfs, laid out like the kernel's, with relative links so it reads from anywhere."""

import itertools
import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from lab.standin.guest import without_largest_bar

ROOT_BUS = "sys/devices/pci0000:00"
NO_REGION = f"0x{0:016x} 0x{0:016x} 0x{0:016x}\n"


@dataclass(frozen=True)
class Card:
    address: str = "0000:01:00.0"
    pci_id: str = "10de:1eb8"
    audio_id: str | None = None
    driver: str | None = "vfio-pci"
    group: int | None = None  # by default one of its own
    boot_vga: bool = False


def link(path: Path, target: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


class Sysfs:
    def __init__(self, root: Path) -> None:
        self.root, self.sys = root, root / "sys"
        self._usb_numbers = itertools.count(2)
        bus = root / ROOT_BUS
        self._add(bus / "0000:00:00.0", "8086:3e30", 0x060000, 0, None)
        self._add(disk := bus / "0000:00:17.0", "8086:a352", 0x010601, 1, "ahci")
        self._add(network := bus / "0000:00:1f.6", "8086:15bb", 0x020000, 2, "e1000e")
        for owner, folder, listing in (
            (disk, "ata1/host0/target0:0:0/0:0:0:0/block/sda", "class/block"),
            (network, "net/eno1", "class/net"),
            (self.sys / "devices/virtual", "iommu/dmar0", "class/iommu"),
        ):
            (device := owner / folder).mkdir(parents=True)
            link(device / "device", device.parent.parent)
            link(self.sys / listing / device.name, device)
        number = root.stat().st_dev  # so that the root filesystem is seen to be on this disk
        (self.sys / "class/block/sda/dev").write_text(f"{os.major(number)}:{os.minor(number)}\n")
        link(self.sys / "block/sda", (self.sys / "class/block/sda").resolve())
        for module in ("kvm", "kvm_intel", "vfio", "vfio_pci", "vfio_iommu_type1"):
            (self.sys / "module" / module).mkdir(parents=True, exist_ok=True)

    def device(self, address: str) -> Path:
        return (self.sys / "bus/pci/devices" / address).resolve(strict=True)

    def add_card(self, card: Card) -> None:
        """Put the card behind a root port of its own."""
        bus = int(card.address.split(":")[1], 16)
        port = self.root / ROOT_BUS / f"0000:00:{1 + bus // 8 % 20:02x}.{bus % 8}"
        if not port.exists():
            self._add(port, "8086:1901", 0x060400, 300 + bus, "pcieport")
        group = 10 + bus if card.group is None else card.group
        is_vga = card.audio_id or card.boot_vga
        self._add(
            port / card.address, card.pci_id, 0x030000 if is_vga else 0x030200, group, card.driver
        )
        if is_vga:
            (port / card.address / "boot_vga").write_text(f"{card.boot_vga:d}\n")
        if card.audio_id:
            driver = card.driver if card.driver in (None, "vfio-pci") else "snd_hda_intel"
            self._add(port / f"{card.address[:-1]}1", card.audio_id, 0x040300, group, driver)

    def add_drive(self, address: str, pci_id: str, driver: str | None) -> None:
        """Put an NVMe drive behind a root port of its own."""
        bus = int(address.split(":")[1], 16)
        port = self.root / ROOT_BUS / f"0000:00:1d.{bus % 8}"
        self._add(port, "8086:1901", 0x060400, 300 + bus, "pcieport")
        self._add(port / address, pci_id, 0x010802, 10 + bus, driver)

    def plug_usb(self, port: int, usb_id: str | None, name: str = "") -> None:
        """Replace whatever is in a port. As in the kernel, each plugging gets a new number."""
        device = self.root / ROOT_BUS / f"0000:00:14.0/usb1/1-{port}"
        listed, nodes = self.sys / f"bus/usb/devices/1-{port}", self.root / "dev/bus/usb/001"
        if device.exists():
            (nodes / f"{int((device / 'devnum').read_text()):03}").unlink()
            listed.unlink()
            shutil.rmtree(device)
        if usb_id:
            number = next(self._usb_numbers)
            files = {"idVendor": usb_id[:4], "idProduct": usb_id[5:], "product": name}
            device.mkdir(parents=True)
            for file, text in {**files, "busnum": 1, "devnum": number}.items():
                (device / file).write_text(f"{text}\n")
            (udev := self.root / "run/udev/data").mkdir(parents=True, exist_ok=True)
            (udev / f"c189:{number - 1}").write_text(f"I:{time.time_ns() // 1000}\n")
            (self.root / "proc/stat").write_text("btime 0\n")
            link(listed, device)
            link(nodes / f"{number:03}", device)

    def add_bridge(self, name: str, port: str | None) -> None:
        bridge = self.sys / "devices/virtual/net" / name
        (bridge / "bridge").mkdir(parents=True)
        (bridge / "bridge/vlan_filtering").write_text("0\n")
        link(self.sys / "class/net" / name, bridge)
        if port:
            link(bridge / f"lower_{port}", (self.sys / "class/net" / port).resolve())
            (bridge / f"lower_{port}/carrier").write_text("1\n")

    def remove_card(self, address: str) -> None:
        for function in list(self.device(address).parent.glob(f"{address[:-1]}?")):
            self.rebind(function.name, None)
            group = (function / "iommu_group").resolve()
            (group / "devices" / function.name).unlink()
            if not any((group / "devices").iterdir()):
                shutil.rmtree(group)
            (self.sys / "bus/pci/devices" / function.name).unlink()
            (self.root / f"etc/driverctl.d/pci-{function.name}").unlink(missing_ok=True)
            shutil.rmtree(function)

    def rebind(self, address: str, driver: str | None) -> None:
        device = self.device(address)
        if (device / "driver").exists():
            (device / "driver" / address).unlink()
            (device / "driver").unlink()
        if driver:
            folder, module = self.sys / "bus/pci/drivers" / driver, driver.replace("-", "_")
            (self.sys / "module" / module).mkdir(parents=True, exist_ok=True)
            link(folder / address, device)
            link(folder / "module", self.sys / "module" / module)
            link(device / "driver", folder)
        (device / "driver_override").write_text(
            "vfio-pci\n" if driver == "vfio-pci" else "(null)\n"
        )
        group = (device / "iommu_group").resolve()
        node = self.root / "dev/vfio" / group.name
        node.unlink(missing_ok=True)
        if any(found.resolve().name == "vfio-pci" for found in group.glob("devices/*/driver")):
            node.symlink_to("/dev/null")

    def unassign_bar(self, address: str) -> None:
        resource = self.device(address) / "resource"
        resource.write_text(without_largest_bar(resource.read_text()))

    def _add(self, device: Path, pci_id: str, class_: int, group: int, driver: str | None) -> None:
        vendor, product = (int(half, 16) for half in pci_id.split(":"))
        config, regions = bytearray(256), [NO_REGION] * 13
        config[:4] = (product << 16 | vendor).to_bytes(4, "little")
        config[4:12] = b"\x07\x00\x10\x00\xa1" + class_.to_bytes(3, "little")
        bus = int(device.name.split(":")[1], 16)
        bars = {0: (0xA0000000 + (bus << 20) + (int(device.name[-1]) << 16), 2**14, 0x40200)}
        if class_ >> 16 == 0x03:
            bars[1] = (0x6000000000 + (bus << 30), 2**28, 0x14220C)  # 64-bit, prefetchable
        for index, (start, size, flags) in bars.items() if class_ >> 16 != 0x06 else ():
            regions[index] = f"0x{start:016x} 0x{start + size - 1:016x} 0x{flags:016x}\n"
            config[0x10 + 4 * index : 0x18 + 4 * index] = (start | flags & 0xF).to_bytes(
                8, "little"
            )
        kind = f"bc{class_ >> 16:02X}sc{class_ >> 8 & 0xFF:02X}i{class_ & 0xFF:02X}"
        files = {
            "vendor": f"0x{vendor:04x}",
            "device": f"0x{product:04x}",
            "subsystem_vendor": f"0x{vendor:04x}",
            "subsystem_device": "0x0000",
            "class": f"0x{class_:06x}",
            "revision": "0xa1",
            "numa_node": "-1",
            "reset_method": "flr bus",
            "modalias": f"pci:v{vendor:08X}d{product:08X}sv{vendor:08X}sd00000000{kind}",
            "resource": "".join(regions).strip(),
        }
        device.mkdir(parents=True)
        for name, text in files.items():
            (device / name).write_text(f"{text}\n")
        (device / "config").write_bytes(config)
        (device / "reset").touch()
        folder = self.sys / "kernel/iommu_groups" / str(group)
        link(folder / "devices" / device.name, device)
        link(device / "iommu_group", folder)
        link(self.sys / "bus/pci/devices" / device.name, device)
        self.rebind(device.name, driver)
        if driver == "vfio-pci":  # what would bind it again at the next boot
            (self.root / f"etc/driverctl.d/pci-{device.name}").write_text("vfio-pci\n")
