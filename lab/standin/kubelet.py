"""The cluster rig's kubelet. It allocates cards and runs MinIO; other pods only appear to run."""

import base64
import itertools
import os
import subprocess
from dataclasses import dataclass, field
from urllib.request import ProxyHandler, build_opener

from lab.standin import launcher, metrics, nvidia
from lab.standin.api import Object
from lab.standin.cluster import Cluster
from lab.standin.machine import Machine, device_node, is_uuid, resource_variable
from lab.standin.objects import (
    claims_of,
    condition,
    dig,
    has_ended,
    is_deleting,
    labels_of,
    name_of,
    namespace_of,
    now,
    uid_of,
)
from lab.standin.processes import end, free_port, spawn


@dataclass
class Running:
    """What a pod has been given."""

    address: str  # only a name: the stand-in kube-proxy sends nothing to it
    boot_id: str
    since: str = field(default_factory=now)
    env: dict[str, str] = field(default_factory=dict)
    groups: set[tuple[str, str]] = field(default_factory=set)  # node and IOMMU group
    process: "subprocess.Popen[bytes] | None" = None
    port: int = 0
    claimed: list[tuple[Machine, str]] = field(default_factory=list)


class Kubelet:
    def __init__(self, cluster: Cluster, machines: dict[str, Machine], address: str) -> None:
        self.cluster, self.machines, self.address = cluster, machines, address
        self.pods: dict[str, Running] = {}
        self._numbers = itertools.count(2)
        self._resources: set[tuple[str, str]] = set()

    def report_devices(self, node: Object) -> None:
        machine = self.machines[name_of(node)]
        self._resources |= {(machine.name, resource) for resource in machine.advertised}
        # A withdrawn resource lingers as "0".
        names = [resource for owner, resource in self._resources if owner == machine.name]
        status = {
            "capacity": {name: str(len(machine.advertised.get(name, {}))) for name in names},
            "allocatable": {name: str(len(self._healthy(machine, name))) for name in names},
        }
        if any(not counts.items() <= node["status"][key].items() for key, counts in status.items()):
            self.cluster.patch(node, {"status": status}, "status")
        for uid in self.pods.keys() - {uid_of(pod) for pod in self.cluster.all("Pod")}:
            self._release(uid)

    def reconcile(self, pod: Object) -> None:
        machine = self.machines.get(dig(pod, "spec.nodeName"))
        if machine is None or self.cluster.get("Node", machine.name) is None:
            return
        vanishes = self.cluster.faults.guest_vanishes
        if is_deleting(pod) and self._is_shutting_down(pod) and not vanishes:
            return
        if is_deleting(pod):
            self._release(uid_of(pod))
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": uid_of(pod)}}
            self.cluster.api.delete("Pod", name_of(pod), namespace_of(pod), **options)
        elif not has_ended(pod):
            boot_id = self.cluster.get("Node", machine.name)["status"]["nodeInfo"]["bootID"]
            running = self.pods.get(uid_of(pod)) or self._admit(pod, machine, boot_id)
            if running is None:
                self._fail(pod, "UnexpectedAdmissionError", "Allocate failed: no healthy devices")
            elif running.boot_id != boot_id and pod["spec"]["restartPolicy"] == "Never":
                self._fail(pod, "Terminated", "The node was restarted")
            else:
                self.cluster.set_status(pod, self._status(pod, machine, running))

    def _is_shutting_down(self, pod: Object) -> bool:
        """A launcher that is told to end stays until its guest has."""
        return any(
            uid_of(vmi) == labels_of(pod).get(launcher.CREATED_BY)
            and is_deleting(vmi)
            and dig(vmi, "status.phase") == "Running"
            for vmi in self.cluster.all("VirtualMachineInstance")
        )

    def _fail(self, pod: Object, reason: str, message: str) -> None:
        self._release(uid_of(pod))
        status = {"phase": "Failed", "reason": reason, "message": message, "conditions": []}
        self.cluster.patch(pod, {"status": status}, "status")

    def _release(self, uid: str) -> None:
        if (running := self.pods.pop(uid, None)) is None:
            return
        if running.process:
            end(running.process)
        for machine, address in () if self.cluster.faults.dra_keeps_card else running.claimed:
            machine.bind(address, "nvidia")

    def _healthy(self, machine: Machine, resource: str) -> dict[str, str]:
        devices = machine.advertised.get(resource, {}).items()
        # virt-handler goes on offering a USB device that has gone, and fails to allocate it.
        return {g: a for g, a in devices if device_node(g) == g or _is_there(machine, g)}

    def _admit(self, pod: Object, machine: Machine, boot_id: str) -> Running | None:
        number, main = next(self._numbers), pod["spec"]["containers"][0]
        running = Running(f"10.244.{number // 250}.{number % 250 + 1}", boot_id)
        taken = {group for other in self.pods.values() for group in other.groups}
        for resource, count in dig(main, "resources.limits", {}).items():
            if "/" in resource and not resource.startswith("devices.kubevirt.io/"):
                healthy = self._healthy(machine, resource)
                free = [group for group in healthy if (machine.name, group) not in taken]
                if len(groups := free[: int(count)]) < int(count):
                    return None
                if not all(_is_there(machine, group) for group in groups):
                    return None
                running.groups |= {(machine.name, group) for group in groups}
                variable = "MDEV_" * is_uuid(groups[0]) + resource_variable(resource, groups[0])
                running.env[variable] = ",".join(healthy[g] for g in groups)
        running.claimed = [(machine, address) for address in nvidia.claimed(self.cluster, pod)]
        for _, address in running.claimed:
            machine.bind(address, "vfio-pci")
        if vmi := labels_of(pod).get(launcher.CREATED_BY):
            folder = machine.path(launcher.folder_of(vmi))
            folder.mkdir(parents=True, exist_ok=True)
            # A claim reaches the launcher as a file, so `env` does not show it.
            by_claim = [f"CLAIMED_PCI_RESOURCE_={address}" for _, address in running.claimed]
            (folder / "environ").write_text(
                "\0".join([*map("=".join, running.env.items()), *by_claim])
            )
            if self.cluster.faults.launcher_without_env:
                running.env = {}
        self.pods[uid_of(pod)] = running
        return running

    def _trouble(self, pod: Object, container: Object) -> Object | None:
        faults, names = self.cluster.faults, f"{name_of(pod)} {container['image']}"
        if faults.image_pull and faults.image_pull in names:
            message = f'Back-off pulling image "{container["image"]}": manifest unknown'
            return {"reason": "ImagePullBackOff", "message": message}
        if faults.crash_loop and faults.crash_loop in names:
            return {"reason": "CrashLoopBackOff", "message": "back-off restarting failed container"}
        return None

    def _status(self, pod: Object, machine: Machine, running: Running) -> Object:
        spec, status = pod["spec"], dict(pod["status"])
        everything = spec.get("initContainers", []) + spec["containers"]
        troubles = {c["name"]: found for c in everything if (found := self._trouble(pod, c))}
        for trouble in troubles.values():
            self.cluster.event(pod, "Warning", "BackOff", trouble["message"])
        ready = not troubles and self._passes_probe(pod, machine, running)

        def report(container: Object) -> Object:
            state: Object = {"running": {"startedAt": running.since}}
            if troubles:
                state = {"waiting": troubles.get(container["name"], {"reason": "PodInitializing"})}
            elif container not in spec["containers"] and "restartPolicy" not in container:
                times = {"startedAt": running.since, "finishedAt": running.since}
                state = {"terminated": {"exitCode": 0, "reason": "Completed", **times}}
            crashing = dig(state, "waiting.reason") == "CrashLoopBackOff"
            last = {"terminated": {"exitCode": 1, "containerID": "standin://0"}} if crashing else {}
            fields = {"name": container["name"], "image": container["image"], "imageID": ""}
            return fields | {
                "ready": ready,
                "restartCount": 5 * crashing,
                "state": state,
                "lastState": last,
            }

        times = {"lastProbeTime": None, "lastTransitionTime": running.since}
        checks = {"PodScheduled": True, "Initialized": not troubles, "Ready": ready}
        status |= {"phase": "Pending" if troubles else "Running", "startTime": running.since}
        status |= {"podIP": running.address, "podIPs": [{"ip": running.address}]}
        status["conditions"] = [condition(*check) | times for check in checks.items()]
        for key in {"containers", "initContainers"} & spec.keys():
            status[f"{key[:-1]}Statuses"] = [report(container) for container in spec[key]]
        return pod["status"] if _says(pod["status"], status) else status

    def _passes_probe(self, pod: Object, machine: Machine, running: Running) -> bool:
        main = pod["spec"]["containers"][0]
        if main["name"] == "metrics-server":
            return metrics.can_scrape(pod)
        if main.get("args", [])[:1] != ["server"]:
            return True
        if running.process is None:
            self._start_minio(pod, machine, running)
        try:
            url = f"http://{self.address}:{running.port}/minio/health/cluster"
            build_opener(ProxyHandler({})).open(url, timeout=5).close()
        except OSError:
            self.cluster.again(0.3)
            return False
        return True

    def _start_minio(self, pod: Object, machine: Machine, running: Running) -> None:
        api, main, namespace = self.cluster.api, pod["spec"]["containers"][0], namespace_of(pod)

        def secret(name: str) -> dict[str, str]:
            data = dig(api.get("Secret", name, namespace), "data", {})
            return {key: base64.b64decode(value).decode() for key, value in data.items()}

        for source in main.get("envFrom", []):
            running.env |= secret(source["secretRef"]["name"])
        for entry in main.get("env", []):
            source = dig(entry, "valueFrom.secretKeyRef")
            running.env[entry["name"]] = (
                secret(source["name"])[source["key"]] if source else entry["value"]
            )
        mount = next(m["name"] for m in main["volumeMounts"] if m["mountPath"] == main["args"][1])
        claim = api.get("PersistentVolumeClaim", claims_of(pod)[mount], namespace)
        volume = api.get("PersistentVolume", claim["spec"]["volumeName"])
        running.port = free_port(self.address)
        quiet = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "HOME": str(machine.path("/tmp"))}
        with machine.path(f"/var/log/{uid_of(pod)}.log").open("wb") as log:
            running.process = spawn(
                *("minio", "server", machine.path(volume["spec"]["hostPath"]["path"])),
                *("--address", f"{self.address}:{running.port}"),
                env={**running.env, **quiet, "PATH": os.environ["PATH"]},
                stdout=log,
            )


def _is_there(machine: Machine, unit: str) -> bool:
    return os.path.lexists(machine.path(device_node(unit)))


def _says(stored: object, wanted: object) -> bool:
    """Whether the server's copy, to which it adds empty fields, says what we want to say."""
    if isinstance(stored, dict) and isinstance(wanted, dict):
        return all(_says(stored.get(key), value) for key, value in wanted.items())
    if isinstance(stored, list) and isinstance(wanted, list):
        return len(stored) == len(wanted) and all(map(_says, stored, wanted))
    return stored == wanted
