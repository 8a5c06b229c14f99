"""Reads at once what site's operations would ask for one after another."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from pyinfra_kubevirt.addons import pins
from pyinfra_kubevirt.addons.hyperconverged import API_VERSIONS, KIND
from pyinfra_kubevirt.facts.boot import BootSetup
from pyinfra_kubevirt.facts.digest import FileDigests
from pyinfra_kubevirt.facts.files import HostFiles
from pyinfra_kubevirt.facts.images import ImageFiles
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.gpu import proof_record
from pyinfra_kubevirt.host import paths
from pyinfra_kubevirt.kube.client import Client, concurrently
from pyinfra_kubevirt.objects import Ref
from pyinfra_kubevirt.operations.cluster.installed_version import note_kubernetes
from pyinfra_kubevirt.operations.cluster.node import node_setup
from pyinfra_kubevirt.operations.disks.sources import remote_paths
from pyinfra_kubevirt.remote.bundles import bundle
from pyinfra_kubevirt.remote.downloads import is_at_hand
from pyinfra_kubevirt.remote.fact_cache import Question
from pyinfra_kubevirt.remote.survey import survey_objects
from pyinfra_kubevirt.runtime import Session, check
from pyinfra_kubevirt.runtime.pyinfra_internals.hosts import current_operation

Read = Callable[[], object]
_ALSO_READ = (
    Ref("v1", "ServiceAccount", "default", "default"),
    Ref("v1", "Namespace", proof_record.NAMESPACE),
    Ref("rbac.authorization.k8s.io/v1", "Role", "kube-proxy", "kube-system"),
)
_SURVEYED = ("Deployment", "DaemonSet", "Service", "StorageClass")


@check
def read_ahead(session: Session) -> None:
    """Read the host and the cluster ahead of the operations that need them.

    A read that fails here is left for the operation that needs it to report.
    """
    if not session.previewing:
        session.lock_host()
    reads: list[Read] = [
        partial(session.fact_cache.read_together, batch) for batch in _of_the_host(session)
    ]
    if session.roster.read_cache.start((session.previewing, current_operation(session.host))):
        reads.insert(0, partial(_of_the_cluster, session))
    _all_at_once(reads)
    with suppress(Refusal):
        note_kubernetes(session)


def _of_the_host(session: Session) -> list[list[Question[Any]]]:
    """Return the facts to read from the host, in batches of one command each.

    There are three, because sshd allows ten sessions, and the lock and the API may need seven.
    """
    if not (session.sees_host and session.settings.builds_cluster):
        return []
    images = [Question(ImageFiles, (listed,))] if (listed := remote_paths(session)) else []
    return [
        [session.snapshot, Question(BootSetup)],
        [node_setup(session)],
        [
            Question(FileDigests, ((paths.VIRTCTL,),)),
            Question(HostFiles, (paths.MANAGED,)),
            *images,
        ],
    ]


def _of_the_cluster(session: Session) -> None:
    with session.only_if_up():
        client = session.cluster
        client.patience = 0
        manifests = (pins.manifest(session.settings, c) for c in pins.components(session.settings))
        # A file that has never been fetched has not been applied from here.
        objects = [obj for each in manifests if is_at_hand(each) for obj in bundle(each)]
        refs = [*_ALSO_READ, *(Ref.of(obj) for obj in objects if obj["kind"] not in _SURVEYED)]
        _all_at_once(
            [
                partial(survey_objects, client),
                *(partial(client.serves, version, KIND) for version in API_VERSIONS),
                *(partial(Client.get, client, ref) for ref in refs),
            ]
        )


def _all_at_once(reads: list[Read]) -> None:
    with suppress(Refusal):
        concurrently(lambda read: read(), reads)
