"""Sees whether a guest that is asked to stop shuts down cleanly.

KubeVirt removes the instance and its launcher right after the guest ends, so polling would miss
how it ended. After a slow start (see `gpu/slow_start.py`), KubeVirt reports even a clean shutdown
as a crash. Only the launcher's log tells the two apart.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

import gevent
from gevent.event import Event

from pyinfra_kubevirt.findings import Finding
from pyinfra_kubevirt.kube.client import Client
from pyinfra_kubevirt.kube.errors import ApiError
from pyinfra_kubevirt.objects import Object, Ref, dig
from pyinfra_kubevirt.objects.cluster import CREATED_BY, is_live
from pyinfra_kubevirt.objects.labels import KUBEVIRT_API

# libvirt's event "shutdown", with the reason "guest": the guest has switched itself off.
_POWERED_ITSELF_OFF = re.compile(rb"DomainLifecycle event .* with event id 6 reason 1 received")
_CONNECT_SECONDS = 5
_LAST_LINES_SECONDS = 1


class ShutdownWatch:
    def __init__(self, client: Client, vmi: Object) -> None:
        self._client, self._vmi, self._ref = client, vmi, Ref.of(vmi)
        self._phases = [dig(vmi, "status", "phase")]
        self._powered_itself_off = Event()

    def record_phases(self, is_connected: Event) -> None:
        ref = self._ref
        while True:
            for _, seen in self._client.watch(
                KUBEVIRT_API, ref.kind, ref.namespace, fields=f"metadata.name={ref.name}"
            ):
                if seen["metadata"]["uid"] == self._vmi["metadata"]["uid"]:
                    self._phases.append(dig(seen, "status", "phase"))
                is_connected.set()
            gevent.sleep(0.5)

    def read_log(self, launcher: Ref, was_tried: Event) -> None:
        with self._client.spare_watches:
            while not self._powered_itself_off.is_set():
                with (
                    suppress(ApiError),
                    closing(self._client.follow_log(launcher, "compute", tail=200)) as lines,
                ):
                    was_tried.set()
                    if any(map(_POWERED_ITSELF_OFF.search, lines)):
                        self._powered_itself_off.set()
                was_tried.set()
                gevent.sleep(2)

    def unless_clean(self) -> tuple[Finding, ...]:
        """Call this once the guest has ended."""
        if self._phases[0] != "Running":
            return ()
        name, uid = self._ref.name, self._vmi["metadata"]["uid"]
        fields = f"involvedObject.uid={uid},reason=Stopped"
        stops = self._client.list("v1", "Event", self._ref.namespace, fields=fields)
        reports = {*self._phases, *(each.get("type") for each in stops)}
        has_failed = bool(reports & {"Failed", "Warning"})
        if reports & {"Succeeded", "Normal"} and not has_failed:
            return ()
        if self._powered_itself_off.wait(_LAST_LINES_SECONDS):
            return ()
        if has_failed:
            problem = (
                f"guest {name} did not shut down: it crashed or was cut off, with "
                f"{grace_seconds(self._vmi)} s allowed"
            )
            remedy = "Install the guest agent, and have the power button shut the guest down."
            return (Finding("shutdown-forced", problem, remedy),)
        problem = f"guest {name} is off, but neither its phase nor an event shows how it ended"
        return (Finding("shutdown-unconfirmed", problem, "Look at the guest's own log."),)


@contextmanager
def watching_shutdown(client: Client, vmi: Object) -> Iterator[ShutdownWatch]:
    watch = ShutdownWatch(client, vmi)
    followers: list[Callable[[Event], None]] = [watch.record_phases]
    followers += [partial(watch.read_log, Ref.of(pod)) for pod in launchers(client, vmi)]
    connected = {follow: Event() for follow in followers}
    watchers = [gevent.spawn(follow, event) for follow, event in connected.items()]
    try:
        gevent.wait(list(connected.values()), timeout=_CONNECT_SECONDS)
        yield watch
    finally:
        gevent.killall(watchers)


def launchers(client: Client, vmi: Object) -> list[Object]:
    label = f"{CREATED_BY}={vmi['metadata']['uid']}"
    return list(filter(is_live, client.list("v1", "Pod", Ref.of(vmi).namespace, label)))


def grace_seconds(vmi: Object) -> int:
    return int(dig(vmi, "spec", "terminationGracePeriodSeconds", default=30))
