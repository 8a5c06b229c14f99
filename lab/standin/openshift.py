"""The Machine Config Operator, and the operator of OpenShift Virtualization."""

import hashlib
import json
import re
import time
import uuid
from urllib.parse import unquote

from lab.standin.api import Object
from lab.standin.cluster import Cluster
from lab.standin.machine import Machine, id_of
from lab.standin.objects import condition, definition, dig, labels_of, name_of, new, uid_of

ROLE = "machineconfiguration.openshift.io/role"
# For this long a pool goes on saying that it is updated, and then as long again it reboots.
LAG_SECONDS = 1.0


def machine_pools() -> list[Object]:
    """What makes a cluster look like OpenShift. Every node is in the pool `worker`."""
    spec = {
        "machineConfigSelector": {"matchLabels": {ROLE: "worker"}},
        "nodeSelector": {"matchLabels": {"kubernetes.io/os": "linux"}},
    }
    return [
        definition("MachineConfig", scope="Cluster"),
        definition("MachineConfigPool", scope="Cluster"),
        definition("Route", status=False),
        new("MachineConfigPool", "worker", spec=spec),
    ]


class MachineConfigOperator:
    def __init__(self, cluster: Cluster, machines: dict[str, Machine]) -> None:
        self.cluster, self.machines = cluster, machines
        self._noticed: dict[str, float] = {}
        self._evicted: dict[str, set[str]] = {}

    def reconcile(self, pool: Object) -> None:
        cluster, nodes = self.cluster, self.cluster.all("Node")
        configs = [
            c for c in cluster.all("MachineConfig") if labels_of(c).get(ROLE) == name_of(pool)
        ]
        rendered = _rendered(configs)
        current = {"name": name_of(rendered), "source": [{"name": name_of(c)} for c in configs]}
        running = dig(pool, "status.configuration")
        age = time.monotonic() - self._noticed.setdefault(name_of(rendered), time.monotonic())
        if running not in (None, current) and age < 2 * LAG_SECONDS:
            cluster.again(0.2)
            if age < LAG_SECONDS:
                return
        if dig(pool, "spec.configuration") != current:
            cluster.api.apply(rendered)
            pool = cluster.patch(pool, {"spec": {"configuration": current}})
        is_due = running is None or age >= 2 * LAG_SECONDS
        if running not in (None, current) and not self._drain(name_of(rendered)):
            is_due = False
        is_degraded = running != current and is_due and cluster.faults.pool_degrades
        if running != current and is_due and not is_degraded:
            for node in nodes if running else ():
                self._reboot(node, rendered)
            running = current
        done = len(nodes) * (running == current)
        status = {
            "configuration": running,
            "observedGeneration": pool["metadata"]["generation"],
            "machineCount": len(nodes),
            "updatedMachineCount": done,
            "readyMachineCount": done,
            "conditions": [
                condition("Updated", bool(done)),
                condition("NodeDegraded", is_degraded, message="unexpected on-disk state"),
            ],
        }
        cluster.set_status(pool, status)

    def _drain(self, config: str) -> bool:
        """Each guest that ran at first shuts down cleanly, as if evicted. True once all have."""
        instances = self.cluster.all("VirtualMachineInstance")
        doomed = self._evicted.setdefault(config, set(map(uid_of, instances)))
        left = [vmi for vmi in instances if uid_of(vmi) in doomed]
        for vmi in left:
            self.cluster.delete(vmi)
        return not left

    def _reboot(self, node: Object, rendered: Object) -> None:
        machine, boot_id = self.machines[name_of(node)], str(uuid.uuid4())
        listed = dig(rendered, "spec.config.storage.files", [])
        files = {f["path"]: unquote(f["contents"]["source"].partition(",")[2]) for f in listed}
        for path, text in files.items():
            machine.path(path).parent.mkdir(exist_ok=True)
            machine.path(path).write_text(text)
        # The ids do nothing unless another file loads the module, and only in lower case.
        loads = any("modules-load.d" in path and "vfio-pci" in text for path, text in files.items())
        ids = ",".join(re.findall(r"options vfio-pci ids=(\S+)", "".join(files.values()))).split(
            ","
        )
        for card in machine.cards():
            if loads and id_of(card) in ids:
                machine.bind(card.name, "vfio-pci")
        machine.path("/proc/sys/kernel/random/boot_id").write_text(f"{boot_id}\n")
        self.cluster.patch(node, {"status": {"nodeInfo": {"bootID": boot_id}}}, "status")


def _rendered(configs: list[Object]) -> Object:
    def joined(path: str) -> list[object]:
        return [item for config in configs for item in dig(config, f"spec.{path}", [])]

    ignition = {
        "storage": {"files": joined("config.storage.files")},
        "systemd": {"units": joined("config.systemd.units")},
    }
    spec = {"config": ignition, "kernelArguments": joined("kernelArguments")}
    digest = hashlib.sha256(json.dumps(spec).encode()).hexdigest()[:16]
    return dict(new("MachineConfig", f"rendered-worker-{digest}", spec=spec))


def pass_on(cluster: Cluster, hyperconverged: Object) -> None:
    """It owns the KubeVirt CR, and undoes whatever else is written there."""
    text = json.dumps(dig(hyperconverged, "spec.permittedHostDevices"))
    permitted = json.loads(text.replace("pciDeviceSelector", "pciVendorSelector"))
    wanted: Object = {"developerConfiguration": {"featureGates": ["HostDevices"]}}
    wanted |= {"permittedHostDevices": permitted} if permitted else {}
    for kubevirt in cluster.all("KubeVirt"):
        if dig(kubevirt, "spec.configuration") != wanted:
            cluster.patch(kubevirt, [{"op": "add", "path": "/spec/configuration", "value": wanted}])
