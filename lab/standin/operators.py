"""virt-operator and cdi-operator: nothing but the operator exists until its resource does."""

import base64
import time

from lab.standin.admission import vm_mutator
from lab.standin.api import Object
from lab.standin.cluster import Cluster
from lab.standin.objects import (
    IDLE,
    ONLY_ON_CONTROL_PLANE,
    api_service,
    condition,
    container,
    definition,
    dig,
    holds,
    is_deleting,
    name_of,
    namespace_of,
    new,
    requesting,
    service,
    uid_of,
    webhook,
    workload,
)


class Operator:
    label: tuple[str, str]  # of the operator's pod
    finalizer: str

    def __init__(self, cluster: Cluster, authority: str) -> None:
        self.cluster, self.authority = cluster, authority
        self.ca_bundle = base64.b64encode(authority.encode()).decode()
        self._applied: dict[str, list[Object]] = {}

    def parts(self, version: str) -> list[Object]:
        raise NotImplementedError

    def status(self, resource: Object, version: str, ready: bool) -> Object:
        raise NotImplementedError

    def upkeep(self) -> bool:
        """Do what the running add-on does by itself. False while that keeps it from being ready."""
        raise NotImplementedError

    def reconcile(self, resource: Object) -> None:
        cluster = self.cluster
        if not (pods := cluster.ready_pods(*self.label)):
            return  # so deleting the operator first strands the resource on its finalizer
        version = pods[0]["spec"]["containers"][0]["image"].rpartition(":")[2]
        parts = self.parts(version)
        if is_deleting(resource):
            for part in reversed(parts):
                cluster.api.delete(part["kind"], name_of(part), namespace_of(part))
            cluster.set_finalizer(resource, self.finalizer, False)
            return
        resource = cluster.set_finalizer(resource, self.finalizer, True)
        if self._applied.get(uid_of(resource)) != parts:
            for part in parts:
                cluster.api.apply(part)
            self._applied[uid_of(resource)] = parts
        ready = self.upkeep() and all(self._is_ready(part) for part in parts)
        deployed = ready or dig(resource, "status.phase") == "Deployed"
        available = ready or (deployed and self.stays_available(resource, version))
        reason = "AllComponentsReady" if ready else "DeploymentInProgress"
        conditions = [
            condition("Available", available, reason),
            condition("Progressing", not ready, reason),
            condition("Degraded", available and not ready, reason),
        ]
        status = {"phase": "Deployed" if deployed else "Deploying", "conditions": conditions}
        status |= {"operatorVersion": version, **self.status(resource, version, ready)}
        cluster.set_status(resource, status)

    def stays_available(self, resource: Object, version: str) -> bool:
        """Whether trouble after the first deployment shows only in the other conditions."""
        return True

    def _is_ready(self, part: Object) -> bool:
        if part["kind"] == "CustomResourceDefinition":
            return self.cluster.serves(part["spec"]["names"]["kind"])
        if part["kind"] == "APIService":
            return holds(self.cluster.get("APIService", name_of(part)), "Available")
        if part["kind"] in ("Deployment", "DaemonSet"):
            (label,) = part["spec"]["selector"]["matchLabels"].items()
            wanted = len(self.cluster.all("Node")) if part["kind"] == "DaemonSet" else 1
            return len(self.cluster.ready_pods(*label)) >= wanted
        return True


