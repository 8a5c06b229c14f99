"""Finds the Kubernetes that is installed, which is what an unset `kubernetes_version` means."""

from collections.abc import Iterator
from dataclasses import replace

from pyinfra_kubevirt.addons.check_versions import numbers
from pyinfra_kubevirt.cluster import kubeadm, packages
from pyinfra_kubevirt.cluster.upgrade import unfinished
from pyinfra_kubevirt.findings import Finding
from pyinfra_kubevirt.operations.cluster.node import node_state
from pyinfra_kubevirt.runtime import Session


def note_kubernetes(session: Session) -> str | None:
    """Return the control plane's version, or None if there is no cluster. It needs no API."""
    if not (session.sees_host and session.settings.builds_cluster):
        return None
    state = node_state(session.control_plane)
    version = state.cluster.values.get("version")
    if not version and state.cluster.present and (kubelet := state.packages.get("kubelet")):
        # The manifests are out of their folder while the control plane is being restarted.
        version = packages.release_of(kubelet.version)
    if version:
        session.roster.installed_versions["kubernetes_version"] = version
    return version


def kubelet_is_not_behind(session: Session) -> Iterator[Finding]:
    """Yield a finding if installing the cluster's version would upgrade this node's kubelet."""
    state, wanted = node_state(session), session.settings.kubernetes_version
    kubelet = state.packages.get("kubelet")
    if (
        kubelet
        and kubeadm.KUBELET_CONF in state.cluster.present
        and state.cluster.values.get("version") == wanted
        and numbers(packages.release_of(kubelet.version)) < numbers(wanted)
    ):
        yield replace(unfinished("this node", wanted), is_waivable=False)
