"""Keeps an apply off objects that have a name we need and belong to someone else."""

from pyinfra_kubevirt.findings import Finding
from pyinfra_kubevirt.guests.check_name_conflicts import foreign_object
from pyinfra_kubevirt.guests.vm import GUEST_LABEL, secrets_of
from pyinfra_kubevirt.kube.client import concurrently
from pyinfra_kubevirt.kube.ownership import was_applied_by_us
from pyinfra_kubevirt.objects import Object, Ref, dig
from pyinfra_kubevirt.objects.labels import KUBEVIRT_API, is_ours
from pyinfra_kubevirt.runtime import Session


def name_conflicts(session: Session, objects: list[Object]) -> list[Finding]:
    """Return a finding for each of these objects whose name someone else has taken."""
    return [foreign_object(Ref.of(each)) for each in _taken(session, objects)]


def claimable(session: Session, objects: list[Object]) -> list[Object]:
    """Return the objects to apply, or refuse if someone else's object has one of their names.

    Someone else's namespace is not refused: it is used as it is.
    """
    taken = _taken(session, objects)
    session.judge(foreign_object(Ref.of(each)) for each in taken if each["kind"] != "Namespace")
    return [each for each in objects if each not in taken]


def _taken(session: Session, objects: list[Object]) -> list[Object]:
    def is_taken(wanted: Object) -> bool:
        live = session.objects.get(Ref.of(wanted))
        if live is None or is_ours(live):
            return False
        if not was_applied_by_us(live):
            return True
        # If we do not label this object, only the server's managedFields can show it is ours.
        return is_ours(wanted) and not _serves_our_guest(session, wanted, live)

    verdicts = concurrently(is_taken, objects)
    return [each for each, taken in zip(objects, verdicts, strict=True) if taken]


def _serves_our_guest(session: Session, wanted: Object, live: Object) -> bool:
    """Return whether an unlabelled Service or Secret belongs to one of our guests.

    An earlier release's `manifest.apply` took our label off each object that it wrote to.
    """
    ref = Ref.of(live)
    if ref.kind not in ("Service", "Secret"):
        return False
    listed = session.cluster.list(KUBEVIRT_API, "VirtualMachine", ref.namespace)
    machines = list(filter(is_ours, listed))
    if ref.kind == "Secret":
        return any(ref.name in secrets_of(vm) for vm in machines)
    guest, selected = (dig(each, "spec", "selector", GUEST_LABEL) for each in (wanted, live))
    return guest == selected and any(Ref.of(vm).name == guest for vm in machines)
