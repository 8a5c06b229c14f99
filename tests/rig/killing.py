"""Kills a run after each of its changes in turn, until one run gets through."""

import json
import re

from pyinfra_kubevirt.host import paths
from tests.rig.expect import succeeded

NAMED = """ConfigMap DaemonSet DataVolume Deployment KubeVirt Namespace Service StorageClass
VirtualMachine VirtualMachineInstance"""
COUNTED = ("PersistentVolume", "PersistentVolumeClaim", "Secret")


def host_state(host):
    names = {f"/{path.relative_to(host.root)}" for path in host.contents()}
    record = json.loads(host.path(paths.RECORD).read_text())
    return (
        {
            name
            for name in names
            if not name.startswith(("/opt/local-path", "/var/lib/apt", "/var/log"))
        },
        {path: entry["origin"] for path, entry in record["files"].items()},
        [record[key] for key in ("functions", "packages", "enabled_before", "swap")],
        record["cluster"] and (record["cluster"]["origin"], len(record["cluster"]["authorities"])),
        (host.bound_by(), host.reboots),
    )


def cluster_state(rig):
    named = {
        (
            kind,
            each["metadata"].get("namespace"),
            each["metadata"]["name"],
            each.get("status", {}).get("phase"),
        )
        for kind in NAMED.split()
        for each in rig.api.list(kind)
    }
    return named, {kind: len(rig.api.list(kind)) for kind in COUNTED}


def assert_cut_short(changes, undisturbed):
    """On a busy machine a run can slip one change further before the kill lands."""
    assert len(changes) >= 0.8 * undisturbed.count("] Now: ") > 3


def killed(rig, deploy, **data):
    return killed_at_each_change(
        lambda: rig.start("pyinfra", "-y", rig.inventory(**data), deploy),
        lambda: rig.pyinfra(deploy, **data),
    )


def killed_at_each_change(start, finish_run):
    """`start` begins a run. Each dies as it begins a change that no earlier run had reached.

    So the next run makes that change, and dies before the one after. Returns those changes.
    """
    cut_short = []
    while len(cut_short) < 80:
        run, seen, operation = start(), [], ""
        for line in run.stdout:
            seen.append(line)
            operation = line.partition("Starting operation: ")[2].strip() or operation
            change = line.strip() if re.search(r"\] +Now: ", line) else ""
            if change and (operation, change) not in cut_short:
                run.kill()
                run.communicate()
                cut_short.append((operation, change))
                break
        else:
            assert run.wait() == 0, "".join(seen)
            assert "Now: " not in succeeded(finish_run())
            return cut_short
    raise AssertionError(f"it does not converge: {cut_short}")
