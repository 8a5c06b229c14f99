"""Replacing a guest's disk. How far that has come is read from the cluster, so it can resume.

The order is: a complete new disk, a clean stop, the swap, the old disk's removal, the start.
"""

from dataclasses import dataclass, field

from pyinfra_kubevirt.disks import volumes
from pyinfra_kubevirt.disks.guest_identity import identity_notes
from pyinfra_kubevirt.disks.vm_volumes import system_volume, volume_name, volumes_of
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.guests.check_changes import outdated_definition
from pyinfra_kubevirt.guests.check_first_boot import as_first_booted, efi_state_of
from pyinfra_kubevirt.guests.check_name_conflicts import foreign_volume
from pyinfra_kubevirt.guests.vm import boot_secrets, instance_of, vm_ref
from pyinfra_kubevirt.guests.windows.install_state import (
    Install,
    is_installing,
    noted_install,
    owing_install,
)
from pyinfra_kubevirt.objects import Object, Ref, dig, merged
from pyinfra_kubevirt.objects.cluster import SELECTED_NODE
from pyinfra_kubevirt.objects.run_state import is_stopped
from pyinfra_kubevirt.operations.common.converge import CDI, require
from pyinfra_kubevirt.operations.common.ownership import claimable
from pyinfra_kubevirt.operations.disks import record as record_steps
from pyinfra_kubevirt.operations.disks.golden import Import, mismatches, plan_imports, run_import
from pyinfra_kubevirt.operations.disks.sources import staleness
from pyinfra_kubevirt.operations.disks.volumes import (
    Holdings,
    bytes_of,
    discard,
    home_node,
    room,
    wait_complete,
)
from pyinfra_kubevirt.operations.guests import hardware, power, reimport_record
from pyinfra_kubevirt.operations.guests import reimport_record as record
from pyinfra_kubevirt.operations.guests.placement import (
    guests_here,
    guests_left_out,
    guests_of_the_cluster,
)
from pyinfra_kubevirt.operations.guests.power import existing
from pyinfra_kubevirt.operations.guests.windows import media
from pyinfra_kubevirt.runtime import Change, Session, Steps, step
from pyinfra_kubevirt.settings.guests import Guest

# Written together with the swap and removed last, so that a resumed run does not swap again.
_REPLACED = "pyinfra-kubevirt/replaced-disk"


@dataclass(frozen=True)
class Rebuild:
    vm: Ref
    old: Ref
    old_volume: Object | None
    """The old disk's DataVolume or claim. None if the disk is gone, and then nothing is deleted."""
    fresh_image: Import | None = None
    new: Object | None = None
    """The new disk's DataVolume. None once the swap has been made."""
    has_stale_copy: bool = False
    """An earlier attempt left a volume with the new disk's name, which cannot be used."""
    secrets: list[Object] = field(default_factory=list, repr=False)
    """The boot Secrets that differ from the settings. Only the new disk's first boot reads them."""
    awaits_install: bool = False
    """The guest stays off, since stage 07 must first give it the CDs of an unattended install."""

    def __str__(self) -> str:
        steps = [str(self.fresh_image)] if self.fresh_image else []
        if self.new:
            if self.has_stale_copy:
                steps.append(f"DELETE {Ref.of(self.new)}, an unused copy from an earlier attempt")
            origin = dig(self.new, "spec", "source", "pvc", "name", default="a blank disk")
            steps.append(f"copy {origin} to {Ref.of(self.new)}")
            steps += [f"store the settings' text in {Ref.of(each)}" for each in self.secrets]
            steps.append("shut the guest down if it runs, and give it that disk")
        if self.old_volume:
            made = dig(self.old_volume, "metadata", "creationTimestamp")
            size = volumes.present_size(self.old_volume)
            steps.append(
                f"DELETE {self.old} ({size}, in use since {made}): "
                "everything that the guest has written is lost"
            )
        elif not self.new:
            steps.append(
                "keep the new disk that an interrupted run attached to the guest; running stage 14 "
                "again afterwards erases that disk"
            )
        steps.append(
            "leave the guest off until deploys/site.py installs Windows"
            if self.awaits_install
            else "start the guest again if it was running"
        )
        verb = "rebuild" if self.new else "finish rebuilding"
        return "\n    ".join([f"{verb} the disk of guest {self.vm.name}:", *steps])


