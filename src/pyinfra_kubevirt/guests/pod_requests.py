"""What pods request of their node: any pod, a guest's launcher, and the parts of the stack."""

from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from math import ceil
from typing import Literal

from pyinfra_kubevirt.objects import Object, dig, quantity
from pyinfra_kubevirt.settings import Settings
from pyinfra_kubevirt.settings.guest_values import GIB, MIB
from pyinfra_kubevirt.settings.guests import Guest


@dataclass(frozen=True)
class Resources:
    """Memory in bytes, and CPU in thousandths of a CPU."""

    memory: int = 0
    cpu: int = 0

    @classmethod
    def of(cls, amounts: Object | None) -> "Resources":
        """Parse a container's requests or a node's allocatable resources.

        Huge pages count as memory, since stage 00 reserves just as many as the guests need.
        """
        cpu = str(dig(amounts, "cpu", default=0))
        thousandths = Decimal(cpu[:-1]) if cpu.endswith("m") else _whole_cpus(cpu) * 1000
        sizes = (
            n for key, n in (amounts or {}).items() if key.startswith(("memory", "hugepages-"))
        )
        return cls(sum(map(quantity, sizes)), ceil(thousandths))

    def __add__(self, other: "Resources") -> "Resources":
        return Resources(self.memory + other.memory, self.cpu + other.cpu)

    def __sub__(self, other: "Resources") -> "Resources":
        return Resources(self.memory - other.memory, self.cpu - other.cpu)

    def at_least(self, other: "Resources") -> "Resources":
        return Resources(max(self.memory, other.memory), max(self.cpu, other.cpu))


def _whole_cpus(text: str) -> Decimal:
    return Decimal(quantity(text)) if text[-1].isalpha() else Decimal(text)


def total(amounts: Iterable[Resources]) -> Resources:
    return sum(amounts, Resources())


def pod_requests(pod: Object) -> Resources:
    """What the scheduler counts for a pod: the most that it needs at any one time."""
    spec, sidecars, peak = pod["spec"], Resources(), Resources()
    for container in spec.get("initContainers", []):
        with_it = sidecars + _requested(container)
        peak = peak.at_least(with_it)
        if container.get("restartPolicy") == "Always":
            sidecars = with_it
    running = sidecars + total(map(_requested, spec["containers"]))
    return running.at_least(peak).at_least(_requested(spec)) + Resources.of(spec.get("overhead"))


def _requested(holder: Object) -> Resources:
    return Resources.of(dig(holder, "resources", "requests"))


# The launcher, its monitor, libvirt's two daemons and QEMU; then the I/O thread and video memory.
_FIXED_OVERHEAD = (100 + 25 + 25 + 40 + 30 + 8 + 32) * MIB
_EACH_CPU, _SWTPM, _VFIO = 8 * MIB, 53 * MIB, GIB
_CONSOLE_LOG = Resources(35_000_000, 5)
_CONTAINER_DISK = Resources(1_000_000, 1)
# A pinned guest's containers request as much as they are limited to.
_PINNED_CONSOLE_LOG = Resources(60_000_000, 15)
_PINNED_CONTAINER_DISK = Resources(40_000_000, 10)
_PINNING = 100 * MIB
_GUEST_CPUS_TO_ONE = 10


def launcher_requests(guest: Guest, kubevirt: Object | None = None) -> Resources:
    """What KubeVirt requests for a guest's pod. Its CR, if there is one, may change the ratios."""
    configuration = dig(kubevirt, "spec", "configuration", default={})
    memory = quantity(guest.memory)
    # KubeVirt rounds up to a thousand bytes before it works out the page tables.
    page_tables = -(-memory // 1000) * 1000 // 512
    overhead = page_tables + _FIXED_OVERHEAD + _EACH_CPU * guest.cpus
    # KubeVirt counts a USB device as VFIO too.
    overhead += _VFIO * bool(guest.gpus or guest.pci_devices or guest.usb_devices)
    overhead += _SWTPM * guest.has_tpm + _PINNING * guest.dedicated_cpus
    overhead = int(overhead * float(configuration.get("additionalGuestMemoryOverheadRatio") or 1))
    ratio = dig(configuration, "developerConfiguration", "cpuAllocationRatio") or _GUEST_CPUS_TO_ONE
    ratio = 1 if guest.dedicated_cpus else ratio
    containers = [Resources(memory + overhead, ceil(guest.cpus * 1000 / ratio))]
    if dig(configuration, "virtualMachineOptions", "disableSerialConsoleLog") is None:
        containers.append(_PINNED_CONSOLE_LOG if guest.dedicated_cpus else _CONSOLE_LOG)
    if guest.is_windows and guest.is_installed_from_cd:
        containers.append(_PINNED_CONTAINER_DISK if guest.dedicated_cpus else _CONTAINER_DISK)
    return total(containers)


@dataclass(frozen=True)
class Workload:
    """A part of the stack. Its pods' names begin with `name`."""

    name: str
    mebibytes: int
    cpu: int
    replicas: int = 1
    runs_on: Literal["any node", "every node", "control plane"] = "any node"

    @property
    def requests(self) -> Resources:
        return Resources(self.mebibytes * MIB * self.replicas, self.cpu * self.replicas)


# Calico's controllers, kube-proxy, local-path, NFS, MinIO and MetalLB request nothing.
_CONTROL_PLANE = (
    Workload("kube-apiserver", 0, 250, runs_on="control plane"),
    Workload("kube-controller-manager", 0, 200, runs_on="control plane"),
    Workload("kube-scheduler", 0, 100, runs_on="control plane"),
    Workload("etcd", 100, 100, runs_on="control plane"),
)
_CALICO = Workload("calico-node", 0, 250, runs_on="every node")
_COREDNS = Workload("coredns", 70, 100, replicas=2)
_KUBEVIRT_AND_CDI = (
    Workload("virt-operator", 450, 10, replicas=2, runs_on="control plane"),
    Workload("virt-api", 500, 5, runs_on="control plane"),
    Workload("virt-controller", 275, 10, replicas=2, runs_on="control plane"),
    Workload("virt-handler", 325, 10, runs_on="every node"),
    Workload("cdi-operator", 150, 100),
    Workload("cdi-apiserver", 150, 100),
    Workload("cdi-deployment", 150, 100),
    Workload("cdi-uploadproxy", 150, 100),
)
_METRICS_SERVER = Workload("metrics-server", 200, 100)
_MULTUS = Workload("kube-multus-ds", 50, 100, runs_on="every node")
_HOSTPATH = Workload("hostpath-provisioner-operator", 150, 10)


def cluster_workloads(settings: Settings) -> list[Workload]:
    """What stage 02 starts."""
    has_dns = {"addon", "addon/coredns"}.isdisjoint(settings.kubeadm_skip_phases)
    return [*_CONTROL_PLANE, _CALICO, *[_COREDNS] * has_dns]


def addon_workloads(settings: Settings) -> list[Workload]:
    """What the stages after 02 start."""
    return [
        *_KUBEVIRT_AND_CDI,
        *[_METRICS_SERVER] * settings.metrics_server,
        *[_MULTUS] * (settings.builds_cluster and settings.uses_lan),
        *[_HOSTPATH] * (settings.storage_provisioner == "hostpath"),
    ]