class VirtOperator(Operator):
    label = ("kubevirt.io", "virt-operator")
    finalizer = "foregroundDeleteKubeVirt"

    def __init__(self, cluster: Cluster, authority: str) -> None:
        super().__init__(cluster, authority)
        self._started_with_cdi: dict[str, bool] = {}  # by the pod's uid
        self._back_at = 0.0

    def parts(self, version: str) -> list[Object]:
        def part(name: str, cpu: str, memory: str, replicas: int | None = None) -> Object:
            needs = requesting(cpu=cpu, memory=memory)
            script = f"printf {name} >/proc/self/comm; {IDLE}"
            main = container(name, f"quay.io/kubevirt/{name}:{version}", script, resources=needs)
            anywhere: Object = {"tolerations": [{"operator": "Exists"}]}
            kind, pod = (
                ("Deployment", ONLY_ON_CONTROL_PLANE) if replicas else ("DaemonSet", anywhere)
            )
            labels = {"kubevirt.io": name}
            return dict(workload(kind, name, "kubevirt", labels, main, replicas, **pod))

        checked = {
            "VirtualMachine": "CREATE UPDATE",
            "VirtualMachineInstance": "CREATE",
            "KubeVirt": "CREATE UPDATE DELETE",
        }
        return [
            definition("VirtualMachine", "vm", "vms"),
            definition("VirtualMachineInstance", "vmi", "vmis", status=False),
            part("virt-api", "5m", "500Mi", replicas=min(len(self.cluster.all("Node")), 2) or 2),
            part("virt-controller", "10m", "275Mi", replicas=2),
            part("virt-handler", "10m", "325Mi"),
            service("virt-api", "kubevirt", {"kubevirt.io": "virt-api"}),
            api_service("subresources.kubevirt.io/v1", "virt-api", "kubevirt"),
            vm_mutator(self.ca_bundle),
            webhook("virt-api-validator", "virt-api", "kubevirt", checked, self.ca_bundle),
        ]

    def upkeep(self) -> bool:
        """virt-api and virt-controller start afresh when CDI's kinds come or go."""
        cluster = self.cluster
        has_cdi = cluster.serves("DataVolume")
        for name in ("virt-api", "virt-controller"):
            for pod in cluster.ready_pods("kubevirt.io", name):
                if self._started_with_cdi.setdefault(uid_of(pod), has_cdi) != has_cdi:
                    cluster.delete(pod)
                    self._back_at = time.monotonic() + cluster.faults.kubevirt_restart_seconds
        if (left := self._back_at - time.monotonic()) > 0:
            cluster.again(left)
        return left <= 0

    def stays_available(self, resource: Object, version: str) -> bool:
        """Only through an upgrade."""
        is_new = dig(resource, "status.operatorVersion") != version
        return is_new or holds(resource, "Degraded")

    def status(self, resource: Object, version: str, ready: bool) -> Object:
        # The version is written before the parts are ready, the generation only after.
        seen = dig(resource, "metadata.generation" if ready else "status.observedGeneration")
        status = {"observedKubeVirtVersion": version, "targetKubeVirtVersion": version}
        return {**status, **({"observedGeneration": seen} if seen else {})}


class CdiOperator(Operator):
    label = ("name", "cdi-operator")
    finalizer = "operator.cdi.kubevirt.io"

    def parts(self, version: str) -> list[Object]:
        def part(name: str, image: str) -> Object:
            needs = requesting(cpu="100m", memory="150Mi")
            main = container(name, f"quay.io/kubevirt/{image}:{version}", resources=needs)
            return dict(workload("Deployment", name, "cdi", {"cdi.kubevirt.io": name}, main))

        name = "cdi-uploadproxy"
        checked = {"DataVolume": "CREATE UPDATE"}
        return [
            definition("DataVolume", "dv", "dvs"),
            definition("StorageProfile", scope="Cluster"),
            new(
                "ConfigMap", f"{name}-signer-bundle", "cdi", data={"ca-bundle.crt": self.authority}
            ),
            part("cdi-apiserver", "cdi-apiserver"),
            part("cdi-deployment", "cdi-controller"),
            part(name, name),
            service(name, "cdi", {"cdi.kubevirt.io": name}),
            service("cdi-api", "cdi", {"cdi.kubevirt.io": "cdi-apiserver"}),
            api_service("upload.cdi.kubevirt.io/v1beta1", "cdi-api", "cdi"),
            webhook("cdi-api-datavolume-validate", "cdi-api", "cdi", checked, self.ca_bundle),
        ]

    def upkeep(self) -> bool:
        """The operator takes the old version out of the CRD that it was installed with."""
        crd = self.cluster.get("CustomResourceDefinition", "cdis.cdi.kubevirt.io")
        versions = dig(crd, "spec.versions", [])
        if (kept := [each for each in versions if each["name"] != "v1alpha1"]) != versions:
            self.cluster.patch(crd, {"spec": {"versions": kept}})
        return True

    def status(self, resource: Object, version: str, ready: bool) -> Object:
        seen = version if ready else dig(resource, "status.observedVersion")
        return {"targetVersion": version, **({"observedVersion": seen} if seen else {})}


def kubevirt_configuration(cluster: Cluster) -> Object:
    resources = cluster.all("KubeVirt")
    return dict(dig(resources[0], "spec.configuration", {})) if resources else {}
