"""Which volumes the guests have now, and waiting for new ones."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from pyinfra_kubevirt.addons.patches import LOCAL_PATH_CLASS
from pyinfra_kubevirt.addons.required import storage_part
from pyinfra_kubevirt.disks import volumes
from pyinfra_kubevirt.disks.check_image import room_for
from pyinfra_kubevirt.disks.guest_identity import SYSTEM_DISK
from pyinfra_kubevirt.disks.vm_volumes import system_volume, volume_name, volumes_of
from pyinfra_kubevirt.disks.volumes import is_our_volume
from pyinfra_kubevirt.facts.images import FreeSpace
from pyinfra_kubevirt.findings import Finding, Refusal
from pyinfra_kubevirt.guests.check_name_conflicts import foreign_machine, foreign_volume
from pyinfra_kubevirt.guests.service import service
from pyinfra_kubevirt.guests.vm import GUEST_LABEL, boot_secrets
from pyinfra_kubevirt.guests.windows.install_state import Install, has_install_cd, install_of
from pyinfra_kubevirt.host.eviction import kept_free
from pyinfra_kubevirt.host.paths import LOCAL_PATH
from pyinfra_kubevirt.kube.wait import status_with_pods, wait_gone, wait_until
from pyinfra_kubevirt.objects import Object, Ref, dig, quantity
from pyinfra_kubevirt.objects.labels import CDI_API, KUBEVIRT_API, is_ours
from pyinfra_kubevirt.objects.status import Phase, Status, failed, ready, worst
from pyinfra_kubevirt.operations.common.ownership import name_conflicts
from pyinfra_kubevirt.operations.disks import kept
from pyinfra_kubevirt.runtime import Session
from pyinfra_kubevirt.settings.further_disks import FurtherDisk
from pyinfra_kubevirt.settings.guests import Guest, ImageTarget

_SLOWEST_BYTES_A_SECOND = 5 << 20
_RESTARTS_TOLERATED = 2


class Holdings:
    """The volumes and VirtualMachines in the guests' namespace, by name, whoever owns them."""

    def __init__(self, session: Session, guests: Sequence[Guest]) -> None:
        self._session, self.guests = session, guests
        self.namespace = session.settings.vm_namespace
        self.volumes = self._by_name(session, CDI_API, "DataVolume")
        self.volumes |= {
            ref.name: each
            for each in kept.planned_volumes(session)
            if (ref := Ref.of(each)).namespace == self.namespace
        }
        self.claims = self._by_name(session, "v1", "PersistentVolumeClaim")
        self.machines = self._by_name(session, KUBEVIRT_API, "VirtualMachine")
        self.instances = self._by_name(session, KUBEVIRT_API, "VirtualMachineInstance")

    def ref(self, name: str) -> Ref:
        return volumes.volume_ref(self.namespace, name)

    def foreign(self, name: str) -> Ref | None:
        """Return the DataVolume or claim of this name if it is someone else's, or else None."""
        volume = self.volumes.get(name)
        if is_our_volume(volume, self.claims.get(name)):
            return None
        is_bare = volume is None or is_ours(volume)
        return volumes.claim_of(self.ref(name)) if is_bare else self.ref(name)

    def has_bare_claim(self, name: str) -> bool:
        """Whether a claim of this name is ours and has no DataVolume, as after a hand-over."""
        claim = self.claims.get(name)
        return claim is not None and is_ours(claim) and not claim["metadata"].get("ownerReferences")

    def golden(self, target: ImageTarget) -> Object | None:
        """Return the newest complete golden volume for this image and disk size, or None."""
        series = volumes.our_generations(golden_name(self._session, target), self.volumes)
        complete = [each for name in series if volumes.is_complete(each := self.volumes[name])]
        return complete[-1] if complete else None

    def golden_of_any_size(self, target: ImageTarget) -> Object | None:
        """Like `golden`, but also accept the volume that a disk came from before it grew."""
        names = volumes.goldens_of_any_size(target, worker_name(self._session), self.volumes)
        complete = [each for name in names if volumes.is_complete(each := self.volumes[name])]
        return self.golden(target) or (complete[-1] if complete else None)

    def install(self, guest: Guest) -> Install:
        disk = self.disk(guest)
        # A bare claim holds a disk that was handed over, and so is not a new one.
        is_new = self.is_to_be_made(guest, disk) and not self.has_bare_claim(disk)
        return install_of(guest, None if is_new else self.volumes.get(disk, {}))

    def volumes_for(self, guest: Guest) -> list[str]:
        """Return the names of all volumes that the guest's settings attach to it."""
        return [
            self.disk(guest),
            *[volumes.cd_name(guest)] * has_install_cd(guest, self.install(guest)),
            *(volumes.further_name(guest.name, each.name) for each in guest.disks),
        ]

    def missing_disks(self, guest: Guest) -> list[FurtherDisk]:
        """Return the guest's further disks that have no DataVolume yet, or only a failed one."""
        return [
            each
            for each in guest.disks
            if self.is_to_be_made(guest, volumes.further_name(guest.name, each.name))
        ]

    def is_to_be_made(self, guest: Guest, name: str) -> bool:
        """Whether a volume is absent, or has failed before the guest ever had it."""
        live, vm = self.volumes.get(name), self.machines.get(guest.name)
        was_attached = vm and (name in volumes_of(vm) or not volumes.further_disk_of(name))
        # CDI also fails a volume whose claim has lost its storage, and that one has held data.
        is_lost = dig(self.claims.get(name), "status", "phase") == "Lost"
        has_failed = dig(live, "status", "phase") == "Failed" and not is_lost
        return live is None or (has_failed and not was_attached)

    def disks(self, guest: Guest) -> list[str]:
        return volumes.our_generations(volumes.disk_name(guest), self.volumes)

    def disk(self, guest: Guest) -> str:
        """Return the name of the guest's system disk, as its VM or a reset's note gives it.

        With neither, return our oldest disk for the guest: a newer disk is a copy that was never
        booted.
        """
        first, vm = volumes.disk_name(guest), self.machines.get(guest.name)
        if vm is None:
            disks = self.disks(guest)
            noted = [
                each for each in disks if volumes.note(self.volumes[each], SYSTEM_DISK) == each
            ]
            return next(iter(noted + disks), first)
        if not is_ours(vm):
            raise Refusal(foreign_machine(vm, [*self.volumes]))
        if volumes.generation(first, name := volume_name(system_volume(vm))):
            return name
        raise Refusal.of(
            "guest-name-taken",
            f"{Ref.of(vm)} boots from {name or 'no volume'}, and not from {first}",
            f"Give the guest another name, or make {first} that VM's system disk again.",
        )

    def conflicts(self, guest: Guest) -> Iterator[Finding]:
        """Yield a finding for each foreign VM, instance or volume with a name the guest needs."""
        vm, vmi = self.machines.get(guest.name), self.instances.get(guest.name)
        if vmi and not vm and GUEST_LABEL not in dig(vmi, "metadata", "labels", default={}):
            problem = f"{Ref.of(vmi)} exists and is not ours: this library did not create it"
            remedy = "Give the guest another name."
            yield Finding("guest-name-taken", problem, remedy, is_waivable=False)
        for name in self.volumes_for(guest):
            # A volume that our VM already has may stay, since nothing is written to it.
            is_in_use = vm and name in volumes_of(vm) and name in self.volumes
            if (ref := self.foreign(name)) and not is_in_use:
                yield foreign_volume(ref, f"a disk of guest {guest.name}")

    def _by_name(self, session: Session, api_version: str, kind: str) -> dict[str, Object]:
        if not self.guests:
            return {}
        found = session.objects.list(api_version, kind, self.namespace)
        return {each["metadata"]["name"]: each for each in found}