def is_rebuilt(vm: Object, earlier_disk: str | None) -> bool:
    """Whether the run that is being resumed has finished with this guest."""
    is_under_way = record.is_unfinished(vm) or dig(vm, "metadata", "annotations", _REPLACED)
    return earlier_disk not in (None, volume_name(system_volume(vm))) and not is_under_way


def plan_rebuild(
    session: Session, held: Holdings, guest: Guest, earlier_disk: str | None = None
) -> Rebuild:
    """Plan the rebuild of a guest's disk, or refuse if that is not safe.

    `earlier_disk` is the disk that the guest had when the run that is being resumed began.
    """
    ref = vm_ref(session.settings, guest)
    vm = power.existing(session.cluster_handle, ref)
    awaits_install = guest.unattended is not None
    if guest.is_installed_from_cd and not awaits_install:
        raise Refusal.of(
            "no-golden-disk",
            f"guest {guest.name} is installed from a CD, so there is no disk to rebuild it from",
            "Give the guest unattended or a disk image, or install again from the CD by hand. "
            "Each way, what is on its disk is lost.",
        )
    first, current = volumes.disk_name(guest), held.disk(guest)
    replaced = dig(vm, "metadata", "annotations", _REPLACED)
    old = held.ref(replaced if replaced not in (None, current) else current)
    old_volume = held.volumes.get(old.name) or held.claims.get(old.name)
    if taken := held.foreign(old.name):
        raise Refusal(foreign_volume(taken, f"the disk that guest {guest.name} would lose"))
    _require_unshared(held, guest, old.name)
    if old.name != current:
        _require_detached(vm, old)
        return Rebuild(ref, old, old_volume, awaits_install=awaits_install)
    # The interrupted run's new disk is replaced again only if the guest could not start from it.
    if earlier_disk not in (None, current) and not dig(vm, "status", "startFailure"):
        return Rebuild(ref, held.ref(earlier_disk or ""), None, awaits_install=awaits_install)
    new = held.ref(volumes.successor(first, current))
    _require_unshared(held, guest, new.name)
    vmi = session.cluster.get(instance_of(ref))
    _require_spare(held, new, [*volumes_of(vm), *_in_use(vmi)])
    _, too_late = as_first_booted(guest, vm, None, efi_state_of(guest, held.claims.values()))
    session.judge([*(() if awaits_install else outdated_definition(guest, vm)), *too_late])
    secrets = _changed_secrets(session, guest)
    # Pick the node now: the copy must be complete before the old disk is deleted, so it cannot wait
    # for its guest to be scheduled.
    claim = session.cluster.get(volumes.claim_of(old))
    node = (
        home_node(session) or volumes.note(claim, SELECTED_NODE) or dig(vmi, "status", "nodeName")
    )
    copy, fresh = _new_disk(session, held, guest, new, node)
    copy = merged(copy, {"metadata": {"annotations": identity_notes(vm, None)}})
    copy = volumes.bound_at_once(owing_install(copy) if awaits_install else copy)
    wanted = volumes.in_class(copy, session.settings.volume_class)
    left = held.volumes.get(new.name)
    is_stale = left is not None and not _is_usable(left, wanted)
    return Rebuild(ref, old, old_volume, fresh, wanted, is_stale, secrets, awaits_install)


def _new_disk(
    session: Session, held: Holdings, guest: Guest, new: Ref, node: str | None
) -> tuple[Object, Import | None]:
    """Return the new disk's DataVolume, and the import that must come before it."""
    if guest.unattended:
        # The old disk must not go for an install that could not be made.
        session.judge(media.install_faults(session, held, guest))
    if guest.is_installed_from_cd:
        blank = volumes.blank_disk(guest, new, node)
        session.judge(
            room(session, {"new disk": bytes_of([blank]) * (new.name not in held.volumes)})
        )
        return blank, None
    golden = held.golden(guest)
    if golden is None or staleness(session, guest, golden):
        (fresh,) = plan_imports(session, held, [guest], replacing_disks=True)
        return volumes.clone(new, fresh.volume, node), fresh
    session.judge(mismatches(guest, golden))
    if new.name not in held.volumes:
        session.judge(room(session, {"new disk": bytes_of([golden])}))
    return volumes.clone(new, golden, node), None


