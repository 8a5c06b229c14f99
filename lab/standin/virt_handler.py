"""virt-handler's device discovery, blind spots included."""

import os
import time
import uuid
from pathlib import Path

from lab.standin.api import Object
from lab.standin.cluster import Cluster
from lab.standin.domains import Domains
from lab.standin.machine import Devices, Machine, RealMachine, driver_of, group_of, id_of
from lab.standin.objects import dig, labels_of, name_of, uid_of
from lab.standin.operators import kubevirt_configuration

HEARTBEAT = 60
KVM = "devices.kubevirt.io/kvm"
TUN, VHOST_NET = "devices.kubevirt.io/tun", "devices.kubevirt.io/vhost-net"
Q35 = "machine-type.node.kubevirt.io/q35"
SCHEDULABLE = "kubevirt.io/schedulable"
CPU_MANAGER = "kubevirt.io/cpumanager"


def discover(machine: Machine, permitted: list[Object]) -> dict[str, Devices]:
    names = {
        entry["pciVendorSelector"].lower(): entry["resourceName"]
        for entry in permitted
        if not entry.get("externalResourceProvider")
    }
    found: dict[str, Devices] = {}
    for card in machine.cards():
        if (
            driver_of(card) == "vfio-pci"
            and (card / "iommu_group").exists()
            and id_of(card) in names
        ):
            # Two functions of one group collapse into the later one.
            found.setdefault(names[id_of(card)], {})[group_of(card)] = card.name
    return found


def discover_usb(machine: Machine, permitted: list[Object]) -> dict[str, Devices]:
    names = {"{vendor}:{product}".format(**e["selectors"][0]): e["resourceName"] for e in permitted}
    found: dict[str, Devices] = {}
    for file in machine.path("/sys/bus/usb/devices").glob("[0-9]*/idVendor"):
        vendor, product, bus, number = (
            file.with_name(name).read_text().strip()
            for name in ("idVendor", "idProduct", "busnum", "devnum")
        )
        if resource := names.get(f"{vendor}:{product}"):
            node = f"/dev/bus/usb/{bus:0>3}/{number:0>3}"
            found.setdefault(resource, {})[node] = f"{bus}:{number}"
    return found


def mediated(machine: Machine) -> dict[str, Devices]:
    """The mediated devices by the name of their type. Each is an IOMMU group of its own."""
    found: dict[str, Devices] = {}
    for folder in machine.mdev_types():
        for device in (folder / "devices").iterdir():
            found.setdefault(_type_name(folder), {})[device.name] = device.name
    return found


def make_mediated(machine: Machine, wanted: list[str]) -> None:
    """Fills each card with a wanted type, and deletes devices of every other."""
    for folder in machine.mdev_types():
        made, room = list((folder / "devices").iterdir()), folder / "available_instances"
        if not {folder.name, _type_name(folder)} & {*wanted}:
            for device in made:
                device.rmdir()
            room.write_text(f"{int(room.read_text()) + len(made)}\n")
            continue
        for name in (str(uuid.uuid4()) for _ in range(int(room.read_text()))):
            (folder / "devices" / name).mkdir()
            machine.path(f"/dev/vfio/{name}").touch()
        room.write_text("0\n")


def _type_name(folder: Path) -> str:
    return (folder / "name").read_text().strip().replace(" ", "_")


class VirtHandler:
    def __init__(self, cluster: Cluster, machines: dict[str, Machine]) -> None:
        self.cluster, self.machines = cluster, machines
        self._pods: dict[str, str | None] = {}
        self._heartbeats: dict[str, float] = {}
        self._offered: dict[str, set[str]] = {name: set() for name in machines}
        self._versions: dict[str, list[str]] = {}
        self._domains = Domains(cluster)

    def reconcile(self, node: Object) -> None:
        cluster, name = self.cluster, name_of(node)
        if not (machine := self.machines.get(name)):
            return
        pods = cluster.ready_pods("kubevirt.io", "virt-handler")
        pod = next((uid_of(pod) for pod in pods if pod["spec"]["nodeName"] == name), None)
        if pod != self._pods.get(name):
            self._pods[name], self._heartbeats[name] = pod, 0
            while self._offered[name]:
                machine.withdraw(self._offered[name].pop())
        if pod is None:
            return
        if isinstance(machine, RealMachine):
            self._domains.reconcile()
        versions = [kubevirt["metadata"]["resourceVersion"] for kubevirt in cluster.all("KubeVirt")]
        is_due = time.monotonic() >= self._heartbeats[name]
        if is_due or versions != self._versions.get(name):
            self._rescan(machine, labels_of(node))
            self._versions[name] = versions
        if is_due:
            self._heartbeat(node, machine)
            self._heartbeats[name] = time.monotonic() + HEARTBEAT
        cluster.again(self._heartbeats[name] - time.monotonic())

    def _heartbeat(self, node: Object, machine: Machine) -> None:
        has_kvm = os.path.lexists(machine.path("/dev/kvm"))
        devices = {KVM: "1k" if has_kvm else "0", TUN: "1k", VHOST_NET: "1k"}
        if not devices.items() <= node["status"]["allocatable"].items():
            status = {"capacity": devices, "allocatable": devices}
            self.cluster.patch(node, {"status": status}, "status")
        gates = dig(kubevirt_configuration(self.cluster), "developerConfiguration.featureGates", [])
        state = machine.path("/var/lib/kubelet/cpu_manager_state")
        pins = "CPUManager" in gates and state.exists() and '"static"' in state.read_text()
        labels = {SCHEDULABLE: "true", Q35: "true", CPU_MANAGER: str(pins).lower()}
        if not labels.items() <= labels_of(node).items():
            self.cluster.patch(node, {"metadata": {"labels": labels}})

    def _rescan(self, machine: Machine, labels: dict[str, str]) -> None:
        configuration, offered = kubevirt_configuration(self.cluster), self._offered[machine.name]
        found = discover(machine, dig(configuration, "permittedHostDevices.pciHostDevices", []))
        found |= discover_usb(machine, dig(configuration, "permittedHostDevices.usb", []))
        shares = dig(configuration, "permittedHostDevices.mediatedDevices", [])
        external = [each for each in shares if each.get("externalResourceProvider")]
        settings = dig(configuration, "mediatedDevicesConfiguration", {})
        for_node = [
            name
            for entry in settings.get("nodeMediatedDeviceTypes", [])
            if entry["nodeSelector"].items() <= labels.items()
            for name in entry["mediatedDeviceTypes"]
        ]
        if not external and settings.get("enabled", True):
            make_mediated(machine, for_node or settings.get("mediatedDeviceTypes", []))
        for entry in (each for each in shares if each not in external):
            if devices := mediated(machine).get(entry["mdevNameSelector"].replace(" ", "_")):
                found[entry["resourceName"]] = devices
        # Only whole resources start or stop. One that is already advertised goes stale.
        for resource in offered - found.keys():
            machine.withdraw(resource)
        for resource in found.keys() - offered:
            machine.advertise(resource, found[resource])
        self._offered[machine.name] = set(found)
