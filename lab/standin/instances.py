"""The life of a VirtualMachineInstance: launcher pod, guest, shutdown."""

import base64
import json
import time
from pathlib import Path

from lab.standin import launcher
from lab.standin.api import Object
from lab.standin.cluster import Cluster
from lab.standin.guest import Guest
from lab.standin.machine import Machine
from lab.standin.objects import (
    annotations_of,
    claims_of,
    condition,
    dig,
    has_ended,
    holds,
    is_deleting,
    labels_of,
    name_of,
    namespace_of,
    new,
    owned_by,
    uid_of,
)
from lab.standin.operators import kubevirt_configuration
from lab.standin.qemu_devices import claim_of
from lab.standin.qemu_guest import REPEAT_SHUTDOWN_SECONDS, QemuGuest

FINALIZER = "kubevirt.io/foregroundDeleteVirtualMachine"
STATE_LABEL = "persistent-state-for"
SHUTDOWN_SECONDS = 0.3
NOT_READY = condition("Ready", False, "GuestNotRunning", "Guest VM is not reported as running")
SYNC_FAILED = "SyncFailed"
POWERED_OFF = (
    'DomainLifecycle event Domain event="shutdown" detail="unknown" '
    "with event id 6 reason 1 received"
)
OVERDUE = (
    "unknown error encountered sending command SyncVMI: "
    "rpc error: code = DeadlineExceeded desc = context deadline exceeded"
)


class NotYet(Exception):
    """The instance cannot go on. With a reason and a message, that is worth reporting."""