def run_rebuild(session: Session, plan: Rebuild) -> None:
    client = session.cluster
    if plan.fresh_image:
        run_import(session, plan.fresh_image)
    if plan.new:
        if plan.has_stale_copy:
            discard(session, Ref.of(plan.new))
        if client.get(Ref.of(plan.new)) is None:
            client.apply(plan.new)
        wait_complete(session, [plan.new])
        for secret in plan.secrets:
            client.apply(secret)
        vm = power.existing(session.cluster_handle, plan.vm)
        vmi, cluster = client.get(instance_of(plan.vm)), session.cluster_handle
        if not (plan.awaits_install or is_stopped(vm, vmi)):
            hardware.require_usb_devices(session, vm)
            power.promise_start(client, vm)
        # A forced shutdown does not matter here, since the guest's disk is about to be deleted.
        is_deaf = plan.awaits_install and (
            is_installing(vmi) or power.has_no_system(cluster, plan.vm)
        )
        power.stop(cluster, plan.vm, at_once=is_deaf)
        record_steps.add(session, [Ref.of(plan.new)])
        record_steps.refresh(session)
        _swap(session, plan, plan.new["metadata"]["name"])
    if plan.old_volume:
        # A guest that kept crashing may have been started again before the swap.
        if plan.old.name in _in_use(client.get(instance_of(plan.vm))):
            power.stop(session.cluster_handle, plan.vm)
        discard(session, plan.old)
    if was_running := power.is_owed_a_start(client.get(plan.vm)):
        power.keep_promise(session.cluster_handle, plan.vm)
    # Clear this before the wait: if the new disk does not start, the next run must make another.
    client.patch(plan.vm, {"metadata": {"annotations": {_REPLACED: None}}})
    vm, vmi = power.existing(session.cluster_handle, plan.vm), client.get(instance_of(plan.vm))
    if plan.awaits_install:
        session.log(f"Guest {plan.vm.name} has a new disk. Run deploys/site.py to install Windows")
    elif was_running or not (plan.new or is_stopped(vm, vmi)):
        power.wait_running(session.cluster_handle, plan.vm)
    record_steps.refresh(session)
    record.finish(session, plan.vm)


def _changed_secrets(session: Session, guest: Guest) -> list[Object]:
    def is_stored(secret: Object) -> bool:
        live = dig(session.cluster.get(Ref.of(secret)), "data", default={})
        return bool(secret["data"].items() <= live.items())

    wanted = claimable(session, boot_secrets(session.settings, guest))
    return [secret for secret in wanted if not is_stored(secret)]


def _in_use(vmi: Object | None) -> list[str]:
    return [volume_name(volume) for volume in dig(vmi, "spec", "volumes", default=[])]


def _require_spare(held: Holdings, new: Ref, attached: list[str]) -> None:
    """Refuse unless the new disk's name is free or belongs to an unused copy of ours.

    The rebuild deletes or reuses any volume that has this name.
    """
    live = held.volumes.get(new.name)
    origin = dig(live, "spec", "source", "pvc", "name", default="")
    is_unused = origin.startswith(volumes.GOLDEN_PREFIX) or noted_install(live) is Install.OWED
    if new.name in attached:
        problem = "the guest already has a disk of that name attached"
    elif taken := held.foreign(new.name):
        problem = f"{taken} exists and is not ours: this library did not create it"
    elif (live or held.has_bare_claim(new.name)) and not is_unused:
        problem = f"{new} exists and is not a copy of a golden volume"
    else:
        return
    raise Refusal.of(
        "disk-name-taken",
        f"the new disk would be {new.name}, but {problem}",
        "Clone it to a volume of another name, and check the clone. Only then detach and delete "
        f"{new.name}.",
    )


