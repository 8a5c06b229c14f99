"""The real lab's guest: the same Debian host, with upstream's images and a KVM of its own."""

import json
from pathlib import Path

from lab.guest import hardware
from lab.guest.machine import LAB, Guest
from lab.guest.tools import run
from lab.guest.workstation import Workstation
from lab.real.beside.network import second_card
from lab.real.linux_image import linux_image
from lab.real.supplies import real_supplies_disk


class RealGuest(Guest):
    emulated_cpu = hardware.VIRTUALIZING_CPU
    module = "lab.real"
    code = (LAB / "guest" / "inside", LAB / "real" / "inside")
    units = ("lab-slow-pods.path", "lab-hand-over.service")

    def __init__(self) -> None:
        super().__init__("real-guest")

    def supplies(self) -> Path:
        return real_supplies_disk()

    def vm_image(self) -> Path:
        return linux_image()

    def run_qemu(self, *arguments: str | Path) -> None:
        if hardware.has_kvm():
            super().run_qemu(*arguments)
            return
        with second_card(self.folder) as (card, inherited):
            run("qemu-system-x86_64", *arguments, *card, pass_fds=inherited)

    def has_kvm(self) -> bool:
        """False where this machine has KVM and does not let its guests use it too."""
        return self.ssh("test -c /dev/kvm").returncode == 0

    def forward_node_ports(self) -> list[int]:
        """Make each VM's NodePort answer on this machine's loopback, under the same number."""
        listed = self.ssh("kubectl get services -n vms -o json").stdout or '{"items": []}'
        services = json.loads(listed)["items"]
        ports = [p["nodePort"] for s in services for p in s["spec"]["ports"] if "nodePort" in p]
        for port in ports:
            for command in (
                f"remove net tcp:127.0.0.1:{port}",
                f"add net tcp:127.0.0.1:{port}-:{port}",
            ):
                self.monitor("human-monitor-command", **{"command-line": f"hostfwd_{command}"})
        return ports


class RealWorkstation(Workstation, RealGuest):
    """The real lab's guest, with the workstation's hardware."""
