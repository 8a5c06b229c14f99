"""Stage 07: the guests, their disks and their RDP Services."""

from pyinfra_kubevirt.checks.host import BINDING, WORKSTATION
from pyinfra_kubevirt.operations.guests import (
    create,
    declared_state,
    endpoints,
    grow_disks,
    hardware,
    service_state,
    services,
    system_disks,
)
from pyinfra_kubevirt.operations.guests.windows import install, media
from pyinfra_kubevirt.operations.site import preconditions, verify
from pyinfra_kubevirt.runtime import run_as_file, stage
from pyinfra_kubevirt.settings import Settings


@stage("07 Windows VM")
def windows_vm(settings: Settings) -> None:
    """Stage 07: copy each guest a disk from its golden volume, and boot it with its cards."""
    create.configured(name="A guest is configured")
    service_state.respected(name="A host that is out of service keeps its guests off")
    verify.host_and_guests(
        name="Cards are on their driver, and the guests fit", checks=(*BINDING, *WORKSTATION)
    )
    if any(guest.lan or guest.uses_host_hardware for guest in settings.declared_guests):
        hardware.offered(name="The node offers the guests' devices, CPUs and huge pages")
        hardware.lan_networks(name="The LAN's networks are defined")
    preconditions.room_for_guests(name="The cluster has memory and CPU for the guests")
    if not settings.builds_cluster:
        preconditions.for_guests(name="The nodes have cards for the guests")
    if settings.installs_windows:
        media.usable(name="Windows can be installed from what the settings name")
        media.outdated_cds(name="No install has a CD from an earlier ISO or driver")
    system_disks.disks(name="Disks")
    if settings.installs_windows:
        media.driver_cds(name="GPU drivers are on CDs")
    services.expose_at_fixed_addresses(name="Services with fixed addresses")
    services.services(name="Services")
    declared_state.stopped(name="Guests whose state is stopped are off")
    grow_disks.grown(name="Disks of stopped guests have their sizes", of_running_guests=False)
    create.machines(name="Virtual machines")
    grow_disks.grown(name="Disks of running guests have their sizes", of_running_guests=True)
    declared_state.running(name="Guests whose state is running are on")
    create.resume(name="No guest is left off by an interrupted run")
    install.windows(name="Unattended installs have ended")
    create.running(name="Guests run")
    verify.host(name="Cards stayed on their driver", checks=BINDING)
    endpoints.in_summary(name="The guests' addresses are known")


run_as_file(__name__, windows_vm)
