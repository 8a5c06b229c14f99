"""NVIDIA's sandbox device plugin and its DRA driver, once `installed` has been applied."""

from lab.standin.api import Object
from lab.standin.cluster import Cluster
from lab.standin.machine import Devices, Machine, driver_of, group_of, id_of
from lab.standin.objects import container, dig, name_of, namespace_of, new, uid_of, workload
from lab.standin.virt_handler import mediated

PLUGIN, DRA = "nvidia-sandbox-device-plugin", "nvidia-dra-driver"
DRIVER = "gpu.nvidia.com"
# An id that is missing from the plugin's own table is its name.
NAMES = {"1eb8": "TU104GL_TESLA_T4", "26b9": "AD102GL_L40S", "2204": "GA102_GEFORCE_RTX_3090"}


def installed(name: str) -> Object:
    main = container(name, f"example.com/{name}:1")
    return dict(workload("DaemonSet", name, "default", {"app": name}, main))


class Nvidia:
    def __init__(self, cluster: Cluster, machines: dict[str, Machine]) -> None:
        self.cluster, self.machines = cluster, machines
        self._started: set[str] = set()

    def reconcile(self, node: Object) -> None:
        """Each looks at the host once, when its pod starts."""
        for program, start in ((PLUGIN, self._advertise), (DRA, self._publish)):
            for pod in self.cluster.ready_pods("app", program):
                if pod["spec"]["nodeName"] == name_of(node) and uid_of(pod) not in self._started:
                    start(self.machines[name_of(node)])
                    self._started.add(uid_of(pod))
                    self.cluster.wake()

    def _advertise(self, machine: Machine) -> None:
        found: dict[str, Devices] = mediated(machine)
        for card in machine.cards():
            vendor, device = id_of(card).split(":")
            if vendor == "10de" and driver_of(card) == "vfio-pci":
                found.setdefault(NAMES.get(device, device), {})[group_of(card)] = card.name
        for name, devices in found.items():
            machine.advertise(f"nvidia.com/{name}", devices)

    def _publish(self, machine: Machine) -> None:
        devices = []
        for card in (each for each in machine.cards() if id_of(each).startswith("10de")):
            facts = {
                "type": "vfio",
                "vendorID": "0x10de",
                "deviceID": f"0x{id_of(card)[5:]}",
                "resource.kubernetes.io/pciBusID": card.name,
            }
            attributes = {key: {"string": value} for key, value in facts.items()}
            devices.append({"name": f"gpu-vfio-{len(devices)}", "attributes": attributes})
        pool = {"name": machine.name, "generation": 1, "resourceSliceCount": 1}
        spec = {"driver": DRIVER, "nodeName": machine.name, "pool": pool, "devices": devices}
        self.cluster.api.apply(new("ResourceSlice", machine.name, spec=spec))


def claimed(cluster: Cluster, pod: Object) -> list[str]:
    """The cards that the real scheduler chose. libvirt can use none without the API device."""
    addresses = []
    for made in dig(pod, "status.resourceClaimStatuses", []):
        claim = cluster.api.get("ResourceClaim", made["resourceClaimName"], namespace_of(pod))
        allocation = claim["status"]["allocation"]["devices"]
        settings = allocation.get("config", [])
        if any(dig(each, "opaque.parameters.iommu.enableAPIDevice") for each in settings):
            for result in allocation["results"]:
                listed = cluster.api.get("ResourceSlice", result["pool"])["spec"]["devices"]
                device = next(each for each in listed if each["name"] == result["device"])
                addresses.append(device["attributes"]["resource.kubernetes.io/pciBusID"]["string"])
    return addresses
