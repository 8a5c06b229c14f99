"""The second half of a reset: the host's files, packages and boot, as the record has them."""

from collections.abc import Iterator
from dataclasses import replace
from shlex import join, quote

from pyinfra_kubevirt.cluster import node, packages
from pyinfra_kubevirt.facts.boot import BootSetup
from pyinfra_kubevirt.facts.digest import FileDigests
from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.host import boot, paths
from pyinfra_kubevirt.host.binding import is_bound_at_boot
from pyinfra_kubevirt.host.files import File
from pyinfra_kubevirt.host.record import SwapEntry
from pyinfra_kubevirt.operations.cluster import apt
from pyinfra_kubevirt.operations.cluster.node import node_state, refresh_trust
from pyinfra_kubevirt.operations.common import files
from pyinfra_kubevirt.operations.host import boot as boot_steps
from pyinfra_kubevirt.runtime import Change, Session, Steps, step

_OF_THE_BOOT = (*paths.BINDING, paths.GRUB_DROP_IN, paths.GRUB_CONFIG)


@step
def huge_pages_freed(session: Session) -> Steps:
    if before := files.read_record(session).huge_pages_before:
        yield Change("free the guests' huge pages")
        session.shell.attempt("\n".join(f"echo {n} >{quote(path)}" for path, n in before.items()))
        with files.recording(session) as record:
            record.huge_pages_before = {}


@step
def files_restored(session: Session) -> Steps:
    record = files.read_record(session)
    listed = [
        path
        for path in filter(record.wrote, record.files)
        if path not in (*_OF_THE_BOOT, paths.FSTAB) and not path.endswith(".previous")
    ]
    to_undo, edited = _sorted_out(session, listed)
    session.judge(_left_alone(session, edited))
    done = [path for path in listed if path not in edited]
    # Only our marks come out: the user may have added filesystems since.
    fstab = files.current(session, paths.FSTAB) if record.wrote(paths.FSTAB) else None
    wanted = (
        {paths.FSTAB: File.of(fstab.text.replace(node.SWAP_MARK, ""), fstab.mode)} if fstab else {}
    )
    if not (done or wanted):
        return
    actions = [f"{'restore' if record.files[p].original else 'remove'} {p}" for p in to_undo]
    actions += ["turn swap on again"] * bool(record.swap.active_before)
    yield Change("\n    ".join(["undo our files:", *actions]), files.diffs(session, wanted))
    files.undo(session, to_undo)
    files.write(session, wanted)
    session.shell.run("systemctl daemon-reload", doing="reloading systemd")
    if paths.KUBELET_POLICY in done:
        session.shell.attempt(f"rmdir -p {paths.KUBELET_POLICY_FOLDER}")
    if paths.PRIVATE_CA in done:
        refresh_trust(session)
    if {*done} & {*paths.READ_BY_CONTAINERD}:
        session.shell.attempt("systemctl try-restart containerd")
    if record.swap.active_before:
        session.shell.attempt("swapon --all")
    with files.recording(session) as record:
        record.files = {p: e for p, e in record.files.items() if p not in (*done, *wanted)}
        record.swap, record.sysctls_before = SwapEntry(), {}


@step
def packages_removed(session: Session) -> Steps:
    record, state = files.read_record(session), node_state(session)
    if not (record.packages or record.enabled_before):
        return
    added = [name for name, entry in record.packages.items() if entry.version_before is None]
    in_use = ["containerd"] * bool(state.containerd.other_users)
    spare = _needed_by_nothing_else(session, [name for name in added if name not in in_use])
    unhold = [
        name
        for name in packages.KUBERNETES
        if name in state.packages and name in record.packages
        if not record.packages[name].held_before
    ]
    idle = [
        name for name, was_on in record.enabled_before.items() if not (was_on or name in in_use)
    ]
    actions = [f"purge {', '.join(spare)}"] * bool(spare)
    actions += [f"stop holding {name}" for name in unhold if name not in spare]
    actions += [f"disable {name}" for name in idle if name not in spare]
    if left := [name for name in added if name not in spare]:
        actions.append(f"leave {', '.join(left)} (needed by other software, or gone already)")
    yield Change("; ".join(actions) or "forget the packages")
    session.shell.attempt(
        "\n".join(f"systemctl disable --quiet --now {name}" for name in idle) or ":"
    )
    if unhold:
        apt.run(session, f"apt-mark unhold {join(unhold)}", "releasing the packages")
    apt.purge(session, spare)
    with files.recording(session) as record:
        record.packages, record.enabled_before = {}, {}


@step
def binding_removed(session: Session) -> Steps:
    if files.read_record(session).wrote(paths.UDEV_RULE):
        yield from boot_steps.bind_at_boot(session, _still_bound(session), {})


