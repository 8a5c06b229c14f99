"""Add-ons as someone else has installed them."""

from lab.standin import mirror
from lab.standin.objects import new

DEFAULT_CLASS = {"storageclass.kubernetes.io/is-default-class": "true"}


def kubevirt(rig, version="v1.8.4", **configuration):
    resource = new("KubeVirt", "kubevirt", "kubevirt", spec={"configuration": configuration})
    rig.install(*mirror.kubevirt(version), resource)


def cdi(rig):
    config = {"featureGates": ["HonorWaitForFirstConsumer"]}
    rig.install(*mirror.cdi("v1.66.1"), new("CDI", "cdi", spec={"config": config}))


def storage(rig, name="fast"):
    objects = mirror.local_path("v0.0.37")
    [storage_class] = [obj for obj in objects if obj["kind"] == "StorageClass"]
    storage_class["metadata"] = {"name": name, "annotations": DEFAULT_CLASS}
    rig.install(*objects)


def configuration(rig):
    return rig.api.get("KubeVirt", "kubevirt", "kubevirt")["spec"]["configuration"]


def permitted(rig, kind="pciHostDevices"):
    return configuration(rig)["permittedHostDevices"][kind]


def guest_devices(rig, name="windows"):
    vmi = rig.api.get("VirtualMachineInstance", name, "vms")
    assert vmi["status"]["phase"] == "Running"
    return vmi["spec"]["domain"]["devices"]
