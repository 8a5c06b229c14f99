"""How long the doctor takes to start, and to judge 5,000 devices."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

DOCTOR = [str(Path(sys.executable).with_name("pyinfra-kubevirt")), "doctor"]


def cpu_seconds(command: list[str]) -> float:
    """The best of five. CPU time, because it hardly depends on what else is running."""
    times = []
    for _ in range(5):
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{command} failed")
        times.append(usage.ru_utime + usage.ru_stime)
    return min(times)


def judge(folder: Path, gpus: int) -> float:
    addresses = [f"{number // 256:04x}:{number % 256:02x}:00.0" for number in range(gpus)]
    entry = "{} 3D controller [0302]: Maker GPU [10de:26b9]\n\tKernel driver in use: vfio-pci\n"
    lspci, groups = folder / "lspci.txt", folder / "groups.txt"
    lspci.write_text("".join(map(entry.format, addresses)))
    groups.write_text("".join(f"{group} {address}\n" for group, address in enumerate(addresses)))
    return cpu_seconds([*DOCTOR, f"--lspci={lspci}", f"--iommu-groups={groups}"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        print(f"import click  {cpu_seconds([sys.executable, '-c', 'import click']):.3f} s")
        for count in (1, 5000):
            print(f"{count:>4} devices  {judge(Path(name), count):.3f} s")
