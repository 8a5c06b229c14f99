"""Recognises KubeVirt's fault with guests that take more than 20 seconds to start.

VFIO pins all of a guest's memory before it runs. virt-handler stops waiting for that after 20
seconds, takes the guest for dead and cleans up after it, while QEMU carries on.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pyinfra_kubevirt.findings import Finding, Refusal, Severity
from pyinfra_kubevirt.kube.client import Client
from pyinfra_kubevirt.kube.errors import ApiError
from pyinfra_kubevirt.kube.why_not_ready import pods_behind
from pyinfra_kubevirt.objects import Object, Ref, dig
from pyinfra_kubevirt.objects.readiness import is_start_overdue
from pyinfra_kubevirt.remote.connect import Cluster


@contextmanager
def naming_slow_start(cluster: Cluster, instance: Ref) -> Iterator[set[str]]:
    """Reports the fault when a wait for a start ends, whichever way it ends.

    The wait adds the uid of each instance that it sees starting, so that the events of an
    earlier start of the same guest are not counted.
    """
    uids: set[str] = set()
    try:
        yield uids
    except Refusal as refusal:
        if findings := _findings(cluster.client, instance, uids):
            raise Refusal(*refusal.findings, *findings) from None
        raise
    if findings := _findings(cluster.client, instance, uids):
        cluster.warn(findings)


def has_lost_container_disk(client: Client, vmi: Object) -> bool:
    """Whether the container that serves a disk has ended, which leaves the launcher not ready."""
    return dig(vmi, "status", "phase") == "Running" and any(
        each["name"].startswith("volume") and dig(each, "state", "terminated")
        for pod in pods_behind(client, vmi)
        for each in dig(pod, "status", "containerStatuses", default=[])
    )


def _findings(client: Client, instance: Ref, uids: set[str]) -> list[Finding]:
    events: list[Object] = []
    if uids:
        with suppress(ApiError):
            fields = f"involvedObject.kind={instance.kind},involvedObject.name={instance.name}"
            events = client.list("v1", "Event", instance.namespace, fields=fields)
    if not any(
        dig(event, "involvedObject", "uid") in uids and is_start_overdue(event.get("message", ""))
        for event in events
    ):
        return []
    problem = (
        f"guest {instance.name} took longer to start than the 20 s that KubeVirt allows\n"
        "KubeVirt up to v1.9.0 then cleans up after the guest while it is still starting. The "
        "guest usually runs, but hotplug fails until its next start, and a guest with a container "
        "disk, such as the drivers CD, may never become ready. KubeVirt also takes its next "
        "shutdown for a crash, so a guest that is shut down from within starts again."
    )
    remedy = (
        "A guest with a card has all its memory pinned before it runs, so give it less memory or "
        "start it while the host is idle. A KubeVirt release with the fix for "
        "https://github.com/kubevirt/kubevirt/issues/17367 does not have this fault."
    )
    return [Finding("guest-start-slow", problem, remedy, Severity.WARNING)]
