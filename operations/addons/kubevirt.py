"""KubeVirt: its operator, its one custom resource, and virtctl."""

from functools import partial
from pathlib import Path

from pyinfra_kubevirt.addons import kubevirt as manifests
from pyinfra_kubevirt.addons import pins
from pyinfra_kubevirt.facts.digest import FileDigests
from pyinfra_kubevirt.host.paths import VIRTCTL
from pyinfra_kubevirt.kube.errors import ApiError
from pyinfra_kubevirt.kube.ownership import was_applied_by_us
from pyinfra_kubevirt.kube.wait import wait_until
from pyinfra_kubevirt.objects import Object, Ref, dig
from pyinfra_kubevirt.objects.labels import is_ours
from pyinfra_kubevirt.objects.readiness import status_of
from pyinfra_kubevirt.objects.status import Status, progressing
from pyinfra_kubevirt.operations.addons import hyperconverged
from pyinfra_kubevirt.operations.common import files
from pyinfra_kubevirt.operations.common.bundles import note_kubevirt, upstream
from pyinfra_kubevirt.operations.common.converge import (
    KUBEVIRT,
    compare,
    converge,
    described,
    judge_for,
    spare_user_fields,
)
from pyinfra_kubevirt.operations.common.foreign_addons import (
    KUBEVIRT_OPERATOR,
    find,
    installed_by_others,
    is_theirs,
    listed,
    spare_their_guests,
)
from pyinfra_kubevirt.remote.downloads import fetch, sha256_of, unverified
from pyinfra_kubevirt.runtime import Change, Session, Steps, cluster_wide, step

_CONFLICTS_TOLERATED = 20


@step
@cluster_wide
def operator(session: Session) -> Steps:
    if hyperconverged.owner(session):
        session.log("OpenShift Virtualization is installed, and is used as it is")
    elif not is_theirs(session, KUBEVIRT_OPERATOR, *_resources(session)):
        yield from converge(session, upstream(session, "kubevirt"), overlaps=True)


@step
@cluster_wide
def custom_resource(session: Session) -> Steps:
    version = session.settings.kubevirt_version if _has_our_operator(session) else None
    yield from configure(session, {}, version=version, overlaps=True)


@step
def virtctl(session: Session) -> Steps:
    download = pins.virtctl(session.settings, session.host_state.machine)
    [installed] = session.fact(FileDigests, (VIRTCTL,))
    fetched = partial(fetch, download, _unless_program)
    if installed is None or installed != (download.sha256 or sha256_of(fetched())):
        session.judge(unverified(download))
        yield Change(f"install {download.path} as {VIRTCTL}")
        files.install(session, fetched(), VIRTCTL)


def _unless_program(path: Path) -> str:
    with path.open("rb") as file:
        return "" if file.read(4).startswith((b"\x7fELF", b"#!")) else "is not a program"


def configure(
    session: Session,
    devices: manifests.Shares,
    *,
    version: str | None = None,
    overlaps: bool = False,
    waits: bool = True,
    fixes: tuple[str, ...] = (),
) -> Steps:
    """Bring the CR in line with the settings and `devices`, and wait until that is rolled out."""
    note_kubevirt(session)
    if hco := hyperconverged.owner(session):
        yield from hyperconverged.configure(session, hco, devices, fixes)
        return

    def rendered(live: Object | None) -> Object:
        wanted = manifests.custom_resource(session.settings, live, devices)
        if live and not is_ours(live) and _has_our_operator(session):
            manifests.guard_uninstall(wanted, live)
        if live is None and (their_operator := installed_by_others(session, KUBEVIRT_OPERATOR)):
            # The operator obeys only a CR in its own namespace.
            wanted["metadata"]["namespace"] = Ref.of(their_operator).namespace
        return wanted

    live = next(iter(_resources(session)), None)
    [difference] = compare(session, [rendered(live)])
    if difference.is_change:
        spare_their_guests(session, live, difference.wanted)
        session.plan(*fixes, *([] if live else [KUBEVIRT.absent.code]))
        yield described([difference])
        spare_user_fields(session, [difference])
        for attempts_left in reversed(range(_CONFLICTS_TOLERATED)):
            wanted = rendered(live)
            if live is not None:
                # Another writer's entry, added since we read, would otherwise be lost.
                wanted["metadata"]["resourceVersion"] = live["metadata"]["resourceVersion"]
            try:
                session.cluster.apply(wanted)
                break
            except ApiError as error:
                if error.status != 409 or not attempts_left:
                    raise
                live = next(iter(_resources(session)), None)
    elif live is not None and status_of(live).is_ready and version in (None, _version(live)):
        return
    if waits and not session.previewing:
        wait = partial(_wait_rolled_out, session, Ref.of(difference.wanted), version)
        if overlaps:
            session.wait_now_or_later(wait)
        else:
            wait()


def _has_our_operator(session: Session) -> bool:
    return any(map(was_applied_by_us, find(session, KUBEVIRT_OPERATOR)))


def _resources(session: Session) -> list[Object]:
    return listed(session, KUBEVIRT.api_version, KUBEVIRT.kind)


def _version(kubevirt: Object | None) -> str | None:
    version: str | None = dig(kubevirt, "status", "observedKubeVirtVersion")
    return version


def _wait_rolled_out(session: Session, ref: Ref, version: str | None) -> None:
    client, judge = session.cluster, judge_for(session)

    def probe() -> Status:
        # Read the version first: KubeVirt writes it before the components are ready.
        running = _version(client.get(ref))
        status = judge(client, ref)
        if status.is_ready and version not in (None, running):
            return progressing(f"it runs {running}, not {version}")
        return status

    wait_until(client, probe, what="KubeVirt", timeout=session.settings.wait_timeout, wake_on=[ref])