class Instances:
    def __init__(self, cluster: Cluster, machines: dict[str, Machine], use_qemu: bool) -> None:
        """With `use_qemu`, an instance whose first volume is a claim really boots from it."""
        self.cluster, self.machines, self.use_qemu = cluster, machines, use_qemu
        self._guests: dict[str, Guest] = {}
        self._starts: dict[str, float] = {}
        self._shutdowns: dict[str, float] = {}
        self._undefined: set[str] = set()

    def reconcile(self, vmi: Object) -> None:
        cluster = self.cluster
        pods = [
            p for p in cluster.all("Pod") if labels_of(p).get(launcher.CREATED_BY) == uid_of(vmi)
        ]
        pod = next((p for p in pods if launcher.PROVISIONING not in annotations_of(p)), None)
        running = dig(vmi, "status.phase") == "Running"
        if not is_deleting(vmi):
            vmi = cluster.set_finalizer(vmi, FINALIZER, True)
        if has_ended(vmi) or (is_deleting(vmi) and (not running or cluster.faults.guest_vanishes)):
            self._power_off(vmi)
            for leftover in pods:
                cluster.delete(leftover)
            if is_deleting(vmi) and not pods:
                cluster.set_finalizer(vmi, FINALIZER, False)
        elif running:
            self._run(vmi, pod)
        elif pod and has_ended(pod):
            self._finish(vmi, clean=False)
        elif cluster.faults.request_dropped and dig(vmi, "spec.domain.devices.gpus"):
            cluster.patch(vmi, {"spec": {"domain": {"devices": {"gpus": None}}}})
        elif pod and cluster.faults.guest_fails_to_start:
            self._finish(vmi, clean=False)
        else:
            try:
                self._start(vmi, pod or self._create_pod(vmi, pods))
            except NotYet as wait:
                self._report_wait(vmi, pod, *wait.args)

    def _report_wait(self, vmi: Object, pod: Object | None, *problem: str) -> None:
        conditions = [NOT_READY]
        if problem:
            reason, message = problem
            self.cluster.event(vmi, "Warning", reason, message)
            if reason == SYNC_FAILED:
                reason = "Synchronizing with the Domain failed."
            conditions.append(condition("Synchronized", False, reason, message))
            if message == OVERDUE:  # virt-handler takes the starting domain for a dead one
                self.cluster.event(vmi, "Normal", "Deleted", "Signaled Deletion")
        for seen in dig(pod, "status.conditions", []):
            if seen.get("reason") == "Unschedulable":
                conditions.append(condition("PodScheduled", False, seen["reason"], seen["message"]))
        phase = "Scheduled" if holds(pod, "Ready") else "Scheduling" if pod else "Pending"
        self.cluster.set_status(vmi, {"phase": phase, "conditions": conditions})

    def _create_pod(self, vmi: Object, provisioning_pods: list[Object]) -> Object:
        cluster, configuration = self.cluster, kubevirt_configuration(self.cluster)
        _check_permitted(vmi, configuration)
        claims, phases = self._disks(vmi)
        emulation = dig(configuration, "developerConfiguration.useEmulation", False)
        if "WaitForFirstConsumer" in phases:
            if not provisioning_pods:
                cluster.create(launcher.launcher_pod(vmi, claims, emulation, cluster.faults, True))
            raise NotYet
        for pod in provisioning_pods:
            cluster.delete(pod)
        if provisioning_pods or phases - {"Succeeded"}:
            raise NotYet
        claims += self._persistent_state(vmi, configuration)
        pod = cluster.create(launcher.launcher_pod(vmi, claims, emulation, cluster.faults))
        cluster.event(
            vmi, "Normal", "SuccessfulCreate", f"Created virtual machine pod {name_of(pod)}"
        )
        return pod

    def _disks(self, vmi: Object) -> tuple[list[str], set[str]]:
        """The claims that the instance uses, and the phases of their DataVolumes."""
        claims, phases = [], set()
        for volume in dig(vmi, "spec.volumes", []):
            if name := claim_of(volume):
                claims.append(name)
                if data_volume := self.cluster.get("DataVolume", name, namespace_of(vmi)):
                    phases.add(dig(data_volume, "status.phase", ""))
                elif not self.cluster.get("PersistentVolumeClaim", name, namespace_of(vmi)):
                    raise NotYet(
                        "FailedPvcNotFound", f"PVC {namespace_of(vmi)}/{name} does not exist"
                    )
        return claims, phases

    def _persistent_state(self, vmi: Object, configuration: Object) -> list[str]:
        domain, label = vmi["spec"]["domain"], STATE_LABEL
        if not (
            dig(domain, "devices.tpm.persistent")
            or dig(domain, "firmware.bootloader.efi.persistent")
        ):
            return []
        for claim in self.cluster.all("PersistentVolumeClaim"):
            ours = (namespace_of(claim), labels_of(claim).get(label)) == (
                namespace_of(vmi),
                name_of(vmi),
            )
            if ours and not is_deleting(claim):
                return [name_of(claim)]
        spec: Object = {
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": "10Mi"}},
        }
        if storage_class := configuration.get("vmStateStorageClass"):
            spec |= {"accessModes": ["ReadWriteMany"], "storageClassName": storage_class}
        owner = self.cluster.get("VirtualMachine", name_of(vmi), namespace_of(vmi)) or vmi
        meta = {"generateName": f"{label}-{name_of(vmi)}-", "labels": {label: name_of(vmi)}}
        claim = new(
            "PersistentVolumeClaim", "", namespace_of(vmi), meta | owned_by(owner), spec=spec
        )
        return [name_of(self.cluster.create(claim))]

    def _start(self, vmi: Object, pod: Object) -> None:
        if not holds(pod, "Ready"):
            raise NotYet
        machine = self.machines[pod["spec"]["nodeName"]]
        folder = machine.path(launcher.folder_of(uid_of(vmi)))
        if not (folder / "environ").exists():
            self.cluster.again(0.1)
            raise NotYet
        if uid_of(vmi) not in self._guests:
            user_data = self._user_data(vmi)
            self._await_qemu(vmi)
            variables = [v.partition("=") for v in (folder / "environ").read_text().split("\0")]
            given = [value for name, _, value in variables if "PCI_RESOURCE_" in name]
            try:
                _check_display(vmi, any(name.startswith("MDEV_") for name, _, _ in variables))
                cards = [address for value in given for address in value.split(",")]
                self._guests[uid_of(vmi)] = self._boot(vmi, pod, folder, cards, user_data)
            except OSError as error:
                self.cluster.again(5)
                raise NotYet(
                    SYNC_FAILED, f"server error. command SyncVMI failed: {error}"
                ) from error
        self.cluster.event(vmi, "Normal", "Started", "VirtualMachineInstance started.")
        self._run(vmi, pod)

    def _boot(
        self, vmi: Object, pod: Object, folder: Path, cards: list[str], user_data: str
    ) -> Guest:
        machine, first = self.machines[pod["spec"]["nodeName"]], dig(vmi, "spec.volumes", [{}])[0]
        if not (self.use_qemu and claim_of(first)):
            guest = Guest(machine, folder, cards)
            is_efi = "efi" in dig(vmi, "spec.domain.firmware.bootloader", {})
            guest.boot(
                user_data, self.cluster.faults, dig(first, "containerDisk.image", ""), is_efi
            )
            return guest
        folders, state = {}, None
        for name in claims_of(pod).values():
            claim = self.cluster.api.get("PersistentVolumeClaim", name, namespace_of(vmi))
            volume = self.cluster.api.get("PersistentVolume", claim["spec"]["volumeName"])
            folders[name] = machine.path(volume["spec"]["hostPath"]["path"])
            if STATE_LABEL in labels_of(claim):
                state = folders[name]
        real = QemuGuest(machine, folder, cards)
        try:
            real.start(vmi, folders, state, user_data, self._answer_files(vmi), self.cluster.wake)
        except OSError:
            real.power_off(self.cluster.faults)
            raise
        return real

    def _answer_files(self, vmi: Object) -> dict[str, bytes]:
        for volume in dig(vmi, "spec.volumes", []):
            if name := dig(volume, "sysprep.secret.name"):
                if not (secret := self.cluster.api.get("Secret", name, namespace_of(vmi))):
                    raise OSError(f'secret "{name}" not found')
                return {key: base64.b64decode(value) for key, value in secret["data"].items()}
        return {}

    def _await_qemu(self, vmi: Object) -> None:
        began = self._starts.setdefault(uid_of(vmi), time.monotonic())
        if (left := began + self.cluster.faults.guest_start_overruns - time.monotonic()) > 0:
            self._undefined.add(uid_of(vmi))
            self.cluster.again(left)
            raise NotYet(SYNC_FAILED, OVERDUE)

    def _user_data(self, vmi: Object) -> str:
        for volume in dig(vmi, "spec.volumes", []):
            source = volume.get("cloudInitNoCloud") or volume.get("cloudInitConfigDrive") or {}
            encoded = source.get("userDataBase64")
            if name := dig(source, "secretRef.name"):
                if not (secret := self.cluster.api.get("Secret", name, namespace_of(vmi))):
                    self.cluster.again(1)
                    raise NotYet("FailedMount", f'secret "{name}" not found')
                encoded = dig(secret, "data.userdata") or dig(secret, "data.userData")
            if source:
                return base64.b64decode(encoded).decode() if encoded else source.get("userData", "")
        return ""

    def _run(self, vmi: Object, pod: Object | None) -> None:
        is_stopping = uid_of(vmi) in self._shutdowns
        has_pod = pod and not has_ended(pod) and not is_deleting(pod)
        guest = self._guests.get(uid_of(vmi))
        if not guest or not (has_pod or is_stopping):
            self._finish(vmi, clean=False)
        elif isinstance(guest, QemuGuest) and guest.has_ended:
            self._finish(vmi, clean=guest.shut_down_cleanly)
        elif is_deleting(vmi) or not pod:
            self._shut_down(vmi)
            if pod:  # at the start of the stop; its grace period outlasts the guest's
                self.cluster.delete(pod)
        else:
            node, address = pod["spec"]["nodeName"], pod["status"]["podIP"]
            conditions = [condition("Ready", True)]
            if launcher.devices_of(vmi):
                conditions.append(condition("LiveMigratable", False, "HostDeviceNotLiveMigratable"))
            has_agent = not isinstance(guest, QemuGuest) or guest.has_agent
            if has_agent and not self.cluster.faults.no_agent:
                conditions.append(condition("AgentConnected", True))
            conditions += [c for c in dig(vmi, "status.conditions", []) if c["type"] == "Paused"]
            status = {"phase": "Running", "nodeName": node, "activePods": {uid_of(pod): node}}
            interface = {"name": "default", "ipAddress": address, "ipAddresses": [address]}
            interface["infoSource"] = "domain"
            lease = self.cluster.faults.lan_lease
            leased = {"ipAddress": lease, "ipAddresses": [lease]} if lease and has_agent else {}
            others = (each for each in vmi["spec"].get("networks", []) if "multus" in each)
            interfaces = [
                interface,
                *({"name": each["name"], "infoSource": "domain", **leased} for each in others),
            ]
            self.cluster.set_status(
                vmi, status | {"conditions": conditions, "interfaces": interfaces}
            )

    def _shut_down(self, vmi: Object) -> None:
        self.cluster.event(vmi, "Normal", "ShuttingDown", "Signaled Graceful Shutdown")
        ignored, grace = self.cluster.faults.guest_ignores_shutdown, launcher.grace_of(vmi)
        began = self._shutdowns.setdefault(uid_of(vmi), time.monotonic())
        if isinstance(guest := self._guests[uid_of(vmi)], QemuGuest):
            if time.monotonic() < began + grace:
                guest.ask_to_shut_down()
                self.cluster.again(REPEAT_SHUTDOWN_SECONDS)
            else:
                self._finish(vmi, clean=False)
            return
        left = began + min(ignored or SHUTDOWN_SECONDS, grace) - time.monotonic()
        if left > 0:
            self.cluster.again(left)
        else:
            self._finish(vmi, clean=bool(grace) and not ignored)

    def _finish(self, vmi: Object, clean: bool) -> None:
        self._power_off(vmi)
        if clean:
            self._log_shutdown(vmi)
        # libvirt forgets an undefined domain as it stops, so virt-handler never sees why it did.
        clean = clean and uid_of(vmi) not in self._undefined
        if clean:
            self.cluster.event(
                vmi, "Normal", "Stopped", "The VirtualMachineInstance was shut down."
            )
        else:
            self.cluster.event(vmi, "Warning", "Stopped", "The VirtualMachineInstance crashed.")
        self.cluster.event(vmi, "Normal", "Deleted", "Signaled Deletion")
        status = {"phase": "Succeeded" if clean else "Failed", "conditions": [NOT_READY]}
        self.cluster.set_status(vmi, vmi.get("status", {}) | status)

    def _log_shutdown(self, vmi: Object) -> None:
        for pod in self.cluster.all("Pod"):
            if labels_of(pod).get(launcher.CREATED_BY) == uid_of(vmi):
                machine = self.machines[pod["spec"]["nodeName"]]
                with machine.path(f"/var/log/{uid_of(pod)}.log").open("a") as log:
                    print(json.dumps({"component": "virt-launcher", "msg": POWERED_OFF}), file=log)

    def _power_off(self, vmi: Object) -> None:
        if guest := self._guests.pop(uid_of(vmi), None):
            guest.power_off(self.cluster.faults)


