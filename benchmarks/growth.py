"""How the controller's costs grow with the number of hosts, and with the size of an image."""

import subprocess
from collections.abc import Iterator
from functools import partial
from statistics import median

from benchmarks.timing import Cost, Row, cost_of, memory_row, say
from lab.rig import Card, Rig, make_qcow2
from tests.rig import remote

COUNTS = FEW, SOME, MANY = 3, 15, 30
# Linear growth gives 1, and quadratic 2.5. The rest is room for noise.
STEEPEST = 1.75
IMAGE_MIB = 1024


def host_rows(rounds: int) -> Iterator[Row]:
    runs, requests = zip(*(_reruns_on(count, rounds) for count in COUNTS), strict=True)
    for name, field, unit in (("CPU", "cpu_seconds", "s"), ("memory", "megabytes", "MB")):
        few, some, many = (median(getattr(cost, field) for cost in costs) for costs in runs)
        # By the cost of a further host: the start-up would hide any curve.
        early, late = (some - few) / (SOME - FEW), (many - some) / (MANY - SOME)
        result = f"{few:.1f}, {some:.1f} and {many:.1f} {unit}"
        yield Row(
            f"{FEW}, {SOME} and {MANY} hosts: {name}",
            result,
            "at most linear",
            late <= STEEPEST * early,
        )
    yield Row(
        "  API requests", ", ".join(map(str, requests)), "no growth", max(requests) <= requests[0]
    )


def _reruns_on(count: int, rounds: int) -> tuple[list[Cost], int]:
    """Site with SSH to every node of a cluster that exists, each node with a card."""
    say(f"{count} hosts")
    with Rig({f"gpu{number}": [Card()] for number in range(count)}) as rig:
        inventory = rig.inventory(
            platform="existing", kubeconfig=str(rig.server.kubeconfig), wait_timeout=600
        )
        site = partial(rig.start, "pyinfra", "-y", inventory, "deploys/site.py")
        cost_of(site)
        before = len(rig.requests())
        costs = [cost_of(site) for _ in range(rounds)]
        return costs, (len(rig.requests()) - before) // rounds


def memory_rows() -> Iterator[Row]:
    say("a large image, streamed from the controller")
    with Rig() as rig:
        sparse, raw = make_qcow2(rig.folder / "sparse", size_mib=IMAGE_MIB), rig.folder / "disk.raw"
        subprocess.run(["qemu-img", "convert", "-O", "raw", sparse, raw], check=True)
        data = {"expected_gpu_pci_id": Card().pci_id, "windows_vm_image_local_path": str(raw)}
        inventory = remote.inventory(rig, **data)
        peak = cost_of(partial(rig.start, "pyinfra", "-y", inventory, "deploys/site.py")).megabytes
    yield memory_row(f"Memory, streaming {IMAGE_MIB} MiB", peak)
