"""Settings for guests and their disks."""

from pydantic import Field

from pyinfra_kubevirt.settings.values import HostPath, Name, Section


class GuestSettings(Section):
    vm_namespace: Name = Field("vms", description="Holds the guests and their disks.")
    windows_vm_image_remote_path: HostPath | None = Field(
        None, description="A qcow2 image on the host."
    )

    @property
    def has_guests(self) -> bool:
        return self.windows_vm_image_remote_path is not None
