import pytest

from lab.standin.admission import refusals
from lab.standin.objects import new

DISK = {"name": "root", "containerDisk": {"image": "example"}}


def instance(volumes=(DISK,), networks=(), devices=None, **domain):
    devices = {"disks": [{"name": "root"}], **(devices or {})}
    domain = {"memory": {"guest": "1Gi"}, "devices": devices, **domain}
    spec = {"domain": domain, "volumes": list(volumes), "networks": list(networks)}
    return new("VirtualMachineInstance", "guest", spec=spec)


def vm(vmi, **spec):
    return new("VirtualMachine", "guest", spec={"template": vmi, **spec})


def data_volume(source):
    return new("DataVolume", "disk", spec={"source": source, "storage": {}})


@pytest.mark.parametrize(
    ("obj", "reason"),
    [
        (vm(instance()), "exactly one of running"),
        (vm(instance(), runStrategy="Sometimes"), "Invalid RunStrategy"),
        (instance(memory={}), "no memory"),
        (instance(firmware={"bootloader": {"efi": {}}}), "requires SMM"),
        (instance(firmware={"bootloader": {"efi": {"secureBoot": False}, "bios": {}}}), "BIOS"),
        (instance(machine={"type": "pc"}), "machine type"),
        (instance(features={"hyperv": {"synic": {}, "vpindex": {"enabled": False}}}), "vpindex"),
        (instance(volumes=[]), "has no volume"),
        (instance(devices={"disks": []}), "has no disk"),
        (instance(devices={"disks": [{"name": "root", "bootOrder": 0}]}), "bootOrder"),
        (instance(devices={"disks": [{"name": "root", "cdrom": {"bus": "virtio"}}]}), "CD-ROM"),
        (instance(devices={"gpus": [{"name": "card"}]}), "deviceName"),
        (instance(devices={"hostDevices": [{"name": "a", "deviceName": "b/c"}]}), "gate"),
        (instance(networks=[{"name": "default", "pod": {}}]), "an interface"),
        (instance([{"name": "root", "cloudInitNoCloud": {"userData": "x" * 2049}}]), "2048"),
        (data_volume({"s3": {"url": "s3://bucket/key"}}), "Invalid source URL"),
        (new("IPAddressPool", "pool", spec={"addresses": ["192.0.2.9-192.0.2.1"]}), "range"),
    ],
)
def test_each_fault_is_refused_for_its_own_reason(obj, reason):
    (refusal,) = refusals(obj)
    assert reason in refusal


@pytest.mark.parametrize(
    "obj",
    [
        instance(firmware={"bootloader": {"efi": {}}}, features={"smm": {}}),
        instance(features={"hyperv": {"synictimer": {}}}),
        instance(devices={"hostDevices": [{"name": "a", "deviceName": "b/c"}]}),
        vm(instance(devices={"disks": []}), runStrategy="Halted"),
        data_volume({"s3": {"url": "http://192.0.2.1:9000/bucket/key"}}),
    ],
)
def test_what_upstream_admits_is_admitted(obj):
    assert refusals(obj, gates=["HostDevices"]) == []