@step
def grub_restored(session: Session) -> Steps:
    """Remove our GRUB options and rebuild the menu.

    The saved menu is not restored, because it may name kernels that are gone.
    """
    if not files.read_record(session).wrote(paths.GRUB_DROP_IN) or _still_bound(session):
        return
    yield Change("update GRUB to boot as before", files.diffs(session, {paths.GRUB_DROP_IN: None}))
    files.undo(session, [paths.GRUB_DROP_IN])
    boot_steps.rebuild_menu(session, needs_iommu=False)
    with files.recording(session) as record:
        del record.files[paths.GRUB_DROP_IN], record.files[paths.GRUB_CONFIG]


@step
def record_closed(session: Session) -> Steps:
    """Remove the fallback initramfs and the host's record, once they are no longer needed.

    Until the next boot, the old initramfs is the way back, and the cards are still on vfio-pci.
    """
    if files.current(session, paths.RECORD) is None:
        return
    record, setup, bound = (
        files.read_record(session),
        session.fact(BootSetup),
        _still_bound(session),
    )
    boot.forget_returned(record, session.host_state, {})
    image = setup.images.get(setup.next_boot(session.host_state).initramfs)
    is_untried = session.is_planned("no-driver") or (image and image.modified_at >= setup.booted_at)
    fallbacks = [path for path in record.files if path.endswith(".previous")]
    if bound:
        session.log(
            f"{', '.join(bound)} was on vfio-pci before the install, so its boot rule stays"
        )
    if going := [at for at, entry in record.functions.items() if not entry.on_vfio_before]:
        session.log(f"{', '.join(going)} will be back on the host's driver at the next boot")
    if going or (is_untried and fallbacks):
        session.log(f"After a reboot, this run removes {', '.join([*fallbacks, paths.RECORD])} too")
        return
    for path in [*fallbacks, *(() if bound else paths.BINDING)]:
        record.files.pop(path, None)
    has_more = any(map(record.wrote, record.files)) and not session.has_pending_changes
    if doomed := [*fallbacks, *(() if has_more or bound else (paths.RECORD,))]:
        yield Change(f"remove {', '.join(doomed)}")
        session.shell.run(f"rm -f {join(fallbacks)}", doing="removing the old initramfs")
        if paths.RECORD not in doomed:
            files.store(session, paths.RECORD, File.of(record.dump()))
            return
        own = (paths.ORIGINALS, paths.LAST_OUTPUT, paths.OUR_CA, paths.RESTORE_RECORD, paths.RECORD)
        script = f"rm -rf {join(own)}; rmdir --ignore-fail-on-non-empty {paths.STATE}"
        session.shell.run(script, doing="removing the record")


def _sorted_out(session: Session, listed: list[str]) -> tuple[list[str], list[str]]:
    """Split the files to restore into those that are as we wrote them and those edited since."""
    entries = files.read_record(session).files
    asked = (*listed, *filter(None, (entries[path].original for path in listed)))
    digests = dict(zip(asked, session.fact(FileDigests, asked), strict=True)) if asked else {}
    owed = [path for path in listed if digests[path] != digests.get(entries[path].original or "")]
    ours = [path for path in owed if digests[path] in (None, entries[path].sha256)]
    return ours, [path for path in owed if path not in ours]


def _left_alone(session: Session, edited: list[str]) -> Iterator[Finding]:
    for path in edited:
        original = files.read_record(session).files[path].original
        yield Finding(
            "file-edited",
            f"{path} was edited after this library wrote it, so it stays",
            f"Its content from before the install is in {original}."
            if original
            else "Remove it yourself.",
            Severity.WARNING,
        )


def _needed_by_nothing_else(session: Session, names: list[str]) -> list[str]:
    """Return the packages that can be purged alone. apt would also remove their dependants."""

    def spares_others(chosen: list[str]) -> bool:
        return set(apt.would_purge(session, chosen)) <= set(names)

    names = apt.known_to_dpkg(session, names)
    return names if spares_others(names) else [name for name in names if spares_others([name])]


def _still_bound(session: Session) -> boot_steps.Bound:
    """Return the cards that were on vfio-pci before our install and now rely on our udev rule."""
    state = session.host_state
    theirs = tuple(file for file in state.boot_files if file.path not in _OF_THE_BOOT)
    without_us = replace(state, boot_files=theirs)
    inherited = boot.bound_at_boot(state, {}, files.read_record(session))
    return {
        address: pci_id
        for address, pci_id in inherited.items()
        if not is_bound_at_boot(without_us, state.devices[address])
    }
