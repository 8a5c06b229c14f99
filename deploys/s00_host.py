"""Stage 00: the IOMMU, the cards on vfio-pci, and what else the guests need of the host."""

from pyinfra.context import ctx_host

from pyinfra_kubevirt.deploys._platforms import replaceable
from pyinfra_kubevirt.host.role import Role
from pyinfra_kubevirt.operations.host import binding, boot, bridge, network_change
from pyinfra_kubevirt.operations.maintenance import cpus_and_pages, reboot
from pyinfra_kubevirt.operations.site import preconditions
from pyinfra_kubevirt.runtime import run_as_file, stage
from pyinfra_kubevirt.runtime.roster import role_of
from pyinfra_kubevirt.settings import Settings


@stage("00 Host")
@replaceable
def host(settings: Settings) -> None:
    """Stage 00: every function of the chosen cards is on vfio-pci, now and at each boot.

    For vGPU and DRA, which need the vendor's driver, it only turns the IOMMU on. It also binds
    the guests' other PCI devices, sets CPUs and huge pages aside, and builds the LAN's bridge.
    """
    if role_of(ctx_host.get()) is not Role.ALONE:
        preconditions.have_a_card(name="Some host has a card")
    if settings.lan_interface:
        network_change.none_is_pending(name="No change of the network is half done")
    preconditions.for_binding(name="The host has nothing that we cannot fix")
    boot.iommu_options(name="The kernel boots with the IOMMU on")
    boot.nvidia_guard(name="NVIDIA's driver is not reloaded for ever")
    boot.binding(name="The initramfs binds the cards")
    binding.without_reboot(name="Functions with no driver are bound at once")
    cpus_and_pages.configured(name="CPUs and huge pages are as the guests need them")
    reboot.reboot_if_needed(name="No reboot is pending")
    binding.confirm_drivers(name="The cards are on their driver")
    if settings.lan_interface:
        bridge.built(name=f"The bridge {settings.bridge} is on {settings.lan_interface}")


run_as_file(__name__, host)
