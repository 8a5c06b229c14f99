"""virt-operator and cdi-operator: nothing but the operator exists until its resource does."""

import base64

from lab.standin.api import Object
from lab.standin.cluster import Cluster
from lab.standin.objects import (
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
        self._applied: set[tuple[str, str]] = set()

    def parts(self, version: str) -> list[Object]:
        raise NotImplementedError

    def status(self, resource: Object, version: str, ready: bool) -> Object:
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
        if (uid_of(resource), version) not in self._applied:
            for part in parts:
                cluster.api.apply(part)
            self._applied.add((uid_of(resource), version))
        ready = all(self._is_ready(part) for part in parts)
        # Once available, always available: later trouble only shows in the other conditions.
        available = ready or holds(resource, "Available")
        reason = "AllComponentsReady" if ready else "DeploymentInProgress"
        conditions = [
            condition("Available", available, reason),
            condition("Progressing", not ready, reason),
            condition("Degraded", available and not ready, reason),
        ]
        status = {"phase": "Deployed" if available else "Deploying", "conditions": conditions}
        status |= {"operatorVersion": version, **self.status(resource, version, ready)}
        cluster.set_status(resource, status)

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

    def parts(self, version: str) -> list[Object]:
        def part(kind: str, name: str) -> Object:
            main = container(name, f"quay.io/kubevirt/{name}:{version}")
            pod = {"tolerations": [{"operator": "Exists"}]}
            return dict(workload(kind, name, "kubevirt", {"kubevirt.io": name}, main, **pod))

        checked = {
            "VirtualMachine": "CREATE UPDATE",
            "VirtualMachineInstance": "CREATE",
            "KubeVirt": "CREATE UPDATE DELETE",
        }
        return [
            definition("VirtualMachine", "vm", "vms"),
            definition("VirtualMachineInstance", "vmi", "vmis", status=False),
            part("Deployment", "virt-api"),
            part("DaemonSet", "virt-handler"),
            service("virt-api", "kubevirt", {"kubevirt.io": "virt-api"}),
            api_service("subresources.kubevirt.io/v1", "virt-api", "kubevirt"),
            webhook("virt-api-validator", "virt-api", "kubevirt", checked, self.ca_bundle),
        ]

    def status(self, resource: Object, version: str, ready: bool) -> Object:
        # The version is written before the parts are ready, the generation only after.
        seen = dig(resource, "metadata.generation" if ready else "status.observedGeneration")
        status = {"observedKubeVirtVersion": version, "targetKubeVirtVersion": version}
        return {**status, **({"observedGeneration": seen} if seen else {})}


class CdiOperator(Operator):
    label = ("name", "cdi-operator")
    finalizer = "operator.cdi.kubevirt.io"

    def parts(self, version: str) -> list[Object]:
        name, labels = "cdi-uploadproxy", {"cdi.kubevirt.io": "cdi-uploadproxy"}
        main = container(name, f"quay.io/kubevirt/{name}:{version}")
        checked = {"DataVolume": "CREATE UPDATE"}
        return [
            definition("DataVolume", "dv", "dvs"),
            definition("StorageProfile", scope="Cluster"),
            new(
                "ConfigMap", f"{name}-signer-bundle", "cdi", data={"ca-bundle.crt": self.authority}
            ),
            workload("Deployment", name, "cdi", labels, main),
            service(name, "cdi", labels),
            service("cdi-api", "cdi", labels),
            api_service("upload.cdi.kubevirt.io/v1beta1", "cdi-api", "cdi"),
            webhook("cdi-api-datavolume-validate", "cdi-api", "cdi", checked, self.ca_bundle),
        ]

    def status(self, resource: Object, version: str, ready: bool) -> Object:
        seen = version if ready else dig(resource, "status.observedVersion")
        return {"targetVersion": version, **({"observedVersion": seen} if seen else {})}


def kubevirt_configuration(cluster: Cluster) -> Object:
    resources = cluster.all("KubeVirt")
    return dict(dig(resources[0], "spec.configuration", {})) if resources else {}
