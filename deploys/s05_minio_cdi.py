"""Stage 05: CDI, and a golden volume for each guest's image."""

from pyinfra_kubevirt.operations.addons import cdi, minio
from pyinfra_kubevirt.operations.common import converge
from pyinfra_kubevirt.operations.disks import kept
from pyinfra_kubevirt.operations.guests import create, images
from pyinfra_kubevirt.operations.guests.windows import media
from pyinfra_kubevirt.operations.site import preconditions, verify
from pyinfra_kubevirt.runtime import run_as_file, stage
from pyinfra_kubevirt.settings import Settings


@stage("05 MinIO and CDI")
def minio_cdi(settings: Settings) -> None:
    """Stage 05: install CDI, and import each guest's image into a golden volume."""
    if settings.has_guests:
        create.configured(name="Each guest has a host")
        verify.host_and_guests(name="The guests fit the host")
    cdi.cdi_operator(name="CDI operator")
    cdi.cdi_resource(name="CDI")
    converge.addons_are_ready(name="The add-ons are ready")
    if settings.has_guests:
        preconditions.room_for_guests(name="The cluster has memory and CPU for the guests")
    if settings.builds_cluster:
        kept.attach_all(name="Disks that a reset kept are attached")
    if settings.installs_windows:
        media.usable(name="Windows can be installed from what the settings name")
    if settings.uses_minio:
        minio.object_store(name="Object store")
    if settings.has_guests:
        images.golden(name="Golden volumes")


run_as_file(__name__, minio_cdi)
