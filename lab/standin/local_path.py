"""The provisioners: a folder for each claim, which goes when the claim goes.

Those for NFS and hostpath make the same kind of folder as local-path: nothing is mounted.
"""

import json
import shutil

from lab.standin.api import Object
from lab.standin.cluster import Cluster
from lab.standin.machine import Machine
from lab.standin.objects import (
    annotations_of,
    condition,
    dig,
    holds,
    is_deleting,
    name_of,
    namespace_of,
    new,
    uid_of,
)

PROVISIONER = "rancher.io/local-path"
HOSTPATH, HOSTPATH_OPERATOR = "kubevirt.io.hostpath-provisioner", "hostpath-provisioner-operator"
PROVISIONED_BY = "pv.kubernetes.io/provisioned-by"
SELECTED_NODE = "volume.kubernetes.io/selected-node"


def node_of(volume: Object) -> str:
    term = volume["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"][0]
    return str(term["matchExpressions"][0]["values"][0])


class LocalPath:
    def __init__(self, cluster: Cluster, machines: dict[str, Machine]) -> None:
        self.cluster, self.machines = cluster, machines

    def provision(self, claim: Object) -> None:
        cluster, spec = self.cluster, claim["spec"]
        storage_class = cluster.get("StorageClass", spec.get("storageClassName", ""))
        node, name = annotations_of(claim).get(SELECTED_NODE), f"pvc-{uid_of(claim)}"
        if dig(storage_class, "volumeBindingMode") == "Immediate":
            node = node or next(iter(self.machines))
        provisioner = dig(storage_class, "provisioner")
        if not node or not (base := self._folder_of(provisioner)):
            return
        if spec.get("volumeName") or is_deleting(claim) or cluster.get("PersistentVolume", name):
            return
        if spec["accessModes"] != ["ReadWriteOnce"] or spec["volumeMode"] != "Filesystem":
            problem = "local-path only supports ReadWriteOnce filesystem volumes"
            cluster.event(claim, "Warning", "ProvisioningFailed", problem)
            return
        path = f"{base}/{name}_{namespace_of(claim)}_{name_of(claim)}"
        self.machines[node].path(path).mkdir(parents=True, exist_ok=True)
        on_node = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}
        holder = {"namespace": namespace_of(claim), "name": name_of(claim), "uid": uid_of(claim)}
        volume = {
            "accessModes": spec["accessModes"],
            "capacity": spec["resources"]["requests"],
            "claimRef": {"apiVersion": "v1", "kind": "PersistentVolumeClaim", **holder},
            "hostPath": {"path": path, "type": "DirectoryOrCreate"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_node]}]}},
            "persistentVolumeReclaimPolicy": storage_class["reclaimPolicy"],
            "storageClassName": name_of(storage_class),
        }
        meta = {"annotations": {PROVISIONED_BY: provisioner}}
        cluster.create(new("PersistentVolume", name, meta=meta, spec=volume))

    def reclaim(self, volume: Object) -> None:
        if (
            dig(volume, "status.phase") == "Released"
            and volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete"
            and self._folder_of(annotations_of(volume).get(PROVISIONED_BY))
        ):
            folder = self.machines[node_of(volume)].path(volume["spec"]["hostPath"]["path"])
            shutil.rmtree(folder, ignore_errors=True)
            self.cluster.delete(volume)

    def collect(self, claim: Object) -> None:
        """Do the garbage collector's work, since it takes up to 30 s to learn of a new kind."""
        for owner in dig(claim, "metadata.ownerReferences", []):
            where = owner["kind"], owner["name"], namespace_of(claim)
            if (
                owner["kind"] in ("DataVolume", "VirtualMachine")
                and not is_deleting(claim)
                and dig(self.cluster.get(*where), "metadata.uid") != owner["uid"]
                and dig(self.cluster.api.get(*where), "metadata.uid") != owner["uid"]
            ):
                unchanged = {"resourceVersion": claim["metadata"]["resourceVersion"]}
                self.cluster.api.delete(
                    claim["kind"], name_of(claim), namespace_of(claim), preconditions=unchanged
                )

    def deploy_hostpath(self, resource: Object) -> None:
        if self.cluster.ready_pods("name", HOSTPATH_OPERATOR):
            self.cluster.set_status(resource, {"conditions": [condition("Available", True)]})

    def _folder_of(self, provisioner: str | None) -> str | None:
        """None unless that provisioner runs."""
        cluster = self.cluster
        if provisioner == PROVISIONER and cluster.ready_pods("app", "local-path-provisioner"):
            config = cluster.get("ConfigMap", "local-path-config", "local-path-storage")
            return str(json.loads(config["data"]["config.json"])["nodePathMap"][0]["paths"][0])
        for resource in cluster.all("HostPathProvisioner") if provisioner == HOSTPATH else ():
            if holds(resource, "Available"):
                return f"{resource['spec']['storagePools'][0]['path']}/csi"
        for pod in (each for each in cluster.all("Pod") if holds(each, "Ready")):
            env = {e["name"]: e.get("value") for e in pod["spec"]["containers"][0].get("env", [])}
            if "NFS_PATH" in env and env["PROVISIONER_NAME"] == provisioner:
                return f"/srv/{env['NFS_SERVER']}{env['NFS_PATH']}"
        return None
