"""The pod that virt-controller makes for a VirtualMachineInstance."""

import math
from collections import Counter

from lab.standin.api import Object
from lab.standin.faults import Faults
from lab.standin.objects import (
    IDLE,
    container,
    dig,
    labels_of,
    name_of,
    namespace_of,
    new,
    owned_by,
    quantity,
    uid_of,
)
from lab.standin.virt_handler import CPU_MANAGER, KVM, Q35, SCHEDULABLE, TUN, VHOST_NET

CREATED_BY = "kubevirt.io/created-by"
PROVISIONING = "kubevirt.io/ephemeral-provisioning"
IMAGE = "quay.io/kubevirt/virt-launcher:v1.8.4"
CONSOLE_LOG = {"requests": {"cpu": "5m", "memory": "35M"}}
CONTAINER_DISK = {"requests": {"cpu": "1m", "memory": "1M"}}
PINNED_CONSOLE_LOG = {"limits": {"cpu": "15m", "memory": "60M"}}
PINNED_CONTAINER_DISK = {"limits": {"cpu": "10m", "memory": "40M"}}


def folder_of(vmi_uid: str) -> str:
    """Where on the node a launcher leaves its environment, and finds the guest's console."""
    return f"/run/standin/{vmi_uid}"


def devices_of(vmi: Object) -> list[Object]:
    devices = dig(vmi, "spec.domain.devices", {})
    return [*devices.get("gpus", []), *devices.get("hostDevices", [])]


def grace_of(vmi: Object) -> int:
    return int(dig(vmi, "spec.terminationGracePeriodSeconds", 30))


def _cpus(domain: Object) -> int:
    return math.prod(dig(domain, f"cpu.{key}", 1) for key in ("sockets", "cores", "threads"))


def _memory(vmi: Object) -> int:
    """The guest's memory and virt-controller's overhead."""
    domain = vmi["spec"]["domain"]
    guest = quantity(dig(domain, "resources.requests.memory") or dig(domain, "memory.guest"))
    tpm = dig(domain, "devices.tpm")
    mebibytes = {
        "processes": 220,
        "threads": 8 * (_cpus(domain) + 1),
        "video": 32 if dig(domain, "devices.autoattachGraphicsDevice", True) else 0,
        "vfio": 1024 if devices_of(vmi) else 0,
        "pinning": 100 if dig(domain, "cpu.dedicatedCpuPlacement") else 0,
        "swtpm": 53 if tpm is not None and tpm.get("enabled", True) else 0,
    }
    page_tables = math.ceil(guest / 1000) * 1000 // 512
    return guest + page_tables + sum(mebibytes.values()) * 2**20


def _resources(vmi: Object, emulation: bool, faults: Faults) -> Object:
    domain = vmi["spec"]["domain"]
    cards = Counter(device["deviceName"] for device in devices_of(vmi) if "deviceName" in device)
    requests = {
        "memory": _memory(vmi) + (2**50 if faults.launcher_unschedulable else 0),
        "cpu": dig(domain, "resources.requests.cpu", f"{100 * _cpus(domain)}m"),
    }
    by_default = [{}] if dig(domain, "devices.autoattachPodInterface", True) else []
    models = {
        each.get("model", "virtio") for each in dig(domain, "devices.interfaces") or by_default
    }
    needed = {KVM: not emulation, TUN: models, VHOST_NET: "virtio" in models and not emulation}
    limits = {**cards, **{device: 1 for device, is_needed in needed.items() if is_needed}}
    if size := dig(domain, "memory.hugepages.pageSize"):
        limits[f"hugepages-{size}"] = pages = quantity(domain["memory"]["guest"])
        requests["memory"] -= pages
    if dig(domain, "cpu.dedicatedCpuPlacement"):
        requests["cpu"] = _cpus(domain)
        limits |= requests
    claims = [{"name": each["name"]} for each in vmi["spec"].get("resourceClaims", [])]
    return {"requests": requests, "limits": limits, "claims": claims}


def launcher_pod(
    vmi: Object, claims: list[str], emulation: bool, faults: Faults, provisioning: bool = False
) -> Object:
    """With `provisioning`, a pod that runs no guest and only gets the claims bound."""
    spec = vmi["spec"]
    is_pinned = dig(spec, "domain.cpu.dedicatedCpuPlacement")
    of_disk = PINNED_CONTAINER_DISK if is_pinned else CONTAINER_DISK
    mounts = [{"name": "guest", "mountPath": "/guest"}]
    compute = container(
        "compute",
        IMAGE,
        f"cat /proc/1/environ > /guest/new; mv /guest/new /guest/environ; {IDLE}",
        resources=_resources(vmi, emulation, faults),
        volumeMounts=mounts,
    )
    disks = {
        f"volume{volume['name']}": volume["containerDisk"]["image"]
        for volume in spec.get("volumes", [])
        if "containerDisk" in volume
    }
    sidecars = [
        container(name, image, "exit 0", resources=of_disk) for name, image in disks.items()
    ]
    if dig(spec, "domain.devices.logSerialConsole", True):
        follow = f": >> /guest/console; tail -n +1 -f /guest/console & {IDLE}"
        sidecars.append(
            container(
                "guest-console-log",
                IMAGE,
                follow,
                restartPolicy="Always",
                resources=PINNED_CONSOLE_LOG if is_pinned else CONSOLE_LOG,
                volumeMounts=mounts,
            )
        )
    folder = {"path": folder_of(uid_of(vmi)), "type": "DirectoryOrCreate"}
    volumes: list[Object] = [{"name": "guest", "hostPath": folder}]
    for number, claim in enumerate(claims):
        volumes.append({"name": f"disk{number}", "persistentVolumeClaim": {"claimName": claim}})
    pod = {
        "hostNetwork": True,
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": grace_of(vmi) + 30,
        "nodeSelector": {**spec.get("nodeSelector", {}), SCHEDULABLE: "true", Q35: "true"}
        | ({CPU_MANAGER: "true"} if is_pinned else {}),
        "initContainers": [] if provisioning else sidecars,
        "containers": [compute],
        "volumes": volumes,
        **{key: spec[key] for key in ("affinity", "resourceClaims", "tolerations") if key in spec},
    }
    labels = {"kubevirt.io": "virt-launcher", CREATED_BY: uid_of(vmi)}
    meta = {
        "generateName": f"virt-launcher-{name_of(vmi)}-",
        "labels": {**labels_of(vmi), **labels, "vm.kubevirt.io/name": name_of(vmi)},
        "annotations": {PROVISIONING: "true"} if provisioning else {},
        **owned_by(vmi),
    }
    return dict(new("Pod", "", namespace_of(vmi), meta, spec=pod))
