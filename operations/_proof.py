"""The proof: a disposable guest takes each free card and says what it sees."""

import secrets
from datetime import UTC, datetime

from pyinfra_kubevirt import proofs
from pyinfra_kubevirt.checks import cluster_cards
from pyinfra_kubevirt.checks import host as host_checks
from pyinfra_kubevirt.cluster_state import (
    CREATED_BY,
    ClusterState,
    devices_asked,
    environment_key,
    is_live,
)
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.hardware.pci import PciDevice
from pyinfra_kubevirt.kube.client import Client
from pyinfra_kubevirt.kube.errors import ApiError
from pyinfra_kubevirt.kube.survey import pci_environment, survey_guests, with_environments
from pyinfra_kubevirt.kube.wait import status_with_pods, wait_gone, wait_ready, wait_until
from pyinfra_kubevirt.manifests import proof as manifests
from pyinfra_kubevirt.manifests.common import namespace
from pyinfra_kubevirt.objects import Object, Ref, dig
from pyinfra_kubevirt.operations._cluster import KUBEVIRT, converge, require
from pyinfra_kubevirt.operations._gpu import resources_of
from pyinfra_kubevirt.runtime import Change, Session, Steps, cluster_wide, step
from pyinfra_kubevirt.status import Phase, Status, progressing, ready

_MENDS = ("proof-missing", "proof-postponed")


@step
def no_leftovers(session: Session) -> Steps:
    """A killed run leaves its guest behind, holding a card."""
    if session.is_planned("cluster-absent"):
        return
    if leftovers := _instances(session):
        session.plan("proof-leftover")
        yield Change(f"remove what an interrupted proof left: {', '.join(map(str, leftovers))}")
        _tear_down(session)


@step
@cluster_wide
def home(session: Session) -> Steps:
    yield from converge(session, [namespace(proofs.NAMESPACE)])


@step
def proven(session: Session) -> Steps:
    if session.is_planned("not-advertised") or session.is_planned("proof-leftover"):
        session.plan(*_MENDS)
        yield Change(
            "start a disposable guest on each free card that is not proven, then remove it"
        )
        return
    require(session, KUBEVIRT)
    for resource in resources_of(session):
        cluster = survey_guests(session.cluster)
        offered = cluster_cards.offered_devices(session.host_state, cluster.kubevirt, resource)
        if count := _guests_needed(session, cluster, resource, offered):
            session.plan(*_MENDS)
            yield Change(f"start {count} disposable guest(s) with {resource}, then remove them")
            _prove(session, cluster, resource, offered, count)


def _guests_needed(
    session: Session, cluster: ClusterState, resource: str, offered: list[PciDevice]
) -> int:
    """A guest cannot pick its card, so reaching every free one takes a guest for each."""
    node, recorded = session.node_name, _recorded(session, cluster)
    unproven = {
        gpu.address
        for gpu in offered
        if gpu.address not in recorded
        or recorded[gpu.address].outdated_by(
            gpu.pci_id, session.host_state.boot_id, _version(cluster)
        )
    }
    if not unproven:
        return 0
    takers = [*cluster.holders(resource, node), *cluster.waiting_for(resource)]
    free = len(offered) - len(takers)
    held = with_environments(session.cluster, cluster, node).card_holders(node)
    # A QEMU outside the cluster holds a card that the kubelet still believes is free.
    outsiders = [
        str(holder)
        for gpu in offered
        if gpu.address not in held
        for holder in session.host_state.holders.get(gpu.address, ())
    ]
    if free > 0 and unproven - held.keys() and not outsiders:
        return free
    session.log(
        f"No proof now: {resource} is taken by {', '.join(dict.fromkeys(takers + outsiders))}"
    )
    return 0


def _prove(
    session: Session, cluster: ClusterState, resource: str, offered: list[PciDevice], count: int
) -> None:
    client, node, host = session.cluster, session.node_name, session.host_state
    nonce, model = secrets.token_hex(6), offered[0]
    script = manifests.guest_script(model.pci_id, [bar.index for bar in model.bars], nonce)
    instances = [
        manifests.instance(session.settings, node, number, resource, script)
        for number in range(count)
    ]
    recorded = {a: proof for a, proof in _recorded(session, cluster).items() if a in host.devices}
    try:
        for instance in instances:
            client.apply(instance)
        for instance in instances:
            gpu, report = _observe(session, Ref.of(instance), resource, nonce)
            time = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
            recorded[gpu.address] = proofs.Proof(
                gpu.pci_id, host.boot_id, _version(cluster), time, sorted(report.bars)
            )
            session.log(f"A guest reported {gpu} with its BARs assigned")
    except BaseException:
        _tear_down_after_failure(session)
        raise
    _tear_down(session)
    # A card that does not come back from its reset is not proven.
    session.forget()
    session.judge(host_checks.run(host_checks.BINDING, session.host_state, session.settings))
    client.apply(proofs.record(node, recorded))


