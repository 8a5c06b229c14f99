"""Finds faults in any VM of the cluster. Someone else's VM never gets more than a warning."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from pyinfra_kubevirt.addons.kubevirt import permitted_devices, selector_of
from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.guests.check_service_and_volumes import (
    services_reach_guests,
    volumes_can_fill,
)
from pyinfra_kubevirt.host.state import HostState
from pyinfra_kubevirt.objects import Object, Ref, dig, is_true, quantity
from pyinfra_kubevirt.objects.cluster import (
    STATE_OF,
    ClusterState,
    devices_asked,
    full_name,
    is_live,
)
from pyinfra_kubevirt.objects.run_state import is_halted, requested_actions
from pyinfra_kubevirt.settings import Settings
from pyinfra_kubevirt.settings.guest_values import GIB, iana_zone, size_shown

_LARGE_BARS = 4 * GIB
_WINDOWS_GRACE = 600


@dataclass(frozen=True)
class _Machine:
    vm: Object
    vmi: Object | None
    spec: Object
    cluster: ClusterState
    host: HostState

    def domain(self, *path: str) -> object:
        return dig(self.spec, "domain", *path)

    @property
    def is_windows(self) -> bool:
        if known := dig(self.vmi, "status", "guestOSInfo", "id"):
            return bool(known == "mswindows")
        hints = [
            dig(self.vm, "spec", "preference", "name", default=""),
            dig(self.vm, "spec", "template", "metadata", "annotations", "vm.kubevirt.io/os"),
        ]
        is_linux_with_cloud_init = any(
            "cloudInitNoCloud" in v for v in self.spec.get("volumes", [])
        )
        if not is_linux_with_cloud_init:
            hints.append(self.vm["metadata"]["name"])
        is_named_so = any(re.match(r"win(dows|\d|-|$)", hint or "") for hint in hints)
        return is_named_so or self.domain("features", "hyperv") is not None

    def warning(self, code: str, problem: str, remedy: str) -> Finding:
        return Finding(code, f"VM {full_name(self.vm)} {problem}", remedy, Severity.WARNING)


def runs_old_definition(vm: Object, vmi: Object | None) -> bool:
    """Return whether a running guest needs a restart to take up its VM's definition.

    RestartRequired alone is not enough: KubeVirt leaves it true on a VM that has stopped.
    """
    if vmi is None or not is_live(vmi) or dig(vmi, "metadata", "deletionTimestamp"):
        return False
    is_about_to_stop = requested_actions(vm) or is_halted(vm)
    return is_true(vm, "RestartRequired") and not is_about_to_stop


def restart_required(vm: Ref) -> Finding:
    return Finding(
        "restart-required",
        f"guest {vm.name} goes on with its old definition until it is restarted",
        f"When it suits its users: pyinfra-kubevirt guest restart inventory.py {vm.name}",
        Severity.WARNING,
    )


def machines_are_sound(cluster: ClusterState, host: HostState, _: Settings) -> Iterator[Finding]:
    instances = {full_name(vmi): vmi for vmi in cluster.vmis}
    for vm in cluster.vms:
        vmi = instances.get(full_name(vm))
        if runs_old_definition(vm, vmi):
            yield restart_required(Ref.of(vm))
        spec = dig(vm, "spec", "template", "spec")
        if {"instancetype", "preference"} & vm["spec"].keys():
            # Only the instance shows the spec that an instancetype or a preference results in.
            spec = dig(vmi, "spec")
        if spec:
            machine = _Machine(vm, vmi, spec, cluster, host)
            rules = [*_ANY, *_WITH_CARD * bool(devices_asked(spec)), *_WINDOWS * machine.is_windows]
            for rule in rules:
                yield from rule(machine)


def _memory_is_reserved(machine: _Machine) -> Iterator[Finding]:
    resources = dig(machine.spec, "domain", "resources", default={})
    guest = dig(machine.spec, "domain", "memory", "guest") or dig(resources, "limits", "memory")
    request = dig(resources, "requests", "memory")
    path = ("spec", "configuration", "developerConfiguration", "memoryOvercommit")
    if request:
        is_short = quantity(guest or request) > quantity(request)
    else:
        is_short = dig(machine.cluster.kubevirt, *path, default=100) > 100
    if is_short or resources.get("overcommitGuestOverhead"):
        yield machine.warning(
            "memory-overcommitted",
            "has a card, but requests less memory than VFIO will lock, so QEMU cannot start",
            "Set resources.requests.memory to memory.guest, and drop overcommitGuestOverhead.",
        )


def _bars_fit(machine: _Machine) -> Iterator[Finding]:
    entries = permitted_devices(machine.cluster.kubevirt)
    ids = {entry["resourceName"]: selector_of(entry) for entry in entries}
    sizes = {gpu.pci_id: sum(bar.size for bar in gpu.bars) for gpu in machine.host.gpus}
    total = sum(sizes.get(ids.get(name, ""), 0) for name in devices_asked(machine.spec))
    annotations = dig(machine.vm, "spec", "template", "metadata", "annotations", default={})
    has_window = (
        machine.domain("firmware", "bootloader", "efi") is not None
        and machine.domain("cpu", "model") == "host-passthrough"
        and annotations.get("kubevirt.io/disablePCIHole64") != "true"
    )
    if total > _LARGE_BARS and not has_window:
        yield machine.warning(
            "guest-bars-may-not-fit",
            f"has cards with {size_shown(total)} of BARs, for which its firmware may leave no room",
            "Use EFI and the CPU model host-passthrough, and never disablePCIHole64.",
        )


def _lets_a_drain_finish(machine: _Machine) -> Iterator[Finding]:
    default = dig(machine.cluster.kubevirt, "spec", "configuration", "evictionStrategy")
    if machine.spec.get("evictionStrategy", default) == "LiveMigrate":
        yield machine.warning(
            "eviction-blocks-drain",
            "must migrate to be evicted, which its card rules out: a drain would wait for ever",
            "Set evictionStrategy to None, and stop it before maintenance.",
        )


def _secure_boot_has_smm(machine: _Machine) -> Iterator[Finding]:
    efi, smm = machine.domain("firmware", "bootloader", "efi"), machine.domain("features", "smm")
    is_secure = efi is not None and dig(efi, "secureBoot", default=True)
    if is_secure and (smm is None or not dig(smm, "enabled", default=True)):
        yield machine.warning(
            "secure-boot-without-smm",
            "has Secure Boot, which EFI turns on unless told otherwise, but no SMM",
            "Enable features.smm, or set efi.secureBoot to false.",
        )


def _address_is_stable(machine: _Machine) -> Iterator[Finding]:
    path = ("spec", "template", "spec", "domain", "devices", "interfaces")
    if not all(each.get("macAddress") for each in dig(machine.vm, *path, default=[])):
        yield machine.warning(
            "mac-not-fixed",
            "gets a new MAC address at each start, and may lose its network settings",
            "Give each interface a macAddress.",
        )


def _keys_are_kept(machine: _Machine) -> Iterator[Finding]:
    tpm, efi = machine.domain("devices", "tpm"), machine.domain("firmware", "bootloader", "efi")
    if tpm is None or not dig(tpm, "enabled", default=True):
        return
    if not dig(tpm, "persistent") or (efi is not None and not dig(efi, "persistent")):
        yield machine.warning(
            "tpm-not-persistent",
            "loses its TPM or EFI state at each stop, so BitLocker will ask for its recovery key",
            "Set both tpm.persistent and efi.persistent.",
        )


def _state_can_bind(machine: _Machine) -> Iterator[Finding]:
    """Warn if a VM's state claim is pending and asks for ReadWriteMany.

    This applies to any operating system: the one claim holds both the TPM and the EFI variables.
    """
    ref = Ref.of(machine.vm)
    for claim in machine.cluster.claims:
        owner = dig(claim, "metadata", "labels", STATE_OF)
        is_its = (Ref.of(claim).namespace, owner) == (ref.namespace, ref.name)
        if is_its and "ReadWriteMany" in claim["spec"]["accessModes"] and _is_pending(claim):
            yield machine.warning(
                "tpm-state-unbound",
                f"waits for {Ref.of(claim)}, which asks for ReadWriteMany",
                "Unset vmStateStorageClass in the KubeVirt CR, and delete that empty claim.",
            )


def _is_pending(claim: Object) -> bool:
    return bool(dig(claim, "status", "phase", default="Pending") == "Pending")


def _clock_is_pinned(machine: _Machine) -> Iterator[Finding]:
    zone = dig(machine.spec, "domain", "clock", "timezone")
    if not zone:
        fault = "has its RTC in UTC"
    elif machine.domain("clock", "utc") is not None:
        fault = f"sets both clock.utc and the zone {zone}, and utc wins"
    elif iana_zone(zone) != zone:
        fault = f"has the zone {zone!r}, which is not an IANA name"
    else:
        return
    yield machine.warning(
        "clock-not-pinned",
        f"{fault}; Windows reads the RTC as local time, so its clock may jump at every boot",
        "Set clock.timezone alone, to the IANA name of the zone that Windows is set to.",
    )


def _is_enlightened(machine: _Machine) -> Iterator[Finding]:
    has_timers = all(
        machine.domain(*path) is not None
        for path in (("features", "hyperv", "synictimer"), ("clock", "timer", "hyperv"))
    )
    if not has_timers and machine.domain("features", "hypervPassthrough") is None:
        yield machine.warning(
            "no-enlightenments",
            "runs Windows without Hyper-V timers, so it is slow and burns CPU while idle",
            "Add features.hyperv with synictimer, and clock.timer.hyperv.",
        )


def _has_time_to_shut_down(machine: _Machine) -> Iterator[Finding]:
    grace = machine.spec.get("terminationGracePeriodSeconds", 30)
    if grace < _WINDOWS_GRACE:
        yield machine.warning(
            "shutdown-grace-short",
            f"has its power cut {grace} s after a stop, even in the middle of an update",
            f"Set terminationGracePeriodSeconds to {_WINDOWS_GRACE} or more.",
        )


def _can_read_its_disk(machine: _Machine) -> Iterator[Finding]:
    disks = dig(machine.spec, "domain", "devices", "disks", default=[{}])
    boot = min(disks or [{}], key=lambda disk: disk.get("bootOrder", 1 << 16))
    is_silent = is_true(machine.vmi, "Ready") and not is_true(machine.vmi, "AgentConnected")
    if is_silent and dig(boot, "disk", "bus") in ("virtio", "scsi"):
        yield machine.warning(
            "virtio-boot-unconfirmed",
            "boots Windows from a virtio disk, and no guest agent has answered",
            "Look with `virtctl vnc`. At INACCESSIBLE_BOOT_DEVICE, go back to SATA (virtio=False).",
        )


_Rules = list[Callable[[_Machine], Iterable[Finding]]]
_ANY: _Rules = [_secure_boot_has_smm, _address_is_stable, _state_can_bind]
_WITH_CARD: _Rules = [_memory_is_reserved, _bars_fit, _lets_a_drain_finish]
_WINDOWS: _Rules = [
    _keys_are_kept,
    _clock_is_pinned,
    _is_enlightened,
    _has_time_to_shut_down,
    _can_read_its_disk,
]

GUESTS = (machines_are_sound, services_reach_guests, volumes_can_fill)
