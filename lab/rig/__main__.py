"""The cluster rig: `demo` runs stages 03 to 08 on it, and `tools` installs what it needs.

`guest-tools` also installs what it needs to boot real guests.
"""

import argparse
import sys
import time

from lab import programs
from lab.guest.tools import LabError, install_for_the_guest, install_missing
from lab.rig import Rig, make_qcow2

STAGES = [
    f"deploys/{name}.py"
    for name in (
        "s03_storage",
        "s04_kubevirt",
        "s05_minio_cdi",
        "s06_gpu",
        "s07_windows_vm",
        "s08_validation",
    )
]
PACKAGE_OF = {
    "curl": "curl",
    "genisoimage": "genisoimage",
    "gpg": "gpg",
    "gpg-agent": "gpg-agent",
    "ip": "iproute2",
    "openssl": "openssl",
    "qemu-img": "qemu-utils",
    "restic": "restic",
    "setpriv": "util-linux",
    "wimlib-imagex": "wimtools",
}
FOR_REAL_GUESTS = {
    "/usr/share/OVMF/OVMF_CODE_4M.fd": "ovmf",
    "swtpm": "swtpm",
    "swtpm_setup": "swtpm-tools",
    "xorrisofs": "xorriso",
}
IMAGE = "/srv/images/windows.qcow2"
WHAT_IS_REAL = """\
Real:      pyinfra, SSH, etcd, the Kubernetes API server, scheduler and controller manager.
Stand-ins: the host's files and its GPU, the kubelet, KubeVirt, CDI, local-path and the guests."""


def demo() -> int:
    began = time.monotonic()
    print(f"{WHAT_IS_REAL}\n\nStarting a throwaway cluster on loopback addresses...", flush=True)
    with Rig() as rig:
        make_qcow2(rig.hosts[0].path(IMAGE))
        inventory = rig.inventory(windows_vm_image_remote_path=IMAGE)
        print(f"$ pyinfra -y inventory.py {' '.join(STAGES)}\n", flush=True)
        if status := rig.start("pyinfra", "-y", inventory, *STAGES, stdout=None).wait():
            return status
        writes = len(rig.writes())
        print("\nRunning the same command again...", flush=True)
        again = rig.run("pyinfra", "-y", inventory, *STAGES)
        if again.returncode:
            print(again.output)
            return again.returncode
        rewrites = len(rig.writes()) - writes
    print(f"API writes, from the server's audit log: {writes} at first, {rewrites} on the rerun.")
    print(f"\n{WHAT_IS_REAL}\nThe cluster has been removed. Took {time.monotonic() - began:.0f} s.")
    return 1 if rewrites else 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m lab.rig", description=__doc__)
    parser.add_argument("command", choices=["demo", "tools", "guest-tools"])
    if (command := parser.parse_args().command) == "demo":
        return demo()
    try:
        install_missing(PACKAGE_OF)
        if command == "guest-tools":
            install_for_the_guest()
            install_missing(FOR_REAL_GUESTS)
    except LabError as error:
        sys.exit(f"lab: {error}")
    programs.ensure()
    return 0


if __name__ == "__main__":
    sys.exit(main())
