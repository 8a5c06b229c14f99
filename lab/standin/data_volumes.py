"""CDI's DataVolume controller."""

import base64
import ipaddress
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lab.standin import transfers
from lab.standin.api import Object
from lab.standin.cluster import Cluster
from lab.standin.local_path import SELECTED_NODE, node_of
from lab.standin.machine import Machine
from lab.standin.objects import (
    annotations_of,
    claims_of,
    condition,
    container,
    dig,
    has_ended,
    is_deleting,
    labels_of,
    name_of,
    namespace_of,
    new,
    owned_by,
    quantity,
    uid_of,
)

BIND_NOW = "cdi.kubevirt.io/storage.bind.immediate.requested"
POD_PHASE = "cdi.kubevirt.io/storage.pod.phase"
DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
OVERHEAD = 1.06


@dataclass
class Attempts:
    """The transfers into one claim so far."""

    busy: bool = False
    done: bool = False
    failures: int = 0
    error: Exception | None = None
    retry_at: float = 0


def size_of(claim: Object) -> int:
    return quantity(claim["spec"]["resources"]["requests"]["storage"])


def room_in(claim: Object) -> int:
    return math.ceil(size_of(claim) / OVERHEAD) // 2**20 * 2**20


def lacks_room(error: Exception) -> bool:
    return "no space left on device" in str(error).lower() or "larger than the" in str(error)


