"""Settings for where disks are kept."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from pyinfra_kubevirt.settings.values import DnsName, Image, Many, Section, Version, matching

CLASS_NAMES = {"local-path": "local-path", "nfs": "nfs-subdir", "hostpath": "hostpath-csi"}

_SEGMENTS = r"(?:/[\w-][\w.-]*)+"
_SYSTEM_TREES = "bin|boot|dev|etc|lib|lib64|proc|run|sbin|sys|usr"
_SHARED_FOLDERS = "home|media|mnt|opt|root|srv|tmp|var|var/(?:home|lib|log|mnt|opt|srv|tmp)"
_export = matching(
    r"(?:[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9A-Fa-f:]+\]):/[^\x00-\x1f]*",
    "a server and a path, such as nas.example.com:/export/vms",
)
# Strict, because the folder is relabelled for containers and its path goes into a systemd unit.
_own_folder = matching(
    rf"(?!/(?:{_SYSTEM_TREES})(?:/|$)|/(?:{_SHARED_FOLDERS})/?$)({_SEGMENTS})/?",
    "a folder that holds nothing else, such as /var/hpvolumes, of letters, digits and . - _",
    "{1}",
)
_mount_option = matching(r"[\w.:=-]+", "a mount option such as nfsvers=4.1")


class StorageSettings(Section):
    """Storage."""

    storage_provisioner: Literal["local-path", "nfs", "hostpath"] | None = Field(
        None,
        description="The storage provisioner to install. If unset, it depends on the cluster; see "
        "storage.md.",
    )
    storage_class: DnsName | None = Field(
        None,
        description="An existing StorageClass for the guests' disks. If set, no provisioner is "
        "installed.",
    )
    storage_nfs_export: Annotated[str, BeforeValidator(_export)] | None = Field(
        None,
        description="The NFS export on which the `nfs` provisioner keeps volumes, as "
        "`server:/path`.",
        validate_default=True,
    )
    storage_nfs_options: Many[Annotated[str, BeforeValidator(_mount_option)]] = Field(
        (), description="The mount options for the NFS export, such as `nfsvers=4.1`."
    )
    storage_nfs_image: Image = Field(
        "registry.k8s.io/sig-storage/nfs-subdir-external-provisioner:v4.0.2",
        description="The container image of the NFS provisioner.",
    )
    storage_hostpath_folder: Annotated[str, BeforeValidator(_own_folder)] = Field(
        "/var/hpvolumes",
        description="The folder on each node in which the `hostpath` provisioner keeps volumes.",
    )
    hostpath_provisioner_version: Version = Field(
        "v0.25.2", description="The version of the hostpath provisioner's operator."
    )

    @field_validator("storage_class")
    @classmethod
    def _not_both(cls, name: str | None, info: ValidationInfo) -> str | None:
        if name and info.data.get("storage_provisioner"):
            raise ValueError("expected either a class that exists or storage_provisioner, not both")
        return name

    @field_validator("storage_nfs_export")
    @classmethod
    def _goes_with_nfs(cls, export: str | None, info: ValidationInfo) -> str | None:
        if "storage_provisioner" in info.data:
            is_nfs = info.data["storage_provisioner"] == "nfs"
            if is_nfs != (export is not None):
                raise ValueError('expected both this and storage_provisioner="nfs", or neither')
        return export

    @property
    def volume_class(self) -> str | None:
        """The StorageClass for our volumes, or None to use the cluster's default class."""
        return self.storage_class or CLASS_NAMES.get(self.storage_provisioner or "")
