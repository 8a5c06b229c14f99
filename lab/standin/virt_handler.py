"""virt-handler's device discovery, blind spots included."""

import os
import time

from lab.standin.api import Object
from lab.standin.cluster import Cluster
from lab.standin.machine import Devices, Machine
from lab.standin.objects import dig, labels_of, name_of, uid_of
from lab.standin.operators import kubevirt_configuration

HEARTBEAT = 60
KVM = "devices.kubevirt.io/kvm"
SCHEDULABLE = "kubevirt.io/schedulable"


def discover(machine: Machine, permitted: list[Object]) -> dict[str, Devices]:
    names = {
        entry["pciVendorSelector"].lower(): entry["resourceName"]
        for entry in permitted
        if not entry.get("externalResourceProvider")
    }
    found: dict[str, Devices] = {}
    for card in sorted(machine.path("/sys/bus/pci/devices").iterdir()):
        if (card / "driver").resolve().name != "vfio-pci" or not (card / "iommu_group").exists():
            continue
        pci_id = ":".join((card / part).read_text().strip()[2:] for part in ("vendor", "device"))
        if pci_id in names:
            # Two functions of one group collapse into the later one.
            found.setdefault(names[pci_id], {})[(card / "iommu_group").resolve().name] = card.name
    return found


class VirtHandler:
    def __init__(self, cluster: Cluster, machines: dict[str, Machine]) -> None:
        self.cluster, self.machines = cluster, machines
        self._pods: dict[str, str | None] = {}
        self._heartbeats: dict[str, float] = {}
        self._versions: dict[str, list[str]] = {}

    def reconcile(self, node: Object) -> None:
        cluster, name = self.cluster, name_of(node)
        if not (machine := self.machines.get(name)):
            return
        pods = cluster.ready_pods("kubevirt.io", "virt-handler")
        pod = next((uid_of(pod) for pod in pods if pod["spec"]["nodeName"] == name), None)
        if pod != self._pods.get(name):
            self._pods[name], self._heartbeats[name] = pod, 0
            for resource in list(machine.advertised):
                machine.withdraw(resource)
        if pod is None:
            return
        versions = [kubevirt["metadata"]["resourceVersion"] for kubevirt in cluster.all("KubeVirt")]
        is_due = time.monotonic() >= self._heartbeats[name]
        if is_due or versions != self._versions.get(name):
            self._rescan(machine)
            self._versions[name] = versions
        if is_due:
            self._heartbeat(node, machine)
            self._heartbeats[name] = time.monotonic() + HEARTBEAT
        cluster.again(self._heartbeats[name] - time.monotonic())

    def _heartbeat(self, node: Object, machine: Machine) -> None:
        kvm = {KVM: "1k" if os.path.lexists(machine.path("/dev/kvm")) else "0"}
        if node["status"]["allocatable"].get(KVM) != kvm[KVM]:
            self.cluster.patch(node, {"status": {"capacity": kvm, "allocatable": kvm}}, "status")
        if labels_of(node).get(SCHEDULABLE) != "true":
            self.cluster.patch(node, {"metadata": {"labels": {SCHEDULABLE: "true"}}})

    def _rescan(self, machine: Machine) -> None:
        configuration = kubevirt_configuration(self.cluster)
        found = discover(machine, dig(configuration, "permittedHostDevices.pciHostDevices", []))
        # Only whole resources start or stop. One that is already advertised goes stale.
        for resource in machine.advertised.keys() - found.keys():
            machine.withdraw(resource)
        for resource in found.keys() - machine.advertised.keys():
            machine.advertise(resource, found[resource])