def golden_name(session: Session, target: ImageTarget) -> str:
    return volumes.golden_name(target, worker_name(session))


def worker_name(session: Session) -> str:
    """Return the node's name on a worker, which has golden volumes of its own, and else ""."""
    return session.node_name if session.is_worker else ""


def require_own_names(session: Session, held: Holdings) -> None:
    """Refuse if a guest would take over objects of someone else's, and list them all."""
    settings = session.settings
    findings: list[Finding] = []
    objects: list[Object] = []
    for guest in held.guests:
        objects += [service(settings, guest), *boot_secrets(settings, guest)]
        try:
            findings += held.conflicts(guest)
        except Refusal as refusal:
            findings += refusal.findings
    if findings := findings + name_conflicts(session, objects):
        raise Refusal(*findings)


def home_node(session: Session) -> str | None:
    """Return the node on which to make new volumes, or None if several nodes may get the guest."""
    names = session.node_names
    return names[0] if len(names) == 1 else None


def bytes_of(wanted: Iterable[Object]) -> int:
    return sum(quantity(volumes.size_of(volume)) for volume in wanted)


def room(session: Session, needs: dict[str, int]) -> Iterator[Finding]:
    """Yield findings if the host lacks the disk space for `needs`.

    Only local-path is checked, since no other storage's free space can be seen from the host.
    """
    settings = session.settings
    if not session.sees_host or settings.volume_class not in (None, LOCAL_PATH_CLASS):
        return
    if not (session.is_planned("cluster-absent") or session.is_planned("storage-absent")):
        part = storage_part(settings)
        classes = filter(part.matches, session.cluster.list(part.api_version, part.kind))
        if not any(each["provisioner"].endswith("/local-path") for each in classes):
            return
    space = session.fact(FreeSpace, LOCAL_PATH)
    if space.total:
        state = session.host_state
        reserve = kept_free(state, settings, LOCAL_PATH)
        yield from room_for(
            needs, LOCAL_PATH, space.free, reserve, state.filesystems.get(LOCAL_PATH)
        )


