"""The emulated machine: its IOMMU, its cards and where they show up."""

import os
from dataclasses import dataclass
from pathlib import Path

from lab.guest.disk import MAC


@dataclass(frozen=True)
class Card:
    display: str
    audio: str


DISPLAY_ID, DISPLAY_DRIVER = "1234:1111", "bochs-drm"
AUDIO_ID, AUDIO_DRIVER = "8086:293e", "snd_hda_intel"

CARD = Card(display="0000:01:00.0", audio="0000:01:00.1")
TWIN = Card(display="0000:02:00.0", audio="0000:02:00.1")
# These two sit behind one conventional PCI bridge, so they share an IOMMU group.
CROWDED_DISPLAY, CROWDED_NIC = "0000:03:01.0", "0000:03:02.0"

# Hot-plugged on request: no bridge window can hold its third BAR.
OVERSIZED_ADDRESS, OVERSIZED_ID = "0000:04:00.0", "1b36:0005"
OVERSIZED_DEVICE = {"driver": "pci-testdev", "id": "oversized", "bus": "spare", "membar": 1 << 40}

# Few features on purpose: emulating wide vector units is slower than doing without.
PLAIN_CPU = "Nehalem"
# QEMU emulates AMD's virtualization extensions, which gives the guest a KVM of its own.
# A nested VM is then emulated once, not twice.
# From version 8.2 it also hashes and encrypts in its own code, far faster than the guest can.
VIRTUALIZING_CPU = (
    "Opteron_G3,+ssse3,+sse4.1,+sse4.2,+svm,+npt,+vgif,+aes,+pclmulqdq,+xsave,+avx,+sha-ni"
)


def has_kvm() -> bool:
    """Some virtual machines have a /dev/kvm that their processor cannot back."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return bool(flags & {"vmx", "svm"}) and os.access("/dev/kvm", os.R_OK | os.W_OK)


def qemu_arguments(disk: Path, supplies: Path, ssh_port: int, emulated_cpu: str) -> list[str]:
    devices = [
        "intel-iommu,intremap=on,caching-mode=on",
        "virtio-blk-pci,drive=root,addr=2,bootindex=0",
        "virtio-blk-pci,drive=supplies,addr=3",
        f"virtio-net-pci,netdev=net,addr=4,mac={MAC},romfile=",
        "virtio-rng-pci,addr=5",
        *_card(1),
        *_card(2),
        "pcie-pci-bridge,id=crowded,addr=13",
        "secondary-vga,bus=crowded,addr=1",
        "e1000,bus=crowded,addr=2,romfile=,netdev=unplugged,mac=52:54:00:12:34:99",
        "pcie-root-port,id=spare,chassis=4,addr=14",
    ]
    processor = (
        ["-accel", "kvm", "-cpu", "host"]
        if has_kvm()
        else ["-accel", "tcg,thread=multi,tb-size=2000", "-cpu", emulated_cpu]
    )
    return [
        *processor,
        *("-M", "q35,kernel-irqchip=split", "-smp", "2", "-m", "8G"),
        *("-nodefaults", "-display", "none", "-audiodev", "none,id=silence"),
        *("-drive", f"if=none,id=root,format=qcow2,cache=unsafe,file={escaped(disk)}"),
        *("-drive", f"if=none,id=supplies,format=raw,readonly=on,file={escaped(supplies)}"),
        *("-netdev", f"user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:{ssh_port}-:22"),
        *("-netdev", "user,id=unplugged,restrict=on"),
        *(word for device in devices for word in ("-device", device)),
    ]


def escaped(path: Path) -> str:
    return str(path).replace(",", ",,")


def _card(number: int) -> list[str]:
    return [
        f"pcie-root-port,id=slot{number},chassis={number},addr=1{number}",
        f"bochs-display,bus=slot{number},addr=0.0,multifunction=on,romfile=",
        f"ich9-intel-hda,id=audio{number},bus=slot{number},addr=0.1",
        f"hda-output,bus=audio{number}.0,audiodev=silence",
    ]
