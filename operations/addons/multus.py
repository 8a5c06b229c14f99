"""Installs Multus."""

from pyinfra_kubevirt.addons import multus
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.operations.common.bundles import upstream
from pyinfra_kubevirt.operations.common.converge import converge
from pyinfra_kubevirt.operations.common.foreign_addons import MULTUS, is_theirs
from pyinfra_kubevirt.runtime import Session, Steps, cluster_wide, step


@step
@cluster_wide
def daemon(session: Session) -> Steps:
    if is_theirs(session, MULTUS):
        return
    if not session.settings.builds_cluster:
        # Upstream's manifest assumes kubeadm's folders, and every new pod would depend on it.
        raise Refusal.of(
            multus.ABSENT.code,
            "a guest has lan, and this cluster has no Multus",
            "Install Multus and the bridge plugin as your distribution describes.",
        )
    bundle = multus.patched(upstream(session, "multus"), session.settings.multus_version)
    yield from converge(session, bundle, fixes=(multus.ABSENT.code,))