def _observe(
    session: Session, ref: Ref, resource: str, nonce: str
) -> tuple[PciDevice, proofs.Report]:
    client, timeout = session.cluster, session.settings.wait_timeout
    wait_ready(client, [ref], timeout=timeout, what="the proof guest to start")
    vmi = client.get(ref) or {}
    if resource not in devices_asked(vmi.get("spec", {})):
        raise Refusal.of(
            "request-dropped",
            f"{ref} was created asking for {resource}, and no longer does",
            "Look for a mutating webhook or a policy that edits VMs.",
        )
    launcher = _launcher(client, vmi)
    address = pci_environment(client, launcher).get(environment_key(resource))
    if findings := list(
        cluster_cards.received_cards(session.host_state, launcher, resource, address)
    ):
        raise Refusal(*findings)
    gpu = session.host_state.devices[str(address).split(",")[0]]
    report = _report(session, ref, Ref.of(launcher), nonce)
    if findings := report.findings(gpu.pci_id, [bar.index for bar in gpu.bars]):
        raise Refusal(*findings)
    return gpu, report


def _launcher(client: Client, vmi: Object) -> Object:
    label = f"{CREATED_BY}={vmi['metadata']['uid']}"
    for pod in filter(is_live, client.list("v1", "Pod", proofs.NAMESPACE, label)):
        return pod
    raise Refusal.of(
        "guest-failing",
        f"the launcher of {Ref.of(vmi)} has ended",
        f"See `kubectl -n {proofs.NAMESPACE} get events`.",
    )


def _report(session: Session, vmi: Ref, launcher: Ref, nonce: str) -> proofs.Report:
    client = session.cluster
    reports = []

    def probe() -> Status:
        try:
            console = client.logs(proofs.NAMESPACE, launcher.name, "guest-console-log")
        except ApiError as error:
            console = f"(no log: {error.message})"
        if report := proofs.parse_report(console, nonce):
            reports.append(report)
            return ready()
        if (status := status_with_pods(client, vmi)).phase is Phase.FAILED:
            return status
        last = [ascii(line.strip()) for line in console.splitlines() if line.strip()][-6:]
        return progressing("\n".join(f"console: {line}" for line in last) or "a silent console")

    wait_until(
        client,
        probe,
        what="the proof guest's report",
        timeout=session.settings.wait_timeout,
        code="guest-silent",
        remedy="gpu_proof_image must boot under EFI and run a #! script given as user data.",
    )
    return reports[0]


def _instances(session: Session) -> list[Ref]:
    label = f"{proofs.NODE_LABEL}={proofs.short_name(session.node_name)}"
    found = session.cluster.list(
        "kubevirt.io/v1", "VirtualMachineInstance", proofs.NAMESPACE, label
    )
    return [Ref.of(vmi) for vmi in found]


def _tear_down(session: Session) -> None:
    client = session.cluster
    instances = _instances(session)
    label = f"{proofs.NODE_LABEL}={proofs.short_name(session.node_name)}"
    for instance in instances:
        client.delete(instance)
    timeout = session.settings.wait_timeout
    wait_gone(client, instances, timeout=timeout, what="the proof guest to go")
    # The card is free only when the launcher has ended.
    launchers = [Ref.of(pod) for pod in client.list("v1", "Pod", proofs.NAMESPACE, label)]
    wait_gone(client, launchers, timeout=timeout, what="the proof guest's launcher to go")


def _tear_down_after_failure(session: Session) -> None:
    try:
        _tear_down(session)
    except Refusal as refusal:
        session.log(f"The proof guest could not be removed; the next run removes it.\n{refusal}")


def _recorded(session: Session, cluster: ClusterState) -> dict[str, proofs.Proof]:
    return proofs.read_record(cluster.proof_record(proofs.record_ref(session.node_name)))


def _version(cluster: ClusterState) -> str:
    return str(dig(cluster.kubevirt, "status", "observedKubeVirtVersion", default=""))
