"""Prepares the next boot: the IOMMU's options in GRUB, and the binding in the initramfs."""

from collections.abc import Iterator
from hashlib import sha256

from pyinfra_kubevirt.checks.host import FIXED_BY_HOST_STAGE
from pyinfra_kubevirt.facts.boot import BootSetup, InitramfsBinding
from pyinfra_kubevirt.findings import Finding, Refusal
from pyinfra_kubevirt.host import boot, grub, huge_pages, paths
from pyinfra_kubevirt.host.check_nvidia_loop import leaves_nvidia_no_card
from pyinfra_kubevirt.host.grub import BootEntry
from pyinfra_kubevirt.host.named_devices import named_devices, sysfs_place
from pyinfra_kubevirt.host.record import InitramfsEntry
from pyinfra_kubevirt.operations.common import files
from pyinfra_kubevirt.operations.host import initramfs
from pyinfra_kubevirt.runtime import Change, Session, Steps, step
from pyinfra_kubevirt.templates import render

Bound = dict[str, str]
"""The id of each function that our rule names, by address."""


def obstacles(session: Session) -> Iterator[Finding]:
    """Yield the findings that this module's steps would refuse with."""
    setup = session.fact(BootSetup)
    yield from boot.never_bound(session.host_state, session.functions_to_bind)
    if _grub_is_owed(session) and not setup.has_grub:
        options = " ".join(boot.iommu_options(session.host_state))
        yield Finding(
            "bootloader-unsupported",
            f"the IOMMU needs other kernel options, and there is no GRUB with {paths.GRUB_CONFIG}",
            f"In your boot loader, remove any iommu=off{options and ' and add '}{options}. "
            "Then reboot and run again.",
            is_waivable=False,
        )
    if _initramfs_is_owed(session, _bound_at_boot(session)):
        yield from boot.cannot_rebuild(setup, _next_boot(session))


def is_prepared(session: Session) -> bool:
    return not (_grub_is_owed(session) or _initramfs_is_owed(session, _bound_at_boot(session)))


@step
def iommu_options(session: Session) -> Steps:
    if not _grub_is_owed(session):
        return
    state, wanted = session.host_state, _grub_files(session)
    dropped = grub.turning_iommu_off(_next_boot(session).options)
    edits = [f"with {option}" for option in boot.iommu_options(state)]
    edits += [f"without {option}" for option in dropped]
    session.plan("iommu-off", "iommu-not-persistent")
    yield Change(
        f"update GRUB to boot {', '.join(edits) or 'as before'}", files.diffs(session, wanted)
    )
    _note_change(session, session.functions_to_bind)
    files.write(session, wanted)
    rebuild_menu(session, needs_iommu=True)


def rebuild_menu(session: Session, *, needs_iommu: bool) -> None:
    # Not update-grub: it overwrites the old file in place, and does not check for our options.
    staged = f"{paths.GRUB_CONFIG}.pyinfra-kubevirt"
    try:
        result = session.shell.attempt(files.logged(f"grub-mkconfig -o {staged}"))
        if not result.ok:
            raise _grub_failed(f"grub-mkconfig failed:\n{result.tail}")
        config = session.shell.read(f"cat {staged}", doing="reading GRUB's new menu", secret=True)
        entry = grub.next_boot(config, session.fact(BootSetup).grub_environment)
        if entry is None:
            raise _grub_failed("GRUB's default entry would boot no Linux kernel")
        if needs_iommu and not boot.boots_with_iommu(session.host_state, entry.options):
            booted = " ".join(entry.options)
            raise _grub_failed(
                f"despite {paths.GRUB_DROP_IN}, GRUB's default entry would boot with: {booted}\n"
                "A later file in that folder, or a custom entry, overrides it."
            )
        files.promote(session, staged, paths.GRUB_CONFIG)
    finally:
        session.shell.attempt(f"rm -f {staged} {staged}.new")


@step
def nvidia_guard(session: Session) -> Steps:
    """Stop udev from reloading NVIDIA's driver endlessly, even if the driver is installed later."""
    taken = session.functions_to_bind
    if taken and leaves_nvidia_no_card(session.host_state, taken):
        wanted: files.Wanted = {paths.NVIDIA_GUARD: render("nvidia-guard.rules")}
        description = "keep udev from reloading NVIDIA's driver, which is left with no card"
    else:
        wanted = files.withdrawn(session, paths.NVIDIA_GUARD)
        description = "remove the guard against reloading NVIDIA's driver"
    if files.differing(session, wanted):
        session.plan("nvidia-reload-loop")
        yield Change(description, files.diffs(session, wanted))
        # udev notices a new rule by itself, so a loop that is running ends within seconds.
        files.write(session, wanted)


@step
def binding(session: Session) -> Steps:
    yield from bind_at_boot(session, _bound_at_boot(session), session.functions_to_bind)


def bind_at_boot(session: Session, bound: Bound, chosen: boot.Functions) -> Steps:
    if _initramfs_is_owed(session, bound):
        yield from _bind(session, _next_boot(session), bound, chosen)