def volume_status(session: Session, ref: Ref) -> Status:
    """Return a volume's status, which is "failed" once CDI has failed a few times.

    CDI itself retries a bad URL or a full disk for ever.
    """
    status = status_with_pods(session.cluster, ref)
    is_unplaced = not status.is_ready and home_node(session) is None
    if is_unplaced and volumes.awaits_guest(session.cluster.get(ref)):
        return ready()
    if status.phase is Phase.STUCK:
        restarts = dig(session.cluster.get(ref), "status", "restartCount", default=0)
        if restarts >= _RESTARTS_TOLERATED:
            return failed(f"{status.reason} (CDI has tried {restarts + 1} times)")
    return status


def wait_complete(
    session: Session, wanted: list[Object], judge: Callable[[Session, Ref], Status] = volume_status
) -> None:
    refs = [Ref.of(volume) for volume in wanted]
    wait_until(
        session.cluster,
        lambda: worst([judge(session, ref) for ref in refs]),
        what=f"CDI to fill {', '.join(ref.name for ref in refs)}",
        timeout=session.settings.wait_timeout + bytes_of(wanted) / _SLOWEST_BYTES_A_SECOND,
        wake_on=refs,
        code="import-failed",
        remedy="Fix the cause above and run again. No disk in use was touched.",
    )


def discard(session: Session, ref: Ref) -> None:
    """Delete our volume and its data. The claim must be gone too before its name is reused."""
    claim = volumes.claim_of(ref)
    if not is_our_volume(session.cluster.get(ref), session.cluster.get(claim)):
        raise Refusal(foreign_volume(ref, "a volume that was to be deleted"))
    session.cluster.delete(ref)
    session.cluster.delete(claim)
    wait_gone(session.cluster, [ref, claim], timeout=session.settings.wait_timeout)
