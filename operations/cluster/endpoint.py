"""Checks that `control_plane_endpoint` leads to the control plane, before kubeadm relies on it."""

from collections.abc import Iterator

from pyinfra_kubevirt.facts.kubeadm import Resolved
from pyinfra_kubevirt.findings import Finding
from pyinfra_kubevirt.operations.cluster.node import node_state
from pyinfra_kubevirt.runtime import Session


def obstacles(session: Session) -> Iterator[Finding]:
    name = session.settings.control_plane_endpoint
    if name is None or node_state(session).cluster.is_finalised:
        return
    found = session.fact(Resolved, name)
    own = [str(address) for address in session.control_plane.host_state.addresses]
    if not any(not session.is_worker if each.startswith("127.") else each in own for each in found):
        leads = f"resolves to {', '.join(found)}" if found else "does not resolve"
        yield Finding(
            "endpoint-elsewhere",
            f"on this host, the control_plane_endpoint {name} {leads}, and the control plane "
            f"has {', '.join(own)}",
            "Point the name at the control plane, in DNS or in each host's /etc/hosts. If a load "
            "balancer is in between, add endpoint-elsewhere to waived_findings.",
        )
