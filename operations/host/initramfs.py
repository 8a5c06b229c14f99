"""Rebuilds an initramfs with the host's own tool, checks it, and keeps the previous one."""

from shlex import quote

from pyinfra_kubevirt.facts.boot import BootSetup, InitramfsBinding
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.host import paths
from pyinfra_kubevirt.host.grub import BootEntry
from pyinfra_kubevirt.operations.common import files
from pyinfra_kubevirt.remote.shell import Result
from pyinfra_kubevirt.runtime import Session

NO_REBOOT = "The host was not rebooted, and boots as it did before."

_STAGED = "/boot/.pyinfra-kubevirt.initrd~"
_BOOT_LOADER_HOOKS = "/etc/initramfs/post-update.d /usr/share/initramfs/post-update.d"


def rebuild(session: Session, entry: BootEntry, digest: str) -> None:
    """Rebuild the entry's initramfs, and refuse unless it holds the binding with this digest."""
    session.progress(f"rebuilding {entry.initramfs}")
    by_its_tool = _by_dracut if session.fact(BootSetup).uses_dracut else _by_initramfs_tools
    by_its_tool(session, entry, digest)


def _by_initramfs_tools(session: Session, entry: BootEntry, digest: str) -> None:
    """update-initramfs renames a finished image into place, and runs the boot loader's hooks."""
    _keep_previous(session, entry.initramfs)
    image, fallback = quote(entry.initramfs), quote(f"{entry.initramfs}.previous")
    result = session.shell.attempt(
        files.logged(f"update-initramfs -u -k {quote(entry.release)}; sync {image} /boot")
    )
    session.forget()
    held = session.fact(InitramfsBinding, entry.initramfs)
    if result.ok and held == digest:
        return
    script = f"rm -f {image}.new"
    if held == "unreadable":
        script += f"; ln -f {fallback} {image} || cp -p {fallback} {image}; sync {image} /boot"
    session.shell.run(script, doing=f"putting back {entry.initramfs}")
    suspect = "update_initramfs=no in /etc/initramfs-tools/update-initramfs.conf"
    raise _failed("update-initramfs", result, suspect)


def _by_dracut(session: Session, entry: BootEntry, digest: str) -> None:
    """Build beside the image, and rename only what has been checked.

    Some versions of dracut overwrite an image in place, and so its hard-linked fallback too.
    """
    # Debian's dracut would hand the unchecked image to the boot loader's hooks.
    build = f"NO_POST_UPDATE_HOOKS=1 dracut --force {_STAGED} {quote(entry.release)}"
    emptied = f"rmdir {paths.DRACUT_MODULE.rpartition('/')[0]} 2>/dev/null || true"
    result = session.shell.attempt(files.logged(f"{emptied}; rm -f {_STAGED}; {build}"))
    session.forget(InitramfsBinding)
    if not (result.ok and session.fact(InitramfsBinding, _STAGED) == digest):
        session.shell.run(f"rm -f {_STAGED} {_STAGED}.tmp", doing=f"removing {_STAGED}")
        suspect = "a list of dracut modules in /etc/dracut.conf.d that leaves out pyinfra-kubevirt"
        raise _failed("dracut", result, suspect)
    _keep_previous(session, entry.initramfs)
    image = quote(entry.initramfs)
    script = f"""sync {_STAGED}; mv -fT {_STAGED} {image}; sync /boot
for hooks in {_BOOT_LOADER_HOOKS}; do
    [ ! -d $hooks ] || run-parts --arg={quote(entry.release)} --arg={image} $hooks
done"""
    session.shell.run(files.logged(script), doing=f"putting the new {entry.initramfs} in place")
    session.forget()


def _failed(program: str, result: Result, suspect: str) -> Refusal:
    outcome = "built an image without the binding" if result.ok else "failed"
    return Refusal.of(
        "initramfs-failed",
        f"{program} {outcome}:\n{result.tail}",
        f"{NO_REBOOT} Fix the cause, which may be {suspect}, and run again.",
    )


def require_own_previous(session: Session, path: str) -> None:
    previous = f"{path}.previous"
    is_there = previous in session.fact(BootSetup).images
    if is_there and not files.read_record(session).wrote(previous):
        raise Refusal.of(
            "name-taken",
            f"{previous} is not ours (this library did not create it), and the backup of the "
            "present initramfs needs that name",
            f"Give it another name: sudo mv -n {quote(previous)} {quote(f'{path}.saved')}",
        )


def _keep_previous(session: Session, path: str) -> None:
    """Keep the present initramfs as `.previous`, to fall back on.

    An image that has not been booted yet does not replace a fallback that has.
    """
    setup, previous = session.fact(BootSetup), f"{path}.previous"
    if previous in setup.images and setup.images[path].modified_at >= setup.booted_at:
        return
    record = files.read_record(session)
    outdated = [
        other
        for other in setup.images
        if record.wrote(other) and other.removesuffix(".previous") not in setup.images
    ]
    # A hard link costs no space until the image is replaced. FAT has no links, so copy there.
    script = f"""image={quote(path)} staged={quote(f"{previous}~")}
trap 'rm -f "$staged"' EXIT
rm -f "$staged" {" ".join(map(quote, outdated))}
ln "$image" "$staged" 2>/dev/null || cp -p "$image" "$staged"
sync "$staged"
[ "$image" -ef {quote(previous)} ] || mv -fT "$staged" {quote(previous)}"""
    files.create_by(session, script, previous, None)
