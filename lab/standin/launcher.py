"""The pod that virt-controller makes for a VirtualMachineInstance."""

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
from lab.standin.virt_handler import KVM, SCHEDULABLE

CREATED_BY = "kubevirt.io/created-by"
PROVISIONING = "kubevirt.io/ephemeral-provisioning"
IMAGE = "quay.io/kubevirt/virt-launcher:v1.8.4"


def folder_of(vmi_uid: str) -> str:
    """Where on the node a launcher leaves its environment, and finds the guest's console."""
    return f"/run/standin/{vmi_uid}"


def devices_of(vmi: Object) -> list[Object]:
    devices = dig(vmi, "spec.domain.devices", {})
    return [*devices.get("gpus", []), *devices.get("hostDevices", [])]


def grace_of(vmi: Object) -> int:
    return int(dig(vmi, "spec.terminationGracePeriodSeconds", 30))


def _resources(vmi: Object, emulation: bool, faults: Faults) -> Object:
    domain = vmi["spec"]["domain"]
    cards = Counter(device["deviceName"] for device in devices_of(vmi) if "deviceName" in device)
    memory = quantity(dig(domain, "resources.requests.memory") or dig(domain, "memory.guest"))
    memory += 2**28 + (2**30 if cards else 0) + (2**50 if faults.launcher_unschedulable else 0)
    limits = {**cards, **({} if emulation else {KVM: 1})}
    claims = [{"name": each["name"]} for each in vmi["spec"].get("resourceClaims", [])]
    return {"requests": {"memory": memory}, "limits": limits, "claims": claims}


def launcher_pod(
    vmi: Object, claims: list[str], emulation: bool, faults: Faults, provisioning: bool = False
) -> Object:
    """With `provisioning`, a pod that runs no guest and only gets the claims bound."""
    spec = vmi["spec"]
    mounts = [{"name": "guest", "mountPath": "/guest"}]
    compute = container(
        "compute",
        IMAGE,
        f"cat /proc/1/environ > /guest/new; mv /guest/new /guest/environ; {IDLE}",
        resources=_resources(vmi, emulation, faults),
        volumeMounts=mounts,
    )
    sidecars = [
        container(f"volume{volume['name']}", volume["containerDisk"]["image"], "exit 0")
        for volume in spec.get("volumes", [])
        if "containerDisk" in volume
    ]
    if dig(spec, "domain.devices.logSerialConsole", True):
        follow = f": >> /guest/console; tail -n +1 -f /guest/console & {IDLE}"
        sidecars.append(
            container(
                "guest-console-log", IMAGE, follow, restartPolicy="Always", volumeMounts=mounts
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
        "nodeSelector": {**spec.get("nodeSelector", {}), SCHEDULABLE: "true"},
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
