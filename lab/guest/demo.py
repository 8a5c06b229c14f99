"""`make demo`: run the real deploys/site.py on the lab guest, and leave the guest up."""

import shlex
import subprocess
import sys
import time
from pathlib import Path

from lab.guest.inventory import write_inventory
from lab.guest.machine import LAB, Guest
from lab.guest.tools import say

PYINFRA = Path(sys.executable).with_name("pyinfra")

PARTS = """\
Real:       the kernel, its IOMMU and vfio-pci, GRUB, the initramfs, the reboot, SSH, sudo, apt,
            containerd, kubeadm, the kubelet, the control plane, and every step of the deploy.
Stand-ins:  the GPU is an emulated display card. Small programs in lab/standin play Calico,
            KubeVirt, CDI and the storage provisioner. They open the card through VFIO and run
            the proof's script against it, but no nested VM boots and there is no Windows.
"""

NEXT = """\
The guest is still running.
  Rerun:       make demo
  Preview:     uv run pyinfra {inventory} deploys/site.py --dry
  Diagnose:    uv run pyinfra-kubevirt doctor {inventory}
  Log in:      uv run python -m lab.guest ssh
  Stop:        uv run python -m lab.guest stop
  Start over:  uv run python -m lab.guest reset
"""


def run_demo(guest: Guest) -> int:
    started = time.monotonic()
    print(PARTS, flush=True)
    guest.up()
    inventory = write_inventory(guest)
    booted = time.monotonic()

    say(f"Running pyinfra -y {inventory} deploys/site.py")
    status = subprocess.run(
        [PYINFRA, "-y", inventory, "deploys/site.py"], cwd=LAB.parent
    ).returncode
    ended = time.monotonic()

    print(f"\n{PARTS}")
    print(
        f"{'FAILED after' if status else 'Done in'} {_minutes(ended - started)}: "
        f"{_minutes(booted - started)} to build and boot, {_minutes(ended - booted)} to deploy.\n"
    )
    print(NEXT.format(inventory=shlex.quote(str(inventory))), end="")
    return status


def _minutes(seconds: float) -> str:
    return "{} min {} s".format(*divmod(round(seconds), 60))
