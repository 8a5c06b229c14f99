"""Judges `backup_max_age` for `status` and the doctor, from what the repository lists."""

from dataclasses import dataclass, field
from datetime import UTC, datetime

from pyinfra_kubevirt.findings import Finding, Refusal
from pyinfra_kubevirt.guests.copies.backups import last_taken, overdue
from pyinfra_kubevirt.objects import dig
from pyinfra_kubevirt.objects.cluster import ClusterState, full_name
from pyinfra_kubevirt.remote.restic import Repository
from pyinfra_kubevirt.remote.shell import Shell
from pyinfra_kubevirt.settings import Settings

_PATIENCE_SECONDS = 60


@dataclass(frozen=True)
class BackupAges:
    newest: dict[str, datetime | None] = field(default_factory=dict)
    """When each of the host's guests was last backed up, by `namespace/name`."""
    findings: tuple[Finding, ...] = ()


def read_backup_ages(
    shell: Shell, settings: Settings, cluster: ClusterState, node: str
) -> BackupAges:
    """Ask the repository about the declared guests that live on a node, if an age is set."""
    declared = {f"{settings.vm_namespace}/{guest.name}" for guest in settings.declared_guests}
    guests = [
        name
        for vm in cluster.vms
        if (name := full_name(vm)) in declared
        if cluster.home_of(name, dig(vm, "spec", "template", "spec")) in (None, node)
    ]
    if not (guests and (max_age := settings.backup_max_age)):
        return BackupAges()
    newest: dict[str, datetime | None] = {}
    try:
        backups = Repository(shell, settings, _PATIENCE_SECONDS).existing_backups()
    except Refusal as refusal:
        findings = list(refusal.findings)
    else:
        newest = {guest: last_taken(backups, guest, node) for guest in guests}
        now = datetime.now(UTC)
        findings = [each for g, taken in newest.items() for each in overdue(g, taken, max_age, now)]
    return BackupAges(newest, tuple(each.under(settings.waived_findings) for each in findings))
