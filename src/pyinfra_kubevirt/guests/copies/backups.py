"""Our backups as restic lists them: which one is meant, and whether it is recent."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from pyinfra_kubevirt.findings import Finding, Refusal
from pyinfra_kubevirt.guests.copies.manifest import time_shown

OUR_TAG = "pyinfra-kubevirt"
_GUEST_TAG = "guest:"
_VOLUME_TAG = "volume:"
_CLUSTER_TAG = "cluster:"


@dataclass(frozen=True)
class Backup:
    id: str
    guest: str
    """As `namespace/name`."""
    node: str
    taken: datetime
    volume: str = ""
    """The system disk's PersistentVolume, which tells a guest from an earlier one of its name."""

    @property
    def short_id(self) -> str:
        return self.id[:8]

    def __str__(self) -> str:
        return f"backup {self.short_id} of {self.guest} ({time_shown(self.taken)}, on {self.node})"


@dataclass(frozen=True)
class ClusterBackup(Backup):
    """A backup of no guest, but of etcd, the PKI and the host's records."""

    cluster: str = ""
    """The start of its CA's hash, which tells a cluster from an earlier one on the same node."""

    def __str__(self) -> str:
        return f"backup {self.short_id} of the cluster ({time_shown(self.taken)}, on {self.node})"


def cluster_tags(cluster: str) -> str:
    return f"{OUR_TAG},{_CLUSTER_TAG}{cluster}"


def tags_of(guest: str, volume: str) -> str:
    return f"{OUR_TAG},{_GUEST_TAG}{guest},{_VOLUME_TAG}{volume}"


def _volume_in(tags: Iterable[str]) -> str:
    return next((t.removeprefix(_VOLUME_TAG) for t in tags if t.startswith(_VOLUME_TAG)), "")


def parse_backups(listing: str) -> list[Backup]:
    """Return the guests' backups in the output of `restic snapshots --json`, oldest first."""
    return _tagged(listing, _GUEST_TAG)


def parse_cluster_backups(listing: str) -> list[ClusterBackup]:
    found = _tagged(listing, _CLUSTER_TAG)
    return [ClusterBackup(each.id, "", each.node, each.taken, cluster=each.guest) for each in found]


def _tagged(listing: str, prefix: str) -> list[Backup]:
    try:
        found = [
            Backup(
                str(each["id"]),
                tag.removeprefix(prefix),
                str(each.get("hostname", "")),
                datetime.fromisoformat(each["time"]).astimezone(),
                _volume_in(tags),
            )
            for each in json.loads(listing) or []
            if OUR_TAG in (tags := each.get("tags") or [])
            for tag in tags
            if tag.startswith(prefix)
        ]
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError):
        raise Refusal.of(
            "backup-failed",
            f"restic's list of backups cannot be read: {listing[:200]!r}",
            "Check that the host's restic is version 0.14 or newer.",
        ) from None
    return sorted(found, key=lambda backup: backup.taken)


def with_id(backups: Iterable[Backup], wanted: str) -> Backup:
    if len(found := [each for each in backups if each.id.startswith(wanted)]) != 1:
        raise Refusal.of(
            "backup-absent",
            f"the repository has {len(found) or 'no'} backups of that guest with the id {wanted}",
            "Take an id from: pyinfra-kubevirt guest backups inventory.py",
        )
    return found[0]


def newest(backups: Sequence[Backup], guest: str, node: str) -> Backup:
    """Return a guest's newest backup, unless that could be of another guest of that name."""
    if not (found := [each for each in backups if each.guest == guest]):
        others = ", ".join(sorted({each.guest for each in backups})) or "none"
        raise Refusal.of(
            "backup-absent",
            f"the repository has no backup of {guest}; the guests that it has are: {others}",
            "Correct the name or backup_repository. For a backup from before a rename, use --from.",
        )
    if found[-1].node != node and len(nodes := {each.node for each in found}) > 1:
        raise Refusal.of(
            "backup-ambiguous",
            f"several hosts have backed up a guest {guest} ({', '.join(sorted(nodes))}), and the "
            f"newest backup is not from {node}",
            "Choose one with --from. To list them: pyinfra-kubevirt guest backups inventory.py",
        )
    if len(last_of_each := {each.volume: each for each in found}) > 1:
        raise Refusal.of(
            "backup-ambiguous",
            f"the backups of {guest} are of several system disks, as after a rebuild. The newest "
            "of each disk is:\n" + "\n".join(map(str, last_of_each.values())),
            "Choose one with --from.",
        )
    return found[-1]


def last_taken(backups: Iterable[Backup], guest: str, node: str) -> datetime | None:
    return max((b.taken for b in backups if (b.guest, b.node) == (guest, node)), default=None)


def overdue(
    guest: str, taken: datetime | None, max_age: timedelta, now: datetime
) -> Iterator[Finding]:
    if taken is None:
        problem = f"guest {guest} has no backup from its host in the repository"
    elif now - taken > max_age:
        problem = (
            f"the newest backup of guest {guest} is from {time_shown(taken)}, "
            f"{_hours(now - taken)} ago, and backup_max_age is {_hours(max_age)}"
        )
    else:
        return
    command = f"pyinfra-kubevirt guest backup inventory.py {guest.rpartition('/')[2]}"
    yield Finding("backup-overdue", problem, f"Check your schedule, and run: {command}")


def _hours(span: timedelta) -> str:
    return f"{span / timedelta(hours=1):.1f} hours"