def bind_in(session: Session, entry: BootEntry) -> Steps:
    """Give another kernel's initramfs the binding, if it is ours that binds the cards."""
    if not files.read_record(session).wrote(paths.UDEV_RULE):
        return
    bound = _bound_at_boot(session)
    if session.fact(InitramfsBinding, entry.initramfs) != _digest(session, bound):
        yield from _bind(session, entry, bound, session.functions_to_bind)


def _bind(session: Session, entry: BootEntry, bound: Bound, chosen: boot.Functions) -> Steps:
    wanted = _binding_files(session, bound)
    session.judge(boot.cannot_rebuild(session.fact(BootSetup), entry))
    initramfs.require_own_previous(session, entry.initramfs)
    session.plan(*FIXED_BY_HOST_STAGE)
    yield Change(
        f"bind {', '.join(bound) or 'nothing'} to vfio-pci at boot: rebuild "
        f"{entry.initramfs}, keeping {entry.initramfs}.previous",
        files.diffs(session, wanted),
    )
    _note_change(session, chosen)
    files.write(session, wanted)
    initramfs.rebuild(session, entry, _digest(session, bound))
    with files.recording(session) as record:
        record.initramfs = listed_initramfs(session)


def listed_initramfs(session: Session) -> dict[str, InitramfsEntry]:
    """Return which binding the next boot's initramfs holds, by the image's path.

    Listing an image takes seconds, so the result is cached in the record.
    """
    path = _next_boot(session).initramfs
    image = session.fact(BootSetup).images.get(path)
    record = files.read_record(session)
    if image is None or paths.UDEV_RULE not in record.files:
        return {}
    known = record.initramfs.get(path)
    if known is None or known.stamp != image.stamp:
        known = InitramfsEntry(stamp=image.stamp, binding=session.fact(InitramfsBinding, path))
    return {path: known}


def _note_change(session: Session, chosen: boot.Functions) -> None:
    with files.recording(session) as record:
        boot.note_functions(record, session.host_state, chosen)
        record.prepared_in_boot = None


def _next_boot(session: Session) -> BootEntry:
    return session.fact(BootSetup).next_boot(session.host_state)


def _grub_files(session: Session) -> files.Wanted:
    options = boot.iommu_options(session.host_state)
    return {paths.GRUB_DROP_IN: render("grub.cfg", options=options)}


def _grub_is_owed(session: Session) -> bool:
    # Once we have written the drop-in, keep it: it may be the reason that the IOMMU is on.
    if files.read_record(session).wrote(paths.GRUB_DROP_IN) and files.differing(
        session, _grub_files(session)
    ):
        return True
    options = _next_boot(session).options
    return _needs_iommu(session) and not boot.boots_with_iommu(session.host_state, options)


def _bound_at_boot(session: Session) -> Bound:
    chosen = session.functions_to_bind
    return boot.bound_at_boot(session.host_state, chosen, files.read_record(session))


def _binding_files(session: Session, bound: Bound) -> files.Wanted:
    nothing = dict.fromkeys(paths.BINDING)
    if not bound:
        return nothing
    # The host's own drive may have the id of a guest's, so an id is not enough to tell them apart.
    devices = named_devices(session.host_state, session.settings).values()
    places = {each.address: sysfs_place(each) for each in devices if each.parents}
    hook, template = (
        (paths.DRACUT_MODULE, "dracut-module")
        if session.fact(BootSetup).uses_dracut
        else (paths.INITRAMFS_HOOK, "initramfs-hook")
    )
    return {
        **nothing,
        paths.UDEV_RULE: render("vfio.rules", functions=bound, places=places),
        hook: render(template, 0o755),
    }


def _digest(session: Session, bound: Bound) -> str:
    """Return the digest of the binding's files, computed as the hook or module computes it."""
    content = b"".join(file.content for file in _binding_files(session, bound).values() if file)
    return sha256(content).hexdigest() if content else ""


def _initramfs_is_owed(session: Session, bound: Bound) -> bool:
    if files.differing(session, _binding_files(session, bound)):
        return True
    held = next((entry.binding for entry in listed_initramfs(session).values()), "")
    return held != _digest(session, bound)


def _grub_failed(problem: str) -> Refusal:
    remedy = f"{initramfs.NO_REBOOT} Fix the cause and run again."
    return Refusal.of("grub-failed", problem, remedy)


def reasons_to_reboot(session: Session) -> list[str]:
    state, chosen = session.host_state, session.functions_to_bind
    return boot.reasons_to_reboot(state, chosen, _needs_iommu(session)) + pages_owed(session)


def pages_owed(session: Session) -> list[str]:
    """Describe the huge pages that the running host found no room for, and a boot will."""
    file = files.current(session, paths.CPUS_AND_PAGES)
    wanted = huge_pages.reserved_at_boot(file.text if file else "")
    is_about_to_change = session.is_planned("hugepages-missing")
    return [] if is_about_to_change else list(huge_pages.shortages(session.host_state, wanted))


def _needs_iommu(session: Session) -> bool:
    return bool(session.cards or session.functions_to_bind)
