"""Permits devices through the HyperConverged object, where OpenShift Virtualization runs."""

from pyinfra_kubevirt.addons import hyperconverged, kubevirt
from pyinfra_kubevirt.addons.hyperconverged import API_VERSIONS, KIND
from pyinfra_kubevirt.addons.permitted_devices import Entry, key_of
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.kube.diff import Difference
from pyinfra_kubevirt.kube.errors import ApiError
from pyinfra_kubevirt.kube.wait import status_with_pods, wait_until
from pyinfra_kubevirt.objects import Object, Ref
from pyinfra_kubevirt.objects.status import Status, progressing
from pyinfra_kubevirt.operations.common.converge import KUBEVIRT, described
from pyinfra_kubevirt.operations.common.foreign_addons import Sign, find, listed, spare_their_guests
from pyinfra_kubevirt.runtime import Session, Steps

_OPERATORS = ("hco-operator", "hyperconverged-cluster-operator")
_CONFLICTS_TOLERATED = 20


def owner(session: Session) -> Object | None:
    served = next((each for each in API_VERSIONS if session.objects.serves(each, KIND)), None)
    if served is None:
        return None
    if found := listed(session, served, KIND):
        return found[0]
    if any(find(session, Sign(KIND, "apps/v1", "Deployment", name)) for name in _OPERATORS):
        raise Refusal.of(
            "hyperconverged-absent",
            "OpenShift Virtualization's operator is installed, and has no HyperConverged object",
            "Finish its installation by creating kubevirt-hyperconverged, then run again.",
        )
    return None


def configure(
    session: Session, hco: Object, devices: kubevirt.Shares, fixes: tuple[str, ...]
) -> Steps:
    client, ref = session.cluster, Ref.of(hco)
    if patch := _patch(session, hco, devices):
        session.plan(*fixes)
        yield described([Difference(hco, hco, client.patch(ref, patch, dry_run=True))])
        for attempts_left in reversed(range(_CONFLICTS_TOLERATED)):
            hco = client.get(ref) or hco
            # A merge patch replaces whole lists, so make it fail if the object has changed.
            unchanged = {"resourceVersion": hco["metadata"]["resourceVersion"]}
            patch = _patch(session, hco, devices)
            try:
                client.patch(ref, patch | {"metadata": patch.get("metadata", {}) | unchanged})
                break
            except ApiError as error:
                if error.status != 409 or not attempts_left:
                    raise
    if not session.previewing:
        _wait_passed_on(session, ref)


def _patch(session: Session, hco: Object, devices: kubevirt.Shares) -> Object:
    real = _real(session)
    view = hyperconverged.as_kubevirt(hco, real)
    needed = {
        key_of(entry.value if isinstance(entry, Entry) else entry)
        for share in devices.values()
        for entry in share
        if not (isinstance(entry, Entry) and entry.is_spare)
    }
    if switched_off := sorted(needed & hyperconverged.disabled(view)):
        raise Refusal.of(
            "selector-disabled",
            f"someone has disabled {', '.join(switched_off)} in {Ref.of(hco)}",
            "Take `disabled` off that entry, if guests are to have the card.",
        )
    wanted = kubevirt.custom_resource(session.settings, view, devices)
    spare_their_guests(session, real, wanted)
    return hyperconverged.merge_patch(hco, view, wanted)


def _real(session: Session) -> Object | None:
    return next(iter(listed(session, KUBEVIRT.api_version, KUBEVIRT.kind)), None)


def _wait_passed_on(session: Session, ref: Ref) -> None:
    client = session.cluster

    def probe() -> Status:
        hco, real = client.get(ref), _real(session)
        if hco is None or real is None:
            return progressing("there is no KubeVirt CR yet")
        if not hyperconverged.is_passed_on(hyperconverged.as_kubevirt(hco, real), real):
            return progressing(f"the KubeVirt CR does not have the devices of {ref} yet")
        return status_with_pods(client, Ref.of(real))

    timeout = session.settings.wait_timeout
    wait_until(client, probe, what="OpenShift Virtualization", timeout=timeout)
