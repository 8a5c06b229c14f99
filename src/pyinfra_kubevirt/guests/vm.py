"""A guest's VirtualMachine, and the Secrets that it boots with."""

from pyinfra_kubevirt.disks.guest_identity import (
    LAN,
    first_lan_mac,
    lan_mac_in,
    mac_of,
    serial_of,
    uuid_of,
)
from pyinfra_kubevirt.disks.vm_volumes import SYSTEM, further_entry
from pyinfra_kubevirt.disks.volumes import cd_name, driver_cd_name, further_name
from pyinfra_kubevirt.guests.network import network_data
from pyinfra_kubevirt.guests.windows.install_state import (
    ANSWERS,
    DRIVER_CD,
    Install,
    has_install_cd,
)
from pyinfra_kubevirt.objects import Object, Ref, dig, merged
from pyinfra_kubevirt.objects.labels import KUBEVIRT_API, MANAGED
from pyinfra_kubevirt.objects.secrets import secret
from pyinfra_kubevirt.objects.stragglers import pinned_node
from pyinfra_kubevirt.settings import Settings
from pyinfra_kubevirt.settings.guests import Guest

GUEST_LABEL = "pyinfra-kubevirt/guest"
# Restart after a crash or a host reboot, but not after a stop or a shutdown from within.
RUN_STRATEGY = "RerunOnFailure"
_ENLIGHTENMENTS = ("relaxed", "vapic", "vpindex", "synic", "tlbflush", "ipi", "frequencies")


def vm_ref(settings: Settings, guest: Guest) -> Ref:
    return Ref(KUBEVIRT_API, "VirtualMachine", guest.name, settings.vm_namespace)


def instance_of(vm: Ref) -> Ref:
    return Ref(KUBEVIRT_API, "VirtualMachineInstance", vm.name, vm.namespace)


def secrets_of(vm: Object | None) -> set[str]:
    """The Secrets from which a VM reads user data or an answer file."""
    return {
        name
        for volume in dig(vm, "spec", "template", "spec", "volumes", default=[])
        for source in (("cloudInitNoCloud", "secretRef"), ("sysprep", "secret"))
        if (name := dig(volume, *source, "name"))
    }


def uses_virtio(guest: Guest) -> bool:
    return not guest.is_windows if guest.virtio is None else guest.virtio


def boot_secrets(settings: Settings, guest: Guest) -> list[Object]:
    # Windows Setup on a CD looks for the first name, and a generalized disk for the second.
    answer_files = ["autounattend.xml", *["unattend.xml"] * (not guest.is_installed_from_cd)]
    given = (
        ("cloud-init", ["userdata"], guest.user_data),
        ("sysprep", answer_files, guest.sysprep),
    )
    return [
        secret(
            Ref("v1", "Secret", f"{guest.name}-{suffix}", settings.vm_namespace),
            dict.fromkeys(keys, value.get_secret_value()),
        )
        for suffix, keys, value in given
        if value
    ]


def virtual_machine(
    settings: Settings,
    guest: Guest,
    disk: str,
    cards: Object,
    live: Object | None = None,
    volume: Object | None = None,
    lan_network: str | None = None,
    install: Install = Install.NONE,
) -> Object:
    """Return a guest's VirtualMachine.

    Its run strategy is taken from `live`, because once the VM exists the user decides whether it
    runs. `cards` is the part of the instance's spec that asks for cards and other hardware.
    `volume` is the disk's DataVolume, which may hold the serial of an earlier VirtualMachine.
    `lan_network` names the NetworkAttachmentDefinition of a guest that has `lan`.
    While an `install` is owed, `guest` and `cards` must be those of `while_installing`.
    """
    power = {"runStrategy": "Halted" if guest.is_kept_off else RUN_STRATEGY}
    if live is not None:
        power = {key: value for key, value in live["spec"].items() if key in (*power, "running")}
    names = settings.vm_namespace, guest.name
    firmware: Object = {"bootloader": _bootloader(guest)}
    if uuid := uuid_of(*names, live, volume):
        firmware = {"uuid": uuid, **firmware}
    # If the serial were left out, KubeVirt would make up another for each new VirtualMachine.
    if serial := serial_of(*names, live, volume):
        firmware["serial"] = serial
    is_virtio = uses_virtio(guest)
    drives = _drives(settings, guest, disk, "virtio" if is_virtio else "sata", install)
    interface: Object = {
        "name": "default",
        "model": "virtio" if is_virtio else "e1000e",
        "macAddress": mac_of(*names, live, volume),
        "masquerade": {},
    }
    devices: Object = {"disks": [drive for drive, _ in drives], "interfaces": [interface]}
    if guest.is_windows:
        devices["inputs"] = [{"name": "tablet", "type": "tablet", "bus": "usb"}]
    if guest.has_tpm:
        devices["tpm"] = {"persistent": True}
    # The firmware sizes its window for large BARs by the real CPU, which only KVM can pass on.
    model = "host-model" if settings.allow_emulation else "host-passthrough"
    domain = {
        "cpu": {"model": model, "sockets": 1, "maxSockets": 1, "cores": guest.cpus},
        # VFIO locks all of the guest's memory, so none of it may be overcommitted.
        "memory": {"guest": guest.memory},
        "resources": {"requests": {"memory": guest.memory}},
        "machine": {"type": "q35"},
        "firmware": firmware,
        "features": _features(guest),
        "clock": _clock(guest),
        "devices": devices,
    }
    spec = {
        "evictionStrategy": "None",
        "terminationGracePeriodSeconds": guest.shutdown_grace,
        "domain": domain,
        "networks": [{"name": "default", "pod": {}}],
        "volumes": [volume for _, volume in drives],
    }
    if lan_network:
        mac = lan_mac_in(dig(live, "spec", "template", "spec"))
        mac = mac or first_lan_mac(interface["macAddress"], pinned_node(cards), volume)
        _add_lan(spec, guest, lan_network, mac)
    template = {"metadata": {"labels": {GUEST_LABEL: guest.name}}, "spec": merged(spec, cards)}
    return vm_ref(settings, guest).stub(
        metadata={"labels": MANAGED}, spec={**power, "template": template}
    )


