"""Add-ons that someone else installed. They are used as they are, wherever they live."""

from collections.abc import Callable
from dataclasses import dataclass

from pyinfra_kubevirt.addons import check_first_permit, hostpath, multus
from pyinfra_kubevirt.kube.ownership import was_applied_by_us
from pyinfra_kubevirt.kube.wait import wait_ready
from pyinfra_kubevirt.objects import Object, Ref
from pyinfra_kubevirt.objects.labels import KUBEVIRT_API, is_ours
from pyinfra_kubevirt.objects.readiness import status_of
from pyinfra_kubevirt.runtime import Session


@dataclass(frozen=True)
class Sign:
    """The object by which an add-on is known, in any namespace."""

    addon: str
    api_version: str
    kind: str
    name: str = ""
    matches: Callable[[Object], bool] = lambda _: True


def _is_speaker(daemon_set: Object) -> bool:
    containers = daemon_set["spec"]["template"]["spec"]["containers"]
    is_metallb = any("metallb" in container["image"] for container in containers)
    return is_metallb and Ref.of(daemon_set).name.endswith("speaker")


KUBEVIRT_OPERATOR = Sign("KubeVirt", "apps/v1", "Deployment", "virt-operator")
CDI_OPERATOR = Sign("CDI", "apps/v1", "Deployment", "cdi-operator")
HOSTPATH_OPERATOR = Sign("The hostpath provisioner", "apps/v1", "Deployment", hostpath.OPERATOR)
METALLB = Sign("MetalLB", "apps/v1", "DaemonSet", matches=_is_speaker)
MULTUS = Sign("Multus", "apps/v1", "DaemonSet", matches=multus.is_daemon)
METRICS = Sign("A metrics API", "apiregistration.k8s.io/v1", "APIService", "v1beta1.metrics.k8s.io")
LOCAL_PATH = Sign("local-path", "storage.k8s.io/v1", "StorageClass", "local-path")


def listed(session: Session, api_version: str, kind: str) -> list[Object]:
    return session.objects.list(api_version, kind)


def find(session: Session, sign: Sign) -> list[Object]:
    found = listed(session, sign.api_version, sign.kind)
    return [each for each in found if sign.name in ("", Ref.of(each).name) and sign.matches(each)]


def installed_by_others(session: Session, sign: Sign) -> Object | None:
    """Return the object that shows someone else's install. None if the add-on is absent or ours."""
    found = find(session, sign)
    return None if any(map(was_applied_by_us, found)) else next(iter(found), None)


def is_theirs(session: Session, sign: Sign, *others: Object) -> bool:
    """Return whether someone else installed the add-on, and log it if so.

    If the object that `sign` names is gone, `others` can still show someone else's install.
    """
    found = find(session, sign) or [each for each in others if not is_ours(each)]
    if not found or any(was_applied_by_us(each) for each in found if each not in others):
        return False
    session.log(f"{sign.addon} is already installed ({Ref.of(found[0])}), and is used as it is")
    return True


def await_ready(session: Session, live: Object) -> None:
    if not (session.previewing or status_of(live).is_ready):
        wait_ready(session.cluster, [Ref.of(live)], timeout=session.settings.wait_timeout)


def spare_their_guests(session: Session, live: Object | None, wanted: Object) -> None:
    """Refuse if permitting only the devices of `wanted` would shut out existing guests.

    Call this before the KubeVirt CR `live` is given those devices.
    """
    if check_first_permit.begins_to_restrict(live, wanted):
        vms = listed(session, KUBEVIRT_API, "VirtualMachine")
        vmis = listed(session, KUBEVIRT_API, "VirtualMachineInstance")
        session.judge(check_first_permit.shut_out(wanted, vms, vmis))
