"""Installs KubeVirt's hostpath provisioner. OpenShift Virtualization brings its own operator."""

from shlex import quote

from pyinfra_kubevirt.addons import hostpath
from pyinfra_kubevirt.addons.hostpath import RESOURCE, SELINUX_TYPE
from pyinfra_kubevirt.facts.selinux import FolderLabel
from pyinfra_kubevirt.findings import Finding, Refusal, Severity
from pyinfra_kubevirt.objects import Object, Ref, dig, labels
from pyinfra_kubevirt.operations.addons.storage import offer
from pyinfra_kubevirt.operations.common import foreign_addons
from pyinfra_kubevirt.operations.common.bundles import upstream
from pyinfra_kubevirt.operations.common.converge import converge
from pyinfra_kubevirt.runtime import Change, Session, Steps, cluster_wide, step


def is_ours(session: Session) -> bool:
    """Return whether the cluster's one HostPathProvisioner is ours, or does not exist yet.

    Someone else's provisioner uses the folders that they chose.
    """
    return all(map(labels.is_ours, _resources(session)))


@step
def labelled(session: Session) -> Steps:
    folder = session.settings.storage_hostpath_folder
    if not is_ours(session):
        return
    if not session.sees_host:
        problem = f"with no SSH to a node, the SELinux label of {folder} was not checked"
        remedy = f"On nodes with SELinux: mkdir -p {folder}; chcon -t {SELINUX_TYPE} {folder}"
        session.judge([Finding("selinux-unseen", problem, remedy, Severity.UNCHECKED)])
    elif session.fact(FolderLabel, folder) not in (None, SELINUX_TYPE):
        yield Change(f"give {folder} the SELinux type {SELINUX_TYPE}")
        # Not recursive: new files inherit the type, and existing files are not ours to relabel.
        script = f"mkdir -p {quote(folder)}; chcon -t {SELINUX_TYPE} {quote(folder)}"
        session.shell.run(script, doing=f"labelling {folder}")


@step
@cluster_wide
def operator(session: Session) -> Steps:
    if not foreign_addons.is_theirs(
        session, foreign_addons.HOSTPATH_OPERATOR, *_resources(session)
    ):
        certificate = session.objects.get(hostpath.CERTIFICATE)
        bundle = upstream(session, "hostpath-provisioner")
        version = session.settings.hostpath_provisioner_version
        yield from converge(session, hostpath.operator(bundle, version, certificate))


@step
@cluster_wide
def pool(session: Session) -> Steps:
    live = next(iter(_resources(session)), None)
    name = dig(live, "spec", "storagePools", default=[{"name": "legacy"}])[0]["name"]
    if live is None or labels.is_ours(live):
        wanted = hostpath.resource(session.settings)
        _require_same_folder(live, wanted)
        yield from offer(session, [wanted, hostpath.storage_class()])
    else:
        foreign_addons.await_ready(session, live)
        yield from offer(session, [hostpath.storage_class(name)])


def _resources(session: Session) -> list[Object]:
    return foreign_addons.listed(session, RESOURCE.api_version, RESOURCE.kind)


def _require_same_folder(live: Object | None, wanted: Object) -> None:
    pools = dig(live, "spec", "storagePools")
    if live and pools and pools != wanted["spec"]["storagePools"]:
        raise Refusal.of(
            "storage-moved",
            f"volumes are kept in {', '.join(each['path'] for each in pools)}, and would be lost "
            "to their guests if the provisioner looked elsewhere",
            f"Set storage_hostpath_folder back. If no volume is left, delete {Ref.of(live)} first.",
        )
