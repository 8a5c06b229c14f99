"""The way back. It runs only on hosts that `confirm_reset` names."""

from pyinfra.context import ctx_host

from pyinfra_kubevirt.operations import _kept, _retire, _safekeeping, _undo
from pyinfra_kubevirt.runtime import run_as_file, stage
from pyinfra_kubevirt.settings import Settings


@stage("Reset")
def reset(settings: Settings) -> None:
    """Remove a worker, or the whole stack. Guests' disks are kept unless a setting says so."""
    _retire.confirmed(name="The host is named, and its cluster is ours")
    if ctx_host.get().name not in settings.confirm_reset:
        return
    _retire.guests_off(name="Guests are shut down")
    _safekeeping.disks_secured(name="Disks are safe from what follows")
    _retire.cards_withdrawn(name="KubeVirt no longer permits a worker's cards")
    _retire.worker_left(name="Workers have left the cluster")
    _retire.kubevirt_removed(name="KubeVirt is uninstalled")
    _retire.cluster_removed(name="The cluster is gone")
    _undo.files_restored(name="Files are as they were")
    _undo.packages_removed(name="Our packages are gone")
    _undo.binding_removed(name="The next boot leaves the cards to the host")
    _undo.grub_restored(name="GRUB is as it was")
    _kept.deleted(name="Disks are kept, or deleted if that was asked")
    _undo.record_closed(name="Nothing else of ours is left")


run_as_file(__name__, reset)