def _require_unshared(held: Holdings, guest: Guest, disk: str) -> None:
    users = [name for name, vm in held.machines.items() if disk in volumes_of(vm)]
    users += [name for name, vmi in held.instances.items() if disk in _in_use(vmi)]
    for name in users:
        if name != guest.name:
            raise Refusal.of(
                "disk-shared",
                f"{held.ref(disk)} is attached to VM {name}, which confirm_reimport does not name",
                "Detach it from that VM first.",
            )


def _require_detached(vm: Object, old: Ref) -> None:
    if old.name in volumes_of(vm):
        ref = Ref.of(vm)
        raise Refusal.of(
            "disk-shared",
            f"{old} was replaced by an interrupted run, and has been attached to {ref} since",
            "Detach it to have it deleted. To keep it: "
            f"kubectl -n {ref.namespace} annotate vm {ref.name} {_REPLACED}-",
        )


def _is_usable(live: Object, wanted: Object) -> bool:
    is_same = live["spec"]["source"] == wanted["spec"]["source"]
    return volumes.is_complete(live) and is_same and noted_install(live) is noted_install(wanted)


def _swap(session: Session, plan: Rebuild, new: str) -> None:
    vm = power.existing(session.cluster_handle, plan.vm)
    system = system_volume(vm)
    if volume_name(system) != plan.old.name:
        raise Refusal.of(
            "guest-name-taken",
            f"{plan.vm} was given another system disk while {plan.old.name} was being rebuilt",
            "Nothing was deleted. Run again with --dry to see the new plan.",
        )
    swapped = [
        {"name": volume["name"], "dataVolume": {"name": new}} if volume is system else volume
        for volume in vm["spec"]["template"]["spec"]["volumes"]
    ]
    spec: Object = {"template": {"spec": {"volumes": swapped}}}
    # A VM that was handed over may have a template from which KubeVirt would remake the old disk.
    if templates := vm["spec"].get("dataVolumeTemplates"):
        others = [each for each in templates if each["metadata"]["name"] != plan.old.name]
        spec["dataVolumeTemplates"] = others or None
    session.cluster.patch(
        plan.vm, {"metadata": {"annotations": {_REPLACED: plan.old.name}}, "spec": spec}
    )


@step
def reimport(session: Session) -> Steps:
    """Rebuild the disk of each guest that `confirm_reimport` names. What is on it is lost."""
    guests = {guest.name: guest for guest in guests_here(session)}
    confirmed = session.settings.confirm_reimport
    known = guests_of_the_cluster(session)
    if not confirmed or not set(confirmed) <= set(known):
        raise Refusal.of(
            "reimport-not-confirmed",
            f"this stage destroys a guest's disk, and confirm_reimport names "
            f"{', '.join(confirmed) or 'none'}; the guests are {', '.join(known)}",
            "Add --data confirm_reimport=NAME. With --dry it shows what would be lost.",
        )
    if left_out := guests_left_out(session, confirmed):
        raise Refusal.of(
            "host-left-out",
            f"confirm_reimport names {', '.join(left_out)}, whose host takes no part in this run",
            "Add that host to --limit, or drop --limit. If the host failed above, fix that first.",
        )
    if not (here := [name for name in dict.fromkeys(confirmed) if name in guests]):
        return
    require(session, CDI)
    held = Holdings(session, guests_here(session))
    earlier = reimport_record.earlier_disks(held.machines, confirmed)
    plans = []
    for name in here:
        if is_rebuilt(
            existing(session.cluster_handle, vm_ref(session.settings, guests[name])),
            earlier.get(name),
        ):
            session.log(
                f"Guest {name} was rebuilt by the run that this one resumes, and keeps its disk. "
                "To rebuild it once more, name only this guest in confirm_reimport."
            )
        else:
            plans.append(plan_rebuild(session, held, guests[name], earlier.get(name)))
    if plans:
        yield Change("\nand ".join(map(str, plans)))
        reimport_record.write(session, held.machines, confirmed)
        for plan in plans:
            run_rebuild(session, plan)
