"""Fetches upstream's manifests, and checks that the cluster can move to their versions."""

import re
from collections.abc import Iterator
from dataclasses import replace

from pyinfra_kubevirt.addons import pins
from pyinfra_kubevirt.addons.check_versions import (
    change_is_supported,
    numbers,
    setting_of,
    suits_kubernetes,
)
from pyinfra_kubevirt.cluster.upgrade import mark_of, unfinished
from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.kube.ownership import was_applied_by_us
from pyinfra_kubevirt.objects import Object, Ref, dig
from pyinfra_kubevirt.objects.labels import CDI_API, KUBEVIRT_API, first_container
from pyinfra_kubevirt.operations.common.foreign_addons import listed
from pyinfra_kubevirt.remote.bundles import bundle
from pyinfra_kubevirt.remote.downloads import unverified
from pyinfra_kubevirt.runtime import Session, check, cluster_wide

# The workload whose image tells which version of a component has been applied.
_WITNESSES = {
    "calico": ("DaemonSet", "calico-node"),
    "cdi": ("Deployment", "cdi-operator"),
    "hostpath-provisioner": ("Deployment", "hostpath-provisioner-operator"),
    "kubevirt": ("Deployment", "virt-operator"),
    "local-path": ("Deployment", "local-path-provisioner"),
    "metallb": ("DaemonSet", "speaker"),
    "metrics-server": ("Deployment", "metrics-server"),
    "multus": ("DaemonSet", "kube-multus-ds"),
}
# Where a CR reports the running version. An operator can be new while what it runs is still old.
_ROLLED_OUT = {
    "cdi": (CDI_API, "CDI", "observedVersion"),
    "kubevirt": (KUBEVIRT_API, "KubeVirt", "observedKubeVirtVersion"),
}


def upstream(session: Session, component: str) -> list[Object]:
    """Check and fetch a component's manifest, at the settings' version or the installed one."""
    if (
        _is_unknown(session, "kubernetes")
        and session.settings.builds_cluster
        and not session.is_planned("cluster-absent")
    ):
        running = session.cluster.field("/version", "gitVersion").partition("+")[0]
        session.roster.installed_versions["kubernetes_version"] = running
    faults = _faults(session, component, _ours(session, component))
    download = pins.manifest(session.settings, component)
    session.judge([*faults, *unverified(download)])
    session.progress(f"fetching {download.path}")
    return bundle(download)


@check
@cluster_wide
def versions_are_allowed(session: Session) -> None:
    """Check the versions of all components at once, before the first stage changes anything."""
    builds, findings = session.settings.builds_cluster, list[Finding]()
    components = pins.components(session.settings)
    if builds and "kubernetes_version" not in session.roster.installed_versions:
        findings += (found for each in components for found in _faults(session, each, []))
    with session.only_if_up():
        for component in components:
            if (workloads := _ours(session, component)) or builds:
                findings += _faults(session, component, workloads)
        findings += _unfinished_upgrades(session)
    session.judge(findings)


def _unfinished_upgrades(session: Session) -> Iterator[Finding]:
    for node in listed(session, "v1", "Node"):
        name, mark = Ref.of(node).name, mark_of(node)
        if mark and any(name in peer.node_names for peer in session.peers):
            yield unfinished(name, mark.to)


def _faults(session: Session, component: str, workloads: list[Object]) -> list[Finding]:
    """Note the version of a component's workloads, and judge the version that is wanted."""
    installed = _note(session, component, workloads)
    settings = session.settings
    wanted = pins.version_of(settings, component)
    kubernetes = settings.kubernetes_version
    if not settings.builds_cluster:
        kubernetes = session.cluster.field("/version", "gitVersion")
    faults = list(suits_kubernetes(component, wanted, kubernetes))
    running = session.roster.installed_versions.get("kubernetes_version", kubernetes)
    if (installed, running) == (wanted, kubernetes):
        # The pair runs already, and a refusal would only keep site from its other work.
        faults = [replace(each, severity=Severity.WARNING) for each in faults]
    versions = list(map(_tag, workloads))
    if workloads and component in _ROLLED_OUT:
        api_version, kind, field = _ROLLED_OUT[component]
        resources = listed(session, api_version, kind)
        versions += (dig(each, "status", field, default="") for each in resources)
    for version in dict.fromkeys(versions):
        faults += change_is_supported(component, version, wanted)
    return faults


def _tag(workload: Object) -> str:
    image: str = first_container(workload)["image"]
    return image.partition("@")[0].rpartition(":")[2].removesuffix("-thick")


def _note(session: Session, component: str, workloads: list[Object]) -> str | None:
    for tag in map(_tag, workloads):
        if re.fullmatch(r"v\d+\.\d+\.\d+(-[a-z0-9.]+)?", tag):
            session.roster.installed_versions[setting_of(component)] = tag
            return tag
    return None


def note_kubevirt(session: Session) -> None:
    """Make an unset `kubevirt_version`, which also tags guests' images, mean the installed one."""
    if _is_unknown(session, "kubevirt"):
        _note(session, "kubevirt", _ours(session, "kubevirt"))


def _is_unknown(session: Session, component: str) -> bool:
    known = {*session.roster.installed_versions, *session.settings.model_fields_set}
    return setting_of(component) not in known


def installed_versions(session: Session) -> dict[str, str]:
    """Return the version of each component that the stages installed, and of any KubeVirt."""
    found = {name: _note(session, name, ours) for name, ours in _all_ours(session).items()}
    api_version, kind, field = _ROLLED_OUT["kubevirt"]
    for resource in listed(session, api_version, kind):
        found["kubevirt"] = dig(resource, "status", field) or found["kubevirt"]
    return {name: version for name, version in found.items() if version and numbers(version)}


def installed_components(session: Session) -> dict[str, str | None]:
    """Return the namespace of each component that was applied under the stages' field manager."""
    namespaces: dict[str, str | None] = {}
    for name, workloads in _all_ours(session).items():
        _note(session, name, workloads)
        if workloads:
            namespaces[name] = Ref.of(workloads[-1]).namespace
    return namespaces


def _all_ours(session: Session) -> dict[str, list[Object]]:
    by_kind = {kind: listed(session, "apps/v1", kind) for kind in ("Deployment", "DaemonSet")}
    return {name: _ours_among(by_kind[kind], name) for name, (kind, _) in _WITNESSES.items()}


def _ours(session: Session, component: str) -> list[Object]:
    return _ours_among(listed(session, "apps/v1", _WITNESSES[component][0]), component)


def _ours_among(found: list[Object], component: str) -> list[Object]:
    _, name = _WITNESSES[component]
    return [each for each in found if Ref.of(each).name == name and was_applied_by_us(each)]
