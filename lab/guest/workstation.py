"""The lab guest as a workstation: two NUMA nodes, NVMe drives, USB devices and a wired LAN."""

from pathlib import Path

from lab.guest.hardware import Card, escaped
from lab.guest.machine import Guest

# This card is on the second NUMA node.
FAR_CARD = Card(display="0000:81:00.0", audio="0000:81:00.1")
FAR_CPUS = {2, 3}
# Two drives of one model.
SPARE_DRIVE, HOST_DRIVE, DRIVE_ID = "0000:05:00.0", "0000:06:00.0", "1b36:0010"
ROOT_DRIVE, UPLINK_CARD, UPLINK = "0000:00:02.0", "0000:00:04.0", "enp0s4"
TABLET_ID, STICK_ID = "0627:0001", "46f4:0001"
TABLET = {"driver": "usb-tablet", "id": "tablet", "bus": "xhci.0"}
# One wire joins this interface to the router that inside/router.sh runs.
WIRE, LAN_PREFIX, VLAN, VLAN_PREFIX = "enp0s8", "198.51.100.", 20, "203.0.113."
_ROUTER_MAC = "52:54:00:12:34:59"
_DRIVES = ("spare-drive", "host-drive", "stick")


class Workstation(Guest):
    def __init__(self) -> None:
        super().__init__()
        self.emulated_cpu += ",+pdpe1gb"
        self.units += ("lab-router.service",)

    def reset(self) -> None:
        super().reset()
        for name in _DRIVES:
            (self.folder / f"{name}.raw").unlink(missing_ok=True)

    def run_qemu(self, *arguments: str | Path) -> None:
        super().run_qemu(*arguments, *_qemu_arguments(self.folder))

    def add_wire(self) -> None:
        """Have the guest take an address from the router by DHCP."""
        netplan = f"network: {{version: 2, ethernets: {{{WIRE}: {{dhcp4: true}}}}}}\n"
        path = "/etc/netplan/60-wire.yaml"
        self.sudo(f"[ -e {path} ] || {{ umask 077; cat >{path}; netplan apply; }}", stdin=netplan)
        self.wait_until("a lease", lambda: LAN_PREFIX in self.ssh("ip -4 address").stdout)


def _qemu_arguments(folder: Path) -> list[str]:
    for name in _DRIVES:
        with (folder / f"{name}.raw").open("ab") as drive:
            drive.truncate(64 << 20)
    options = {
        "-smp": ["4,sockets=2"],
        "-object": [f"memory-backend-ram,id=memory{n},size=4G" for n in (0, 1)],
        "-numa": [f"node,nodeid={n},cpus={2 * n}-{2 * n + 1},memdev=memory{n}" for n in (0, 1)],
        "-drive": [f"if=none,id={n},format=raw,file={escaped(folder / n)}.raw" for n in _DRIVES],
        "-netdev": [f"hubport,id={end},hubid=1" for end in ("wire", "router")],
        "-device": [
            "pxb-pcie,id=far,bus_nr=128,numa_node=1,bus=pcie.0,addr=17",
            "pcie-root-port,id=far-slot,bus=far,chassis=7",
            "bochs-display,bus=far-slot,addr=0.0,multifunction=on,romfile=",
            "ich9-intel-hda,id=far-audio,bus=far-slot,addr=0.1",
            "hda-output,bus=far-audio.0,audiodev=silence",
            "pcie-root-port,id=m2-0,bus=pcie.0,chassis=5,addr=15",
            "nvme,bus=m2-0,drive=spare-drive,serial=spare",
            "pcie-root-port,id=m2-1,bus=pcie.0,chassis=6,addr=16",
            "nvme,bus=m2-1,drive=host-drive,serial=host",
            "qemu-xhci,id=xhci,bus=pcie.0,addr=7",
            ",".join(f"{key}={value}" for key, value in TABLET.items()),
            "usb-storage,bus=xhci.0,drive=stick",
            "virtio-net-pci,netdev=wire,bus=pcie.0,addr=8,mac=52:54:00:12:34:58,romfile=",
            f"virtio-net-pci,netdev=router,bus=pcie.0,addr=9,mac={_ROUTER_MAC},romfile=",
        ],
    }
    return [word for flag, values in options.items() for each in values for word in (flag, each)]