class DataVolumes:
    def __init__(
        self, cluster: Cluster, machines: dict[str, Machine], reachable: ipaddress.IPv4Network
    ) -> None:
        self.cluster, self.machines, self.reachable = cluster, machines, reachable
        self._attempts: dict[str, Attempts] = {}

    def add_profile(self, storage_class: Object) -> None:
        """CDI does not know local-path, so its profile offers no access modes."""
        name = name_of(storage_class)
        if self.cluster.serves("StorageProfile") and not self.cluster.get("StorageProfile", name):
            self.cluster.create(new("StorageProfile", name, spec={}))

    def reconcile(self, volume: Object) -> None:
        if is_deleting(volume):
            return
        claim = self.cluster.get("PersistentVolumeClaim", name_of(volume), namespace_of(volume))
        if claim and any(
            o["uid"] != uid_of(volume) for o in dig(claim, "metadata.ownerReferences", [])
        ):
            return  # its predecessor's claim has yet to go
        if not (claim := claim or self._create_claim(volume)):
            return
        bound = dig(claim, "status.phase") == "Bound"
        phase = self._fill(volume, claim) if bound else self._bind(volume, claim)
        attempts = self._attempts.get(uid_of(claim), Attempts())
        if phase == "Succeeded":
            running = condition("Running", False, "Completed")
        elif attempts.error:
            # CDI words a full disk as it does a small claim.
            too_small = "DataVolume too small to contain image"
            message = too_small if lacks_room(attempts.error) else str(attempts.error)
            running = condition("Running", False, "Error", message)
            self.cluster.event(volume, "Warning", "Error", message)
        else:
            running = condition("Running", phase.endswith(("InProgress", "Ready")))
        status = {
            "phase": phase,
            "claimName": name_of(claim),
            "progress": "100.0%" if phase == "Succeeded" else "N/A",
            "conditions": [
                condition("Bound", bound),
                condition("Ready", phase == "Succeeded"),
                running,
            ],
        }
        restarts = {"restartCount": attempts.failures} if attempts.failures else {}
        self.cluster.set_status(volume, status | restarts)

    def disk_of(self, claim: Object) -> Path:
        volume = self.cluster.api.get("PersistentVolume", claim["spec"]["volumeName"])
        return self.machines[node_of(volume)].path(volume["spec"]["hostPath"]["path"]) / "disk.img"

    def attempt(self, claim: Object, transfer: Callable[[], object]) -> Exception | None:
        """Run one transfer into the claim, and return its error."""
        attempts = self._attempts.setdefault(uid_of(claim), Attempts())
        attempts.error = self._try(transfer)
        if attempts.error:
            attempts.failures += 1
            attempts.retry_at = time.monotonic() + min(attempts.failures / 2, 10)
        else:
            attempts.done = True
        attempts.busy = False
        self.cluster.wake()
        return attempts.error

    def receive(self, claim: Object, transfer: Callable[[], object]) -> Exception | None:
        """Take an upload. A refusal goes to the sender alone, and leaves the volume as it was."""
        attempts = self._attempts.setdefault(uid_of(claim), Attempts())
        if error := self._try(transfer):
            return error
        attempts.done = True
        self.cluster.wake()
        return None

    def restart_upload_server(self, claim: Object, error: str) -> None:
        """After a failed conversion the volume awaits an upload again. Only the pod says why."""
        attempts = self._attempts.setdefault(uid_of(claim), Attempts())
        api, name, namespace = self.cluster.api, f"cdi-upload-{name_of(claim)}", namespace_of(claim)
        server = container("cdi-upload-server", "quay.io/kubevirt/cdi-uploadserver")
        if not api.get("Pod", name, namespace):
            labels = {"app": "containerized-data-importer", "cdi.kubevirt.io": server["name"]}
            spec = {
                "containers": [server],
                "volumes": [
                    {"name": "data", "persistentVolumeClaim": {"claimName": name_of(claim)}}
                ],
                "schedulerName": "nobody",  # so that no kubelet writes over its status
            }
            api.create(
                new("Pod", name, namespace, {"labels": labels, **owned_by(claim)}, spec=spec)
            )
        ended = {"exitCode": 1, "reason": "Error", "message": f"UploadServer failed: {error}\n"}
        state = {"name": server["name"], "image": server["image"], "imageID": "", "ready": True}
        state |= {"restartCount": attempts.failures + 1, "lastState": {"terminated": ended}}
        status = {"phase": "Running", "containerStatuses": [state | {"state": {"running": {}}}]}
        api.patch("Pod", name, namespace, {"status": status}, "status")
        attempts.failures += 1
        self.cluster.wake()

    def _try(self, transfer: Callable[[], object]) -> Exception | None:
        try:
            if self.cluster.faults.disk_full:
                raise OSError(
                    "Unable to process data: write /data/disk.img: no space left on device"
                )
            if problem := self.cluster.faults.import_error:
                raise transfers.TransferError(problem)
            transfer()
        except (transfers.TransferError, OSError) as error:
            return error
        return None

    def _source_claim(self, volume: Object) -> Any:
        source = dig(volume, "spec.source.pvc")
        return source and self.cluster.get(
            "PersistentVolumeClaim", source["name"], source["namespace"]
        )

    def _create_claim(self, volume: Object) -> Object | None:
        spec = dict(volume["spec"].get("pvc") or volume["spec"]["storage"])
        classes = self.cluster.all("StorageClass")
        default = [name_of(c) for c in classes if annotations_of(c).get(DEFAULT_CLASS) == "true"]
        profile = self.cluster.get(
            "StorageProfile", spec.get("storageClassName") or "".join(default[:1])
        )
        spec = {**dig(profile, "spec.claimPropertySets", [{}])[0], **spec}
        source, size = self._source_claim(volume), dig(spec, "resources.requests.storage")
        if size and "storage" in volume["spec"]:
            size = math.ceil(quantity(size) * OVERHEAD / 2**20) * 2**20
        if "pvc" in volume["spec"]["source"] and not source:
            problem = "CloneWithoutSource", "The source PVC does not exist"
        elif not spec.get("accessModes"):
            problem = "ErrClaimNotValid", "no accessMode specified in StorageProfile or DataVolume"
        elif not (size or source):
            problem = "ErrClaimNotValid", "missing storage size"
        elif source and size and quantity(size) < size_of(source):
            problem = (
                "CloneValidationFailed",
                "target resources requests storage size is smaller than the source",
            )
        else:
            spec["resources"] = {"requests": {"storage": size or size_of(source or {})}}
            meta = {
                "labels": labels_of(volume),
                "annotations": annotations_of(volume),
                **owned_by(volume),
            }
            claim = new(
                "PersistentVolumeClaim", name_of(volume), namespace_of(volume), meta, spec=spec
            )
            return self.cluster.create(claim)
        self.cluster.event(volume, "Warning", *problem)
        self.cluster.set_status(volume, {"conditions": [condition("Bound", False, *problem)]})
        return None

    def _bind(self, volume: Object, claim: Object) -> str:
        if SELECTED_NODE in annotations_of(claim):
            return "Pending"
        gates = [
            g for cdi in self.cluster.all("CDI") for g in dig(cdi, "spec.config.featureGates", [])
        ]
        if BIND_NOW not in annotations_of(volume) and "HonorWaitForFirstConsumer" in gates:
            return "WaitForFirstConsumer"
        # The importer picks a node, with no regard to where the cards are.
        wanted = dig(self.cluster.all("CDI")[0], "spec.workload.nodeSelector", {}).items()
        for node in self.cluster.all("Node"):
            if wanted <= labels_of(node).items():
                self.cluster.patch(
                    claim, {"metadata": {"annotations": {SELECTED_NODE: name_of(node)}}}
                )
                break
        return "Pending"

    def _fill(self, volume: Object, claim: Object) -> str:
        attempts = self._attempts.setdefault(uid_of(claim), Attempts())
        notes, (kind,) = annotations_of(claim), volume["spec"]["source"]
        if notes.get(POD_PHASE) == "Succeeded" or "cdi.kubevirt.io/storage.populatedFor" in notes:
            return "Succeeded"
        if attempts.done:
            self.cluster.patch(claim, {"metadata": {"annotations": {POD_PHASE: "Succeeded"}}})
            return "Succeeded"
        if isinstance(attempts.error, transfers.FatalTransferError):
            return "Failed"
        if kind == "upload":
            return "UploadReady"
        if kind == "pvc" and not attempts.busy and not self._can_clone(volume):
            return "CloneScheduled"
        if (wait := attempts.retry_at - time.monotonic()) > 0:
            self.cluster.again(wait)
        elif not attempts.busy:
            attempts.busy = True
            job = claim, lambda: self._transfer(volume, claim)
            threading.Thread(target=self.attempt, args=job, daemon=True).start()
        return "CloneInProgress" if kind == "pvc" else "ImportInProgress"

    def _can_clone(self, volume: Object) -> bool:
        if not (source := self._source_claim(volume)):
            return False
        for pod in self.cluster.all("Pod"):
            mounts = (
                namespace_of(pod) == namespace_of(source)
                and name_of(source) in claims_of(pod).values()
            )
            if mounts and not has_ended(pod):
                problem = f"pod {name_of(pod)} using PersistentVolumeClaim {name_of(source)}"
                self.cluster.event(volume, "Warning", "CloneSourceInUse", problem)
                return False
        filled_by = self.cluster.get("DataVolume", name_of(source), namespace_of(source))
        return dig(filled_by or source, "status.phase") in ("Succeeded", "Bound")

    def _transfer(self, volume: Object, claim: Object) -> None:
        ((kind, source),) = volume["spec"]["source"].items()
        disk = self.disk_of(claim)
        if kind == "blank":
            transfers.run("qemu-img", "create", "-f", "raw", disk, room_in(claim))
        elif origin := self._source_claim(volume):
            transfers.run("cp", "--sparse=always", self.disk_of(origin), disk)
        elif kind in ("http", "s3"):
            credentials = self._credentials(source.get("secretRef"), namespace_of(volume))
            chunks = transfers.download(source["url"], credentials, kind == "s3", self.reachable)
            checksum = source.get("checksum", "") if kind == "http" else ""
            transfers.store(chunks, disk, room_in(claim), checksum)
        else:
            raise transfers.TransferError(f"the stand-in cannot import from a {kind} source")

    def _credentials(self, name: str | None, namespace: str) -> transfers.Credentials:
        if not name:
            return None
        data = dig(self.cluster.api.get("Secret", name, namespace), "data", {})
        if not {"accessKeyId", "secretKey"} <= data.keys():
            raise transfers.TransferError(
                f"couldn't find accessKeyId and secretKey in Secret {name}"
            )
        return base64.b64decode(data["accessKeyId"]).decode(), base64.b64decode(
            data["secretKey"]
        ).decode()
