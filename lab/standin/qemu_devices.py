"""An instance's devices as QEMU's options, with their files where virt-launcher keeps them."""

import json
import shutil
import subprocess
import uuid
from collections.abc import Mapping
from pathlib import Path

from lab.standin import guest_agent
from lab.standin.api import Object
from lab.standin.objects import dig, name_of, quantity

OVMF = Path("/usr/share/OVMF")
TPM_SOCKET = "swtpm.sock"
_NETWORK_CARDS = {"virtio": "virtio-net-pci"}
# Where KubeVirt derives a firmware UUID from the name, for an instance that has none.
_NAME_SPACE = uuid.UUID("6a1a24a1-4061-4607-8bf4-a3963d0c5895")


def claim_of(volume: Object) -> str | None:
    name = dig(volume, "dataVolume.name") or dig(volume, "persistentVolumeClaim.claimName")
    return str(name) if name else None


def firmware_uuid(vmi: Object) -> str:
    return str(dig(vmi, "spec.domain.firmware.uuid") or uuid.uuid5(_NAME_SPACE, name_of(vmi)))


def board(vmi: Object) -> list[str]:
    domain = vmi["spec"]["domain"]
    memory = quantity(dig(domain, "memory.guest") or dig(domain, "resources.requests.memory"))
    smm = "on" if dig(domain, "features.smm.enabled") else "off"
    system = f"type=1,manufacturer=KubeVirt,uuid={firmware_uuid(vmi)}"
    if serial := dig(domain, "firmware.serial"):
        system += f",serial={_escaped(serial)}"
    return [
        *("-machine", f"q35,smm={smm}", "-accel", "tcg", "-cpu", "Nehalem"),
        *("-smp", str(dig(domain, "cpu.cores", 1)), "-m", f"{memory >> 20}M"),
        *("-uuid", firmware_uuid(vmi), "-smbios", system),
        *("-chardev", "file,id=console,path=console,append=on", "-serial", "chardev:console"),
        *("-device", "virtio-serial-pci"),
        *("-chardev", f"socket,id=agent,path={guest_agent.SOCKET},server=on,wait=off"),
        *("-device", "virtserialport,chardev=agent,id=agent,name=org.qemu.guest_agent.0"),
    ]


def firmware(vmi: Object, state: Path, scratch: Path) -> list[str]:
    """The EFI variables are in a file named after the instance, copied from the template once."""
    if (efi := dig(vmi, "spec.domain.firmware.bootloader.efi")) is None:
        return []
    is_secure = efi.get("secureBoot", True)
    flavour = "4M.ms" if is_secure else "4M"
    variables = (state if efi.get("persistent") else scratch) / f"nvram/{name_of(vmi)}_VARS.fd"
    if not variables.exists():
        variables.parent.mkdir(exist_ok=True)
        shutil.copyfile(OVMF / f"OVMF_VARS_{flavour}.fd", variables)
        variables.chmod(0o600)
    return [
        *["-global", "driver=cfi.pflash01,property=secure,value=on"] * is_secure,
        *("-drive", f"if=pflash,format=raw,readonly=on,file={OVMF}/OVMF_CODE_{flavour}.fd"),
        *("-drive", f"if=pflash,format=raw,file={_escaped(variables)}"),
    ]


def tpm_folder(vmi: Object, state: Path, scratch: Path) -> Path | None:
    """libvirt names it after the domain's UUID, and makes a new TPM if the folder is missing."""
    tpm = dig(vmi, "spec.domain.devices.tpm")
    if tpm is None or not tpm.get("enabled", True):
        return None
    base = state if tpm.get("persistent") else scratch
    folder = base / "swtpm" / firmware_uuid(vmi) / "tpm2"
    (base / "swtpm-localca").mkdir(exist_ok=True)
    if not folder.exists():
        folder.mkdir(0o700, parents=True)
        _run("swtpm_setup", "--tpm2", "--tpm-state", folder, "--createek", "--not-overwrite")
    return folder


def tpm(vmi: Object) -> list[str]:
    model = "tpm-crb" if dig(vmi, "spec.domain.devices.tpm.persistent") else "tpm-tis"
    return [
        *("-chardev", f"socket,id=swtpm,path={TPM_SOCKET}"),
        *("-tpmdev", "emulator,id=tpm,chardev=swtpm", "-device", f"{model},tpmdev=tpm"),
    ]


def displays(cards: int) -> list[str]:
    """KubeVirt's own display on the first bus, and each card behind a port of its own."""
    options = ["-device", "VGA,romfile="]
    for number in range(1, cards + 1):
        options += ["-device", f"pcie-root-port,id=port{number},chassis={number}"]
        options += ["-device", f"bochs-display,bus=port{number},romfile="]
    return options


def network(vmi: Object, ports: Mapping[int, int]) -> list[str]:
    """The guest reaches nothing. `ports` has the loopback port that leads to each of its own."""
    if not dig(vmi, "spec.domain.devices.autoattachPodInterface", True):
        return []
    (interface,) = dig(vmi, "spec.domain.devices.interfaces")
    model = interface.get("model", "virtio")
    card = f"{_NETWORK_CARDS.get(model, model)},netdev=pod,romfile="
    if mac := interface.get("macAddress"):
        card += f",mac={mac}"
    pod = "user,id=pod,restrict=on,ipv6=off"
    pod += "".join(f",hostfwd=tcp:127.0.0.1:{out}-:{inside}" for inside, out in ports.items())
    return ["-netdev", pod, "-device", card]


def drives(vmi: Object, files: Mapping[str, Path]) -> list[str]:
    """`files` has the image of each volume, by the volume's name."""
    options, sata_ports = [], iter(range(6))
    for number, disk in enumerate(dig(vmi, "spec.domain.devices.disks", [])):
        if disk["name"] not in files:
            raise OSError(f"the stand-in cannot give QEMU the volume {disk['name']}")
        is_cd = "cdrom" in disk
        drive = f"if=none,id=d{number},format=raw,file={_escaped(files[disk['name']])}"
        drive += ",readonly=on" if is_cd else ",discard=unmap"
        if dig(disk, "disk.bus") == "virtio":
            device = "virtio-blk-pci"
        else:
            device = f"{'ide-cd' if is_cd else 'ide-hd'},bus=ide.{next(sata_ports)}"
        device += f",drive=d{number}"
        if "serial" in disk:
            device += f",serial={_escaped(disk['serial'])}"
        if "bootOrder" in disk:
            device += f",bootindex={disk['bootOrder']}"
        options += ["-drive", drive, "-device", device]
    return options


def cloud_init_disk(vmi: Object, user_data: str, scratch: Path) -> Path:
    """The instance id is the firmware's UUID, so cloud-init knows a renamed guest again."""
    hostname = dig(vmi, "spec.hostname") or name_of(vmi)
    meta_data = {"instance-id": firmware_uuid(vmi), "local-hostname": hostname}
    files = {"meta-data": json.dumps(meta_data).encode(), "user-data": user_data.encode()}
    return cd_of(scratch / "cloud-init", files, "cidata")


def cd_of(folder: Path, files: Mapping[str, bytes], label: str = "unattendCD") -> Path:
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    image = folder.with_suffix(".iso")
    _run("xorrisofs", "-output", image, "-volid", label, "-joliet", "-rock", folder)
    return image


def _escaped(value: object) -> str:
    return str(value).replace(",", ",,")


def _run(*command: object) -> None:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"{command[0]}: {done.stdout}{done.stderr}")
