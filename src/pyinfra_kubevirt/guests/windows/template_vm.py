"""The short-lived VM in which a copy of a guest's system disk is generalized."""

from hashlib import sha256

from pyinfra_kubevirt.disks.vm_volumes import SYSTEM, system_volume
from pyinfra_kubevirt.objects import Object, Ref, dig, quantity
from pyinfra_kubevirt.objects.labels import MANAGED

_MOST_MEMORY = "4Gi"


def helper_name(guest: str) -> str:
    return f"sysprep-{sha256(guest.encode()).hexdigest()[:10]}"


def is_windows(vm: Object) -> bool:
    return dig(vm, "spec", "template", "spec", "domain", "features", "hyperv") is not None


def sysprep_machine(original: Object, ref: Ref, disk: str) -> Object:
    """Return a VM with the original's board, and no card, network, other disk or saved state."""
    domain = original["spec"]["template"]["spec"]["domain"]
    system = system_volume(original)["name"]
    drive = next(each["disk"] for each in domain["devices"]["disks"] if each["name"] == system)
    memory = min(dig(domain, "memory", "guest", default=_MOST_MEMORY), _MOST_MEMORY, key=quantity)
    efi = dig(domain, "firmware", "bootloader", "efi")
    loader = {"bios": {}} if efi is None else {"efi": {"secureBoot": efi.get("secureBoot", True)}}
    devices = {"disks": [{"name": SYSTEM, "disk": drive}], "autoattachPodInterface": False}
    spec = {
        "terminationGracePeriodSeconds": 0,
        "domain": {
            **{key: domain[key] for key in ("machine", "features", "clock") if key in domain},
            "cpu": {"model": domain["cpu"]["model"], "cores": min(domain["cpu"]["cores"], 2)},
            "memory": {"guest": memory},
            "firmware": {"bootloader": loader},
            "devices": devices | ({"tpm": {}} if "tpm" in domain["devices"] else {}),
        },
        "volumes": [{"name": SYSTEM, "dataVolume": {"name": disk}}],
    }
    return ref.stub(
        metadata={"labels": MANAGED}, spec={"runStrategy": "Once", "template": {"spec": spec}}
    )