def _check_display(vmi: Object, has_vgpu: bool) -> None:
    """A vGPU has a display unless told otherwise, and libvirt then wants a graphics device."""
    devices = dig(vmi, "spec.domain.devices", {})
    options = [gpu.get("virtualGPUOptions", {}) for gpu in devices.get("gpus", [])]
    chosen = [each["display"].get("enabled", True) for each in options if "display" in each]
    has_display = has_vgpu and options and any(chosen or [True])
    if has_display and devices.get("autoattachGraphicsDevice") is False:
        raise OSError("graphics device is needed for attribute value 'display=on' in <hostdev>")


def _check_permitted(vmi: Object, configuration: Object) -> None:
    """No webhook checks this: the instance is admitted, and then gets no pod."""
    if (permitted := configuration.get("permittedHostDevices")) is None:
        return
    names = {entry["resourceName"] for entries in permitted.values() for entry in entries}
    checked = launcher.devices_of(vmi)
    if "GPUsWithDRA" in dig(configuration, "developerConfiguration.featureGates", []):
        checked = dig(vmi, "spec.domain.devices.hostDevices", [])  # the gate exempts every GPU
    for device in checked:
        if "deviceName" in device and device["deviceName"] not in names:
            problem = (
                f"GPU {device['deviceName']} is not permitted in permittedHostDevices configuration"
            )
            raise NotYet("FailedCreate", f"failed to render launch manifest: {problem}")
