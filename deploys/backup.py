"""Everything that deploys/restore.py needs, into the restic repository."""

from pyinfra_kubevirt.operations import guest
from pyinfra_kubevirt.operations.maintenance import cluster_backup
from pyinfra_kubevirt.runtime import run_as_file, stage
from pyinfra_kubevirt.settings import Settings


@stage("Backup")
def backup(settings: Settings) -> None:
    """Put the cluster, if this library builds it, and every guest into `backup_repository`."""
    cluster_backup.repository_is_set(name="A repository is set")
    if settings.builds_cluster:
        cluster_backup.stored(name="The cluster is backed up")
    guest.backup(name="Every guest is backed up")


run_as_file(__name__, backup)
