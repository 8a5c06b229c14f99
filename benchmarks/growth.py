"""How the controller's costs grow with the number of hosts, and with the size of an image."""

import subprocess
from collections.abc import Iterator
from functools import partial

from benchmarks.timing import Cost, Row, cost_of, say
from lab.rig import Card, Rig, make_qcow2
from tests.rig import remote

FEW, MANY = 3, 30
IMAGE_MIB = 1024


def host_rows() -> Iterator[Row]:
    (few, few_requests), (many, many_requests) = _rerun_on(FEW), _rerun_on(MANY)
    most = MANY / FEW
    for name, small, large, unit in (
        ("CPU", few.cpu_seconds, many.cpu_seconds, "s"),
        ("memory", few.megabytes, many.megabytes, "MB"),
    ):
        result = f"{small:.1f} {unit}, then {large:.1f} {unit}"
        yield Row(
            f"{FEW} hosts, then {MANY}: {name}", result, "at most linear", large <= most * small
        )
    result = f"{few_requests}, then {many_requests}"
    yield Row("  API requests", result, "no growth", many_requests <= few_requests)


def _rerun_on(count: int) -> tuple[Cost, int]:
    """Site with SSH to every node of a cluster that exists, each node with a card."""
    say(f"{count} hosts")
    with Rig({f"gpu{number}": [Card()] for number in range(count)}) as rig:
        inventory = rig.inventory(
            platform="existing", kubeconfig=str(rig.server.kubeconfig), wait_timeout=600
        )
        site = partial(rig.start, "pyinfra", "-y", inventory, "deploys/site.py")
        cost_of(site)
        before = len(rig.requests())
        return cost_of(site), len(rig.requests()) - before


def memory_rows() -> Iterator[Row]:
    say("a large image, streamed from the controller")
    with Rig() as rig:
        sparse, raw = make_qcow2(rig.folder / "sparse", size_mib=IMAGE_MIB), rig.folder / "disk.raw"
        subprocess.run(["qemu-img", "convert", "-O", "raw", sparse, raw], check=True)
        data = {"expected_gpu_pci_id": Card().pci_id, "windows_vm_image_local_path": str(raw)}
        inventory = remote.inventory(rig, **data)
        peak = cost_of(partial(rig.start, "pyinfra", "-y", inventory, "deploys/site.py")).megabytes
    yield Row(f"Memory, streaming {IMAGE_MIB} MiB", f"{peak:.0f} MB", "under 250 MB", peak < 250)
