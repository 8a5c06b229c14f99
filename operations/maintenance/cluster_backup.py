"""Backs the cluster up: a snapshot of etcd, the PKI, and the host's records."""

from contextlib import suppress
from datetime import UTC, datetime
from shlex import join, quote

from pyinfra_kubevirt.cluster import etcd
from pyinfra_kubevirt.cluster.kubeadm import CA_KEY
from pyinfra_kubevirt.findings import Finding, Refusal, Severity
from pyinfra_kubevirt.guests.copies import cluster_manifest as layout
from pyinfra_kubevirt.guests.copies import restic_output
from pyinfra_kubevirt.guests.copies.backups import cluster_tags
from pyinfra_kubevirt.guests.copies.cluster_manifest import ClusterManifest
from pyinfra_kubevirt.host import paths
from pyinfra_kubevirt.host.record import ClusterEntry
from pyinfra_kubevirt.objects import Object, Ref, dig
from pyinfra_kubevirt.objects.cluster import HOSTNAME, full_name
from pyinfra_kubevirt.objects.labels import CDI_API, KUBEVIRT_API
from pyinfra_kubevirt.objects.run_state import stays_off
from pyinfra_kubevirt.operations.cluster.node import node_state
from pyinfra_kubevirt.operations.common import files
from pyinfra_kubevirt.operations.guests import power
from pyinfra_kubevirt.operations.guests.copies.repository import (
    apply_retention,
    install_restic,
    must_be_created,
    remember,
    repository_of,
)
from pyinfra_kubevirt.operations.maintenance.cluster_restore import report_unfinished
from pyinfra_kubevirt.remote.restic import Repository
from pyinfra_kubevirt.runtime import Change, Session, Steps, check, on_control_plane, step

ON_HOST = f"{paths.STATE}/cluster-backups"
WORK = f"{paths.STATE}/cluster-copy"
_KEPT_ON_HOST = 3
_WHAT = "back up etcd, the PKI and the host's records"

# kubeadm's upgrades leave whole copies of etcd in /etc/kubernetes/tmp.
_COPY_FILES = f"""
cd {WORK}; mkdir {layout.KUBERNETES} {layout.RECORDS}
find /etc/kubernetes/ -mindepth 1 -maxdepth 1 ! -name tmp -exec cp -a -t {layout.KUBERNETES} {{}} +
find {paths.STATE}/ -mindepth 1 -maxdepth 1 ! -name {WORK.rpartition("/")[2]} \\
    ! -name {ON_HOST.rpartition("/")[2]} -exec cp -a -t {layout.RECORDS} {{}} +
"""
# restic keeps a backup of which it could not read every file (exit 3), so forget that one.
_STORE = r"""
cd {work}
status=0; output=$(restic backup --json {options} .) || status=$?
if [ $status = 0 ]; then echo "$output"; exit; fi
id=$(echo "$output" | sed -n 's/.*"snapshot_id":"\([0-9a-f]*\)".*/\1/p')
[ -z "$id" ] || restic forget --quiet "$id" >/dev/null
exit $status
"""


@check
def repository_is_set(session: Session) -> None:
    repository_of(session)


@step
@on_control_plane
def stored(session: Session) -> Steps:
    """Back the cluster up into `backup_repository`, or into a folder on the host if none is set."""
    yield from store(session)


def store(session: Session) -> Steps:
    """The work of `stored`, for the control plane's session. It stops nothing."""
    _require_control_plane(session)
    # A half-restored cluster would count as the newest backup, and could push out the good one.
    report_unfinished(session, Severity.ERROR)
    if not session.settings.backup_repository:
        yield Change(f"{_WHAT} to {ON_HOST}, which keeps the newest {_KEPT_ON_HOST}")
        try:
            _keep_on_host(session, _copy(session))
        finally:
            _discard_copy(session)
        return
    repository = repository_of(session)
    work = [f"{_WHAT} to {repository}"]
    yield from install_restic(session, repository, work[0])
    is_new = must_be_created(session, repository)
    work = [f"create the repository {repository}"] * is_new + work
    if policy := session.settings.backup_keep:
        work.append(f"DELETE the cluster's older backups, beyond {policy}")
    yield Change("\n    and ".join(work))
    if is_new:
        repository.run("restic init --quiet", doing=f"creating the repository {repository}")
    remember(session, repository)
    try:
        manifest = _copy(session)
        _give_to_restic(session, repository, manifest)
    finally:
        _discard_copy(session)
    left_out = [f"{each.claim}: {each.folder}" for each in manifest.left_out()]
    if left_out := [*left_out, *manifest.other_volumes]:
        finding = Finding(
            "volume-not-backed-up",
            "these volumes are on the host, and no backup holds their data:\n"
            + "\n".join(left_out),
            "If you need them after a restore, back them up yourself.",
            Severity.WARNING,
        )
        session.judge([finding])


