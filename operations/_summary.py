"""The last word of a run: the card, its name, the proof, and where the guests answer."""

from pyinfra_kubevirt import proofs
from pyinfra_kubevirt.checks.cluster_cards import permitted_cards
from pyinfra_kubevirt.cluster_state import ClusterState
from pyinfra_kubevirt.objects import dig
from pyinfra_kubevirt.operations._endpoints import endpoints
from pyinfra_kubevirt.runtime import Session


def summary(session: Session, cluster: ClusterState) -> str:
    host, node = session.host_state, session.node_name
    recorded = proofs.read_record(cluster.proof_record(proofs.record_ref(node)))
    version = dig(cluster.kubevirt, "status", "observedKubeVirtVersion", default="")
    holders = cluster.card_holders(node)
    rows = []
    for gpu, entry in permitted_cards(cluster, host, session.settings):
        resource, proof = entry["resourceName"], recorded.get(gpu.address)
        held = f", held by {holders[gpu.address]}" if gpu.address in holders else ""
        rows.append(("Card", f"{gpu} on {gpu.driver}{held}"))
        rows.append(("Resource", f"{resource} ({cluster.allocatable(resource, node)} on {node})"))
        if proof is None:
            rows.append(("Proof", "none: no proof guest has reported this card"))
        else:
            since = proof.outdated_by(gpu.pci_id, host.boot_id, version)
            seen = f"a guest reported {proof.pci_id} with its BARs assigned, at {proof.time}"
            rows.append(("Proof", f"outdated, as {since}; {seen}" if since else seen))
    states = {
        vm["metadata"]["name"]: dig(vm, "status", "printableStatus", default="new")
        for vm in cluster.vms
        if vm["metadata"]["namespace"] == session.settings.vm_namespace
    }
    for guest, endpoint in endpoints(session).items():
        rows.append(("Guest", f"{guest} ({states.get(guest, 'absent')}): {endpoint}"))
    return "Summary" + "".join(f"\n    {label:<10}{text}" for label, text in rows)
