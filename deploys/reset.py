"""The way back. It runs only on hosts that `confirm_reset` names."""

from pyinfra.context import ctx_host

from pyinfra_kubevirt.operations.cluster import shutdown_guard
from pyinfra_kubevirt.operations.disks import kept
from pyinfra_kubevirt.operations.host import bridge, network_change
from pyinfra_kubevirt.operations.maintenance import kernel_default
from pyinfra_kubevirt.operations.reset import keep_disks, leave_cluster, restore_host
from pyinfra_kubevirt.runtime import run_as_file, stage
from pyinfra_kubevirt.settings import Settings


@stage("Reset")
def reset(settings: Settings) -> None:
    """Remove a worker, or the whole stack. Guests' disks are kept unless a setting says so."""
    leave_cluster.require_confirmation(
        name="The reset is confirmed, and this library built the cluster"
    )
    if ctx_host.get().name not in settings.confirm_reset:
        return
    leave_cluster.guests_off(name="Guests are shut down")
    keep_disks.secure_disks(name="Guests' disks are safe from the reset")
    leave_cluster.cards_withdrawn(name="KubeVirt no longer permits a worker's cards")
    leave_cluster.worker_left(name="Workers have left the cluster")
    leave_cluster.kubevirt_removed(name="KubeVirt is uninstalled")
    leave_cluster.cluster_removed(name="The cluster is gone")
    shutdown_guard.disabled(name="A shutdown of the host no longer waits for guests")
    restore_host.huge_pages_freed(name="The guests' huge pages are free")
    kernel_default.released(name="GRUB boots the newest kernel again")
    restore_host.files_restored(name="The host's files are as they were before the install")
    restore_host.packages_removed(name="Packages that this library installed are gone")
    restore_host.binding_removed(name="The next boot leaves the cards to the host")
    restore_host.grub_restored(name="GRUB is as it was")
    network_change.none_is_pending(name="No change of the network is half done")
    bridge.removed(name="The host's network is as it was")
    kept.delete_if_confirmed(name="Disks are kept, or deleted if that was asked")
    restore_host.record_closed(name="Nothing else from this library is left")


run_as_file(__name__, reset)