def _require_control_plane(session: Session) -> None:
    if missing := {CA_KEY, etcd.STATIC_POD} - node_state(session).cluster.present:
        raise Refusal.of(
            "cluster-absent",
            f"the host has no control plane to back up: it lacks {', '.join(sorted(missing))}",
            "Run deploys/site.py first. An external etcd or CA is not covered.",
        )


def _copy(session: Session) -> ClusterManifest:
    session.cluster.wait_until_serving()
    session.progress("taking a snapshot of etcd")
    session.shell.run(
        f"mkdir -p {paths.STATE}; rm -rf {WORK}; mkdir -m 700 {WORK}\n"
        + etcd.save(WORK, layout.SNAPSHOT)
        + _COPY_FILES,
        doing="taking a snapshot of etcd",
    )
    manifest = _described(session)
    path = f"{WORK}/{layout.FILE}"
    session.shell.run(f"printf %s {quote(manifest.dump())} >{path}", doing=f"writing {path}")
    return manifest


def _described(session: Session) -> ClusterManifest:
    client, on_host, node = session.cluster, node_state(session).cluster, session.node_name
    machines = client.list(KUBEVIRT_API, "VirtualMachine")
    instances = {full_name(i): i for i in client.list(KUBEVIRT_API, "VirtualMachineInstance")}
    label = dig(client.get(Ref("v1", "Node", node)), "metadata", "labels", HOSTNAME, default=node)
    bound = client.list("v1", "PersistentVolume"), client.list("v1", "PersistentVolumeClaim")
    volumes = layout.volumes_on({node, label}, *bound, client.list(CDI_API, "DataVolume"), machines)
    strategies = {full_name(vm): _run_as(vm, instances.get(full_name(vm))) for vm in machines}
    entry = files.read_record(session).cluster or ClusterEntry(origin="found")
    namespace = session.settings.vm_namespace
    return ClusterManifest(
        format=1,
        taken=datetime.now(UTC),
        node=node,
        endpoint=on_host.endpoint or "",
        kubernetes_version=on_host.values.get("version", ""),
        pod_cidr=on_host.values.get("cluster-cidr", ""),
        service_cidr=on_host.values.get("service-cluster-ip-range", ""),
        vm_namespace=namespace,
        entry=entry.model_copy(update={"authorities": list(on_host.authorities)}),
        machines=tuple(strategies),
        guests=layout.guests_among(machines, namespace, volumes, strategies),
        volumes=volumes,
        other_volumes=layout.other_volumes_on({node, label}, *bound, machines),
    )


def _run_as(vm: Object, vmi: Object | None) -> str | None:
    owed: str | None = dig(vm, "metadata", "annotations", power.RESUME)
    return owed or (None if stays_off(vm, vmi) else vm["spec"].get("runStrategy", "Always"))


def _give_to_restic(session: Session, repository: Repository, manifest: ClusterManifest) -> None:
    doing, tags = "backing up the cluster", cluster_tags(manifest.cluster_id)
    options = join(["--host", manifest.node, "--tag", tags])
    session.progress(doing)
    output = repository.run(_STORE.format(work=WORK, options=options), doing=doing)
    new_id = restic_output.last_message(output, "summary").get("snapshot_id")
    # A folder that was unmounted meanwhile takes restic's files without an error.
    _, backups = repository.contents()
    if not (found := [each for each in backups if new_id and each.id.startswith(new_id)]):
        raise Refusal(restic_output.failure(doing, "the repository does not list the new backup"))
    session.log(f"Stored {found[0]}")
    apply_retention(session, repository, tags, backups)


def _keep_on_host(session: Session, manifest: ClusterManifest) -> None:
    name = f"{manifest.taken:%Y%m%dT%H%M%S}Z"
    session.shell.run(
        f"find {WORK} \\( -type f -o -type d \\) -exec sync {{}} +\n"
        f"mkdir -p -m 700 {ON_HOST}; cd {ON_HOST}; mv -T {WORK} {name}; sync .\n"
        f"ls -rd [0-9]*T*Z | grep -vx {name} | tail -n +{_KEPT_ON_HOST} | xargs -r rm -rf",
        doing=f"moving the backup to {ON_HOST}",
    )
    session.log(f"Stored the cluster's backup in {ON_HOST}/{name}")


def _discard_copy(session: Session) -> None:
    # The next backup clears it too, so a failure here must not hide this one's own.
    with suppress(Refusal):
        session.shell.run(f"rm -rf {WORK}", doing=f"deleting {WORK}")
