"""Generalizes a copy of a Windows guest's system disk into an image file on its host."""

import time
from contextlib import suppress
from posixpath import dirname
from shlex import join, quote

from pyinfra_kubevirt.disks.check_image import room_for
from pyinfra_kubevirt.facts.images import FreeSpace
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.guests.copies.definition import new_identity
from pyinfra_kubevirt.guests.vm import instance_of
from pyinfra_kubevirt.guests.windows.template_vm import helper_name, is_windows, sysprep_machine
from pyinfra_kubevirt.objects import Ref, dig
from pyinfra_kubevirt.operations.cluster import apt
from pyinfra_kubevirt.operations.disks import record
from pyinfra_kubevirt.operations.guests import power
from pyinfra_kubevirt.operations.guests.copies import attach, downtime, new_name
from pyinfra_kubevirt.operations.guests.copies.capture import Capture, capture, plan_capture
from pyinfra_kubevirt.operations.guests.copies.lookup import read_storage, whole_machine
from pyinfra_kubevirt.operations.guests.copies.remove import dismantle
from pyinfra_kubevirt.operations.guests.windows.screenshots import with_screen
from pyinfra_kubevirt.remote.launcher import Launcher
from pyinfra_kubevirt.runtime import Change, Session, Steps

# Sysprep can take half an hour on a system that has had many updates.
_TIMEOUTS = 4
_WRITTEN_TO = "pyinfra-kubevirt/template"


def make_template(session: Session, name: str, path: str | None) -> Steps:
    path = path or f"/srv/templates/{name}.qcow2"
    original, helper = read_storage(session, name), helper_name(name)
    if not is_windows(whole_machine(session, original)):
        raise Refusal.of(
            "template-needs-windows",
            f"guest {name} is not Windows, and only Windows can be generalized",
            "For Linux, give each guest the cloud image and the same cloud_init, or clone it.",
        )
    if _was_written(session, helper, path):
        yield Change(f"delete the VM {helper}, which has made {path}")
        _remove_helper(session, helper)
        return
    _require_free(session, path)
    plan = plan_capture(session, original, only_system_disk=True)
    _require_room(session, path, plan.size)
    has_converter = session.shell.attempt("command -v qemu-img").ok
    yield Change(
        "install qemu-utils, and "
        * (not has_converter)
        + f"copy guest {name}: {plan}\n    and run Sysprep on the copy, in the VM {helper}"
        f"\n    and write the result to {path}"
    )
    if not has_converter:
        apt.refresh_lists(session)
        apt.install(session, ["qemu-utils"])
    _remove_helper(session, helper)
    vm = _copy_as_helper(session, plan, helper)
    downtime.wait_until_as_before(session, original)
    _generalize(session, vm)
    image = read_storage(session, helper).volume(f"{helper}-disk", session.node_name).image
    session.cluster.patch(vm, {"metadata": {"annotations": {_WRITTEN_TO: path}}})
    _convert(session, image, path)
    _remove_helper(session, helper)
    session.log(f'To use it, give a new guest unattended and "image_remote_path": "{path}"')


def _was_written(session: Session, helper: str, path: str) -> bool:
    """Whether a run was interrupted after it had written this very image."""
    noted = dig(read_storage(session, helper).vm, "metadata", "annotations", _WRITTEN_TO)
    return bool(noted == path) and session.shell.attempt(f"[ -f {quote(path)} ]").ok


def _require_free(session: Session, path: str) -> None:
    if not path.startswith("/") or path.endswith("/") or "\0" in path:
        problem = f"{path!r} is not the absolute path of a file on the host"
    elif session.shell.attempt(f"[ -e {quote(path)} ] || [ -L {quote(path)} ]").ok:
        problem = f"{path} exists on the host, and guests may be made from it"
    else:
        return
    raise Refusal.of("template-path", problem, "Give another path with --to.")


def _require_room(session: Session, path: str, size: int) -> None:
    if (space := session.fact(FreeSpace, path)).total:
        session.judge(room_for({"the template": size}, dirname(path), space.free, 0))


def _remove_helper(session: Session, helper: str) -> None:
    """Delete the helper VM and its copy, which a failed or killed run may have left too."""
    ref = read_storage(session, helper).ref
    attach.attach(session, attach.waiting_for(session, ref))
    if (storage := read_storage(session, helper)).vm or storage.own_claims:
        if storage.vm:
            # Or KubeVirt could start it again.
            session.cluster.patch(ref, {"spec": {"runStrategy": "Halted"}})
        dismantle(session, storage, delete_disks=True)
        record.refresh(session)


def _copy_as_helper(session: Session, plan: Capture, helper: str) -> Ref:
    original, ref = plan.storage, read_storage(session, helper).ref
    place, claims = attach.place_for(session, original), {original.system_claim: f"{helper}-disk"}
    with plan.store.workspace():
        changes = {"identity": new_identity(), "has_state": False}
        manifest = capture(session, plan).model_copy(update=changes)
        origin = f"template {original.name}"
        disks = new_name.make_volumes(session, plan.store, place, manifest, ref, claims, origin)
    attach.attach(session, disks)
    session.cluster.apply(sysprep_machine(plan.vm, ref, f"{helper}-disk"))
    return ref


def _generalize(session: Session, vm: Ref) -> None:
    """Run Sysprep through the agent, and return once it has powered the copy off."""
    client, timeout = session.cluster, session.settings.wait_timeout
    power.wait_running(session.cluster_handle, vm)
    began, has_begun = time.monotonic(), False
    again = f"The original is unharmed. Run again, which replaces the VM {vm.name}."
    while True:
        vmi = client.get(instance_of(vm))
        if (phase := dig(vmi, "status", "phase")) == "Succeeded" and has_begun:
            return
        if phase != "Running":
            raise Refusal.of("sysprep-failed", "the copy stopped before Sysprep had ended", again)
        if launcher := Launcher.of(client, vmi):
            lines = launcher.ask("windows/generalize.ps1")
            has_begun |= lines is not None
            if lines and lines[0] == "failed":
                said = "".join(filter(str.isprintable, " ".join(lines[1:])))[-1500:]
                raise with_screen("sysprep-failed", f"Sysprep failed: {said}", again, launcher)
            if time.monotonic() - began > timeout * (_TIMEOUTS if has_begun else 1):
                why = "Sysprep does not end" if has_begun else "the copy's agent does not answer"
                raise with_screen("sysprep-failed", why, again, launcher)
        session.progress("Sysprep is running" if has_begun else "waiting for the copy's agent")
        time.sleep(5)


def _convert(session: Session, image: str, path: str) -> None:
    partial = f"{path}.partial"
    session.progress(f"writing {path}")
    convert = ["qemu-img", "convert", "-f", "raw", "-O", "qcow2", image, partial]
    try:
        session.shell.run(
            # The image holds the original's files, and the hashes of its passwords.
            f"mkdir -p {quote(dirname(path))}; umask 077\n{join(convert)}\n"
            f"sync {quote(partial)}; mv -T {join([partial, path])}",
            doing=f"writing {path}",
        )
    except Refusal:
        with suppress(Refusal):
            session.shell.attempt(f"rm -f {quote(partial)}")
        raise
