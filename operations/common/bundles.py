"""Fetches upstream's manifests, and checks that the cluster can move to their versions."""

from collections.abc import Iterator

from pyinfra_kubevirt.addons import pins
from pyinfra_kubevirt.addons.check_versions import change_is_supported, suits_kubernetes
from pyinfra_kubevirt.findings import Finding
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
    """Check and fetch a component's manifest, at the version that the settings name."""
    download = pins.manifest(session.settings, component)
    session.judge(
        [
            *_pair_faults(session, component),
            *_change_faults(session, component),
            *unverified(download),
        ]
    )
    session.progress(f"fetching {download.path}")
    return bundle(download)


@check
@cluster_wide
def versions_are_allowed(session: Session) -> None:
    """Check the versions of all components at once, before the first stage changes anything."""
    components, findings = pins.components(session.settings), list[Finding]()
    if session.settings.builds_cluster:
        findings += (found for each in components for found in _pair_faults(session, each))
    with session.only_if_up():
        for component in (each for each in components if _ours(session, each)):
            findings += [*_pair_faults(session, component), *_change_faults(session, component)]
    session.judge(findings)


def _pair_faults(session: Session, component: str) -> Iterator[Finding]:
    settings = session.settings
    kubernetes = settings.kubernetes_version
    if not settings.builds_cluster:
        kubernetes = session.cluster.field("/version", "gitVersion")
    return suits_kubernetes(component, pins.version_of(settings, component), kubernetes)


def _change_faults(session: Session, component: str) -> Iterator[Finding]:
    versions = []
    for workload in _ours(session, component):
        tag = first_container(workload)["image"].partition("@")[0].rpartition(":")[2]
        versions.append(tag.removesuffix("-thick"))
        if component in _ROLLED_OUT:
            api_version, kind, field = _ROLLED_OUT[component]
            resources = listed(session, api_version, kind)
            versions += (dig(each, "status", field, default="") for each in resources)
    for running in dict.fromkeys(versions):
        wanted = pins.version_of(session.settings, component)
        yield from change_is_supported(component, running, wanted)


def installed_components(session: Session) -> dict[str, str | None]:
    """Return the namespace of each component that was applied under the stages' field manager."""
    return {name: Ref.of(each).namespace for name in _WITNESSES for each in _ours(session, name)}


def _ours(session: Session, component: str) -> list[Object]:
    kind, name = _WITNESSES[component]
    found = listed(session, "apps/v1", kind)
    return [each for each in found if Ref.of(each).name == name and was_applied_by_us(each)]
