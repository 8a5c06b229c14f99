"""Whether a VirtualMachine is meant to run.

`is_stopped` goes by the status, for what a run tells its user. `is_meant_to_be_off` goes by the
run strategy, for checks. Code that acts on a guest asks `stays_off`, which combines the two.
"""

from pyinfra_kubevirt.objects import Object, dig

_CRASH_LOOP = "CrashLoopBackOff"


def is_halted(vm: Object) -> bool:
    """Return whether the VM's own definition says that it is off."""
    return dig(vm, "spec", "runStrategy") == "Halted" or dig(vm, "spec", "running") is False


def is_stopped(vm: Object, vmi: Object | None) -> bool:
    """Return whether the guest is off or shutting down because someone asked for that."""
    actions = requested_actions(vm)
    if is_halted(vm):
        return True
    if "Start" in actions or vm["spec"].get("runStrategy") == "Always" or vm["spec"].get("running"):
        return False
    if vmi is None:
        shown = dig(vm, "status", "printableStatus")
        # A real crash loop queues its next start. With none queued, the status is a leftover.
        is_settled = dig(vm, "status", "runStrategy") == vm["spec"].get("runStrategy")
        return bool(shown in ("Stopped", "Stopping") or (shown == _CRASH_LOOP and is_settled))
    is_going = "Stop" in actions or dig(vmi, "metadata", "deletionTimestamp")
    return bool(is_going or dig(vmi, "status", "phase") == "Succeeded")


def stays_off(vm: Object, vmi: Object | None) -> bool:
    """Like `is_stopped`, but also true while a VM's status has yet to show that it has stopped."""
    is_gone = vmi is None or is_left_behind(vm, vmi)
    return is_stopped(vm, vmi) or (is_gone and is_meant_to_be_off(vm, has_instance=False))


def is_left_behind(vm: Object, vmi: Object) -> bool:
    """Whether the instance has ended and stays there, as it does under the strategy Manual."""
    has_ended = dig(vmi, "status", "phase") in ("Succeeded", "Failed")
    return has_ended and vm["spec"].get("runStrategy") == "Manual"


def requested_actions(vm: Object | None) -> list[str]:
    return [each["action"] for each in dig(vm, "status", "stateChangeRequests", default=[])]


def is_meant_to_be_off(vm: Object, *, has_instance: bool) -> bool:
    """Whether KubeVirt will stop this VM, or leave it off, until someone starts it."""
    strategy = dig(vm, "spec", "runStrategy")
    if is_halted(vm):
        return True
    actions = requested_actions(vm)
    if "Start" in actions or strategy in ("Always", None):
        return False
    if has_instance:
        return "Stop" in actions
    # RerunOnFailure starts a VM by itself only once, and then notes the strategy in the status.
    has_started = strategy == "RerunOnFailure" and dig(vm, "status", "runStrategy") == strategy
    return has_started or strategy in ("Manual", "WaitAsReceiver")


def is_about_to_run(vm: Object) -> bool:
    """Return whether KubeVirt will start a VM that has no instance, with nobody asking again."""
    starts_itself = vm["spec"].get("runStrategy") in ("Always", "RerunOnFailure")
    is_asked = starts_itself or vm["spec"].get("running") or "Start" in requested_actions(vm)
    return bool(is_asked) and not is_stopped(vm, None)