def _add_lan(spec: Object, guest: Guest, network: str, mac: str) -> None:
    """Add the second interface. The first stays, since the guest's Service leads to it."""
    interfaces = spec["domain"]["devices"]["interfaces"]
    first = interfaces[0]
    interfaces.append({"name": LAN, "model": first["model"], "macAddress": mac, "bridge": {}})
    spec["networks"].append({"name": LAN, "multus": {"networkName": network}})
    for volume in spec["volumes"]:
        if "cloudInitNoCloud" in volume and not guest.is_windows:
            volume["cloudInitNoCloud"]["networkData"] = network_data(first["macAddress"], mac)


def drivers_image(settings: Settings) -> str:
    return f"quay.io/kubevirt/virtio-container-disk:{settings.kubevirt_version}"


def _drives(
    settings: Settings, guest: Guest, disk: str, bus: str, install: Install
) -> list[tuple[Object, Object]]:
    cd = {"cdrom": {"bus": "sata"}}
    # A blank disk falls through to the CD, and an installed one does not start the setup again.
    drives: dict[str, tuple[Object, Object]] = {
        SYSTEM: ({"disk": {"bus": bus}, "bootOrder": 1}, {"dataVolume": {"name": disk}})
    }
    is_owed, has_cd = install is Install.OWED, has_install_cd(guest, install)
    if has_cd:
        drives["installer"] = ({**cd, "bootOrder": 2}, {"dataVolume": {"name": cd_name(guest)}})
    if guest.is_windows and (has_cd or is_owed):
        drives["virtio-drivers"] = (cd, {"containerDisk": {"image": drivers_image(settings)}})
    if guest.sysprep or is_owed:
        answers = {"sysprep": {"secret": {"name": f"{guest.name}-sysprep"}}}
        drives[ANSWERS if is_owed else "sysprep"] = (cd, answers)
    if guest.gpu_driver and is_owed:
        drives[DRIVER_CD] = (cd, {"dataVolume": {"name": driver_cd_name(guest.name)}})
    if guest.user_data:
        source = {"cloudInitNoCloud": {"secretRef": {"name": f"{guest.name}-cloud-init"}}}
        drives["cloud-init"] = ({"disk": {"bus": bus}}, source)
    for each in guest.disks:
        # The serial lets the guest tell its disks apart, in whatever order it finds them.
        drives[further_entry(each.name)] = (
            {"disk": {"bus": bus}, "serial": each.name},
            {"dataVolume": {"name": further_name(guest.name, each.name)}},
        )
    return [
        ({"name": name, **drive}, {"name": name, **volume})
        for name, (drive, volume) in drives.items()
    ]


def has_secure_boot(guest: Guest) -> bool:
    wanted = guest.is_windows if guest.secure_boot is None else guest.secure_boot
    return wanted and guest.firmware == "efi"


def _bootloader(guest: Guest) -> Object:
    if guest.firmware == "bios":
        return {"bios": {}}
    # Secure Boot is on unless it is set. Boot entries and keys live in the persistent state.
    return {"efi": {"secureBoot": has_secure_boot(guest), "persistent": True}}


def _features(guest: Guest) -> Object:
    features: Object = {"acpi": {}, "apic": {}, "smm": {"enabled": has_secure_boot(guest)}}
    if guest.is_windows:
        # Not reenlightenment: it serves live migration only, and ties the VM to a TSC frequency.
        features["hyperv"] = {
            **{name: {} for name in (*_ENLIGHTENMENTS, "reset", "runtime")},
            "spinlocks": {"spinlocks": 8191},
            "synictimer": {"direct": {}},
        }
    if guest.hide_kvm:
        features["kvm"] = {"hidden": True}
        if guest.is_windows:
            features["hyperv"]["vendorid"] = {"vendorid": "0123456789ab"}
    return features


def _clock(guest: Guest) -> Object:
    if not guest.is_windows:
        return {"utc": {}}
    timers = {
        "hpet": {"present": False},
        "pit": {"tickPolicy": "delay"},
        "rtc": {"tickPolicy": "catchup"},
        "hyperv": {},
    }
    # Windows reads the RTC as local time. If `utc` were set too, the zone would be ignored.
    return {"timezone": guest.timezone, "timer": timers}
