"""Finds the guests that live on a host, by looking at the cluster and at its other hosts."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from pyinfra_kubevirt.disks import volumes
from pyinfra_kubevirt.facts.images import ImageFiles
from pyinfra_kubevirt.findings import Finding, Refusal
from pyinfra_kubevirt.guests.check_fit_host import guests_fit
from pyinfra_kubevirt.guests.placement import Homes, Placement
from pyinfra_kubevirt.host.cards import select
from pyinfra_kubevirt.host.role import Role
from pyinfra_kubevirt.objects import Object
from pyinfra_kubevirt.objects.cluster import volume_node
from pyinfra_kubevirt.objects.labels import CDI_API
from pyinfra_kubevirt.operations.disks import kept
from pyinfra_kubevirt.operations.disks.volumes import golden_name
from pyinfra_kubevirt.operations.guests import capacity, service_state
from pyinfra_kubevirt.operations.guests.undeclared import settings_by_host
from pyinfra_kubevirt.runtime import Session
from pyinfra_kubevirt.settings.agreement import namesakes
from pyinfra_kubevirt.settings.guests import Guest


def guests_here(session: Session) -> tuple[Guest, ...]:
    """Return the guests that live on this host. The first call places those of the cluster.

    Site sees none on a host that is out of service, and so neither changes nor starts any.
    """
    homes = _homes(session)
    if service_state.is_passed_over(session):
        return ()
    declared = session.settings.declared_guests
    return tuple(guest for guest in declared if homes.get(guest.name) == session.host.name)


def guests_meant_to_run(session: Session) -> list[Guest]:
    """Return this host's guests apart from those that are kept off, which are named in the log."""
    if service_state.absence(session):
        session.log("The guests are left out, because this host is out of service")
        return []
    for guest in (each for each in guests_here(session) if each.is_kept_off):
        session.log(f"Guest {guest.name} is left out, because its state in the settings is stopped")
    return [guest for guest in guests_here(session) if not guest.is_kept_off]


def require_homes(session: Session) -> None:
    """Refuse if hosts disagree about a guest, or if a guest of this host has nowhere to live."""
    if session.role is not Role.ALONE:
        session.judge(namesakes(_declared(session)))
        homes = (_homes(session).get(guest.name) for guest in session.settings.declared_guests)
        session.judge(home for home in homes if isinstance(home, Finding))


def guests_of_the_cluster(session: Session) -> list[str]:
    return list(_homes(session))


def guests_elsewhere(session: Session) -> dict[str, str]:
    """Return the guests that this host declares but another host of the run has, with that host."""
    homes = _homes(session)
    return {
        guest.name: home
        for guest in session.settings.declared_guests
        if isinstance(home := homes.get(guest.name), str) and home != session.host.name
    }


def guests_left_out(session: Session, names: Iterable[str]) -> list[str]:
    """Return the named guests that live on no host of this run."""
    return [name for name in names if not isinstance(_homes(session).get(name), str)]


def _declared(session: Session) -> dict[str, tuple[Guest, ...]]:
    return {name: each.declared_guests for name, each in settings_by_host(session).items()}


def _homes(session: Session) -> Homes:
    if session.role is Role.ALONE:
        return {guest.name: session.host.name for guest in session.settings.declared_guests}
    roster = session.roster
    with roster.placing:
        if session.previewing not in roster.homes:
            roster.homes[session.previewing] = _Evidence(session).placement.homes()
    return roster.homes[session.previewing]


class _Evidence:
    """What the hosts and the cluster show about where each guest can live."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._peers = {peer.host.name: peer for peer in session.peers if _is_sound(peer)}
        declared = _declared(session)
        self._volumes: dict[str, Object] = {}
        if any(declared.values()):
            found = session.objects.list(CDI_API, "DataVolume", session.settings.vm_namespace)
            self._volumes = {each["metadata"]["name"]: each for each in found}
        for peer in self._peers.values():
            self._count_kept_disks(peer)
        for host in (each for each in session.roster.hosts if each.name not in self._peers):
            # Count a failed host's kept disks too, or its guest would be made anew on another host.
            with suppress(Refusal):
                if host.connected and Session.of(host).shell.link.is_up:
                    self._count_kept_disks(Session.of(host))
        self.placement = Placement(
            declared,
            {name: peer.node_name for name, peer in self._peers.items()},
            self._lack,
            self._node_of_disk,
            has_every_host=len(self._peers) == len(session.roster.hosts),
        )

    def _count_kept_disks(self, member: Session) -> None:
        """Add a host's kept disks to the known volumes, since they too tie a guest to a node."""
        for disk in kept.on_host(member):
            volume = disk.data_volume(member.node_name)
            if volume and disk.namespace == member.settings.vm_namespace:
                self._volumes.setdefault(disk.name, volume)

    def _node_of_disk(self, guest: Guest) -> str | None:
        first = volumes.disk_name(guest)
        disks = volumes.our_generations(first, self._volumes)
        disks = disks or volumes.generations(first, self._volumes)
        return volume_node(self._volumes[disks[0]]) if disks else None

    def _lack(self, host: str, guests: Sequence[Guest]) -> str:
        peer, guest = self._peers[host], guests[-1]
        state, settings = peer.host_state, peer.settings
        if guest.gpus and not select(state, settings).cards:
            return "it has no card"
        in_cluster = capacity.shortages(self._session, state, settings, guests)
        if guest.is_kept_off:
            # Its disk will tie it to this host, so it must fit there when its turn comes.
            guests = [guest.model_copy(update={"state": None})]
        for finding in [*guests_fit(state, settings, guests), *in_cluster]:
            if finding.is_error and finding.code not in settings.waived_findings:
                return finding.problem
        for target in guest.image_targets:
            path = target.image_remote_path
            golden = volumes.our_generations(golden_name(peer, target), self._volumes)
            if path and not golden and not any(peer.fact(ImageFiles, (path,))):
                return f"it has no {path}"
        return ""


def _is_sound(peer: Session) -> bool:
    """Return whether the host can be read. A host that cannot is about to fail in its own steps."""
    with suppress(Refusal):
        return bool(peer.host_state.hostname and peer.node_name)
    return False
