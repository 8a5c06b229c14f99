"""Which hosts of an inventory make up one cluster, and what they share during a run."""

from collections.abc import Callable, Iterator
from typing import cast

from gevent.lock import RLock
from pyinfra.api.host import Host

from pyinfra_kubevirt.findings import Finding, Refusal
from pyinfra_kubevirt.guests.placement import Homes
from pyinfra_kubevirt.host.role import Role
from pyinfra_kubevirt.kube.read_cache import ReadCache
from pyinfra_kubevirt.runtime.pyinfra_internals.hosts import (
    is_taking_part,
    visit_control_plane_first,
)
from pyinfra_kubevirt.runtime.run_once import Turn
from pyinfra_kubevirt.settings import Settings
from pyinfra_kubevirt.settings.agreement import disagreements

_KEY = "pyinfra_kubevirt_roster"


def role_of(host: Host) -> Role:
    return Role.in_groups(host.groups)


class Roster:
    def __init__(self, control_plane: Host, workers: list[Host]) -> None:
        self.control_plane = control_plane
        self.hosts = [control_plane, *workers]
        self.turns: dict[tuple[bool, str], Turn] = {}
        self.read_cache = ReadCache()
        self.deferred_waits: list[Callable[[], None]] = []
        """Waits that are still owed. The host that began one may not be the one to finish it."""
        self.rebooting, self.placing = RLock(), RLock()
        self.lost_in_reboot: str | None = None
        """A host whose turn it was, and that did not come back."""
        self.failed_upgrade: str | None = None
        """A worker whose upgrade has failed in this run."""
        self.installed_versions: dict[str, str] = {}
        """By setting, the versions seen so far. They hold where the inventory gives none."""
        self.homes: dict[bool, Homes] = {}
        """Where each guest lives, as the preview found (True) and as the real run did."""
        self.stage_settings: dict[str, tuple[Host, Settings]] = {}

    @classmethod
    def of(cls, host: Host) -> "Roster":
        """Return the roster of the host's cluster. Refuse groups that make no cluster.

        A host in neither control_plane nor workers has a roster of its own.
        """
        if _KEY not in host.connector_data:
            roster = cls(host, []) if role_of(host) is Role.ALONE else cls._from_groups(host)
            for member in roster.hosts:
                member.connector_data[_KEY] = roster
        return cast(Roster, host.connector_data[_KEY])

    @classmethod
    def _from_groups(cls, host: Host) -> "Roster":
        planes, workers = (
            [each for each in host.inventory if role in each.groups]
            for role in (Role.CONTROL_PLANE, Role.WORKER)
        )
        if findings := list(_faults(planes, workers)):
            raise Refusal(*findings)
        if workers:
            visit_control_plane_first(host.state)
        return cls(planes[0], workers)

    @property
    def taking_part(self) -> list[Host]:
        """The hosts that this run has reached, and that have not failed."""
        return list(filter(is_taking_part, self.hosts))

    def require_agreement(self, stage: str, host: Host, settings: Settings) -> None:
        """Refuse cluster-wide settings that differ from the first ones given for this stage."""
        first, theirs = self.stage_settings.setdefault(stage, (host, settings))
        if first is not host and (
            found := [*disagreements((first.name, host.name), theirs, settings)]
        ):
            raise Refusal(*found)

    def turn(self, operation: str) -> Turn:
        return self.turns.setdefault((self.control_plane.state.is_executing, operation), Turn())


def _faults(planes: list[Host], workers: list[Host]) -> Iterator[Finding]:
    if len(planes) > 1:
        yield Finding(
            "control-plane-count",
            f"the group control_plane has {len(planes)} hosts ({', '.join(map(str, planes))}), "
            "and a cluster with more than one control plane is not supported",
            "Keep one host in control_plane. Move the others to workers, or to another inventory.",
        )
    if not planes:
        yield Finding(
            "control-plane-count",
            "the inventory has workers, but no host in the group control_plane",
            "List the control plane's host in that group, even if it is built already. To leave "
            "that host as it is, use --limit workers.",
        )
    for host in planes:
        if host in workers:
            yield Finding(
                "role-conflict",
                f"{host.name} is in both control_plane and workers",
                "Take it out of workers. A control plane runs guests too.",
            )
