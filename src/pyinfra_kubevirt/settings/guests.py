"""Settings for guests and their disks."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from ipaddress import IPv4Address
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, ValidationInfo, field_validator

from pyinfra_kubevirt.settings import guest_values as values
from pyinfra_kubevirt.settings import workstation
from pyinfra_kubevirt.settings.added_user_data import with_additions
from pyinfra_kubevirt.settings.cluster import AddonSettings, address_span
from pyinfra_kubevirt.settings.further_disks import FurtherDisk, FurtherDisks
from pyinfra_kubevirt.settings.guest_ports import Address, Ports
from pyinfra_kubevirt.settings.image_keys import IMAGE_KEYS, HasImage
from pyinfra_kubevirt.settings.ssh_keys import drops_default_user
from pyinfra_kubevirt.settings.unattended import (
    AUTO,
    GpuDriver,
    UnattendedKey,
    check_gpu_driver,
    check_unattended,
)
from pyinfra_kubevirt.settings.user_data import MOST_BYTES
from pyinfra_kubevirt.settings.values import Count, DnsName, Image, Many, Name

_FLAT = "windows_vm_"
_DEPENDENT = (
    "image_local_path",
    "image_url",
    "secure_boot",
    "timezone",
    "sysprep",
    "unattended",
    "ssh_keys",
    "gpu_driver",
    "hugepages",
)


def _check_against_earlier(field: str, value: Any, earlier: Mapping[str, Any]) -> None:
    """Raise ValueError if a field conflicts with an earlier field.

    This runs field by field, so that all faults are reported together.
    """
    is_linux = earlier.get("os") == "linux"
    if field in IMAGE_KEYS and value and any(map(earlier.get, IMAGE_KEYS)):
        raise ValueError("expected either a URL or a path, on the host or the controller, not both")
    if field == "secure_boot" and value and earlier.get("firmware") == "bios":
        raise ValueError("Secure Boot needs the firmware to be efi")
    if field == "timezone" and is_linux and value != "UTC":
        raise ValueError("Linux keeps its clock in UTC; set its zone through cloud_init")
    if field == "sysprep" and value and is_linux:
        raise ValueError("an answer file is for Windows; give Linux cloud_init")
    if field == "hugepages" and value and re.search("[13579]Mi", earlier.get("memory", "")):
        raise ValueError("huge pages need the guest's memory to be a multiple of 2Mi")
    if field == "ssh_keys" and value:
        _check_keys_arrive(value, earlier.get("cloud_init"), is_linux=is_linux)
    if field == "unattended" and value:
        check_unattended(value, earlier)
    if field == "gpu_driver" and value:
        check_gpu_driver(value, earlier)
    if field in ("ssh_keys", "gpu_driver") and value and is_linux:
        _check_user_data_fits({**earlier, field: value})


def _check_keys_arrive(keys: Sequence[str], given: SecretStr | None, *, is_linux: bool) -> None:
    if not is_linux:
        raise ValueError('these keys are for an entry of guests that has "os": "linux"')
    user_data = given.get_secret_value() if given else ""
    if drops_default_user(user_data):
        raise ValueError(
            "these keys are for the image's default user, and the users list in cloud_init leaves "
            "that user out; add `default` to the list, or give the keys to a user there"
        )


def _check_user_data_fits(guest: Mapping[str, Any]) -> None:
    if len(_user_data(guest).encode()) > MOST_BYTES:
        raise ValueError(
            f"with this, cloud_init is encoded to more than the {MOST_BYTES:,} bytes that "
            "fit in a Secret; put it in cloud_init itself"
        )


def _user_data(guest: Mapping[str, Any]) -> str:
    given = guest["cloud_init"].get_secret_value() if guest.get("cloud_init") else ""
    has_driver = guest.get("gpu_driver") == AUTO
    return with_additions(given, guest.get("ssh_keys", ()), has_driver=has_driver)


def _check_exposure(expose: str, ranges: tuple[str, ...], earlier: Mapping[str, Any]) -> None:
    lacks_pool = earlier.get("metallb_addresses") == ()
    if expose == "load-balancer" and lacks_pool:
        raise ValueError("a load balancer needs a pool: set metallb_addresses")
    if ranges and (expose == "node-port" or (expose == "auto" and lacks_pool)):
        raise ValueError(
            "source ranges do nothing on a NodePort: set metallb_addresses and use a load "
            "balancer, or drop the ranges and filter in your own firewall"
        )


def _check_address(expose: str, address: IPv4Address | None, earlier: Mapping[str, Any]) -> None:
    # The pool is missing from `earlier` if it failed its own validation.
    if address is None or (pool := earlier.get("metallb_addresses")) is None:
        return
    if expose in ("node-port", "none") or not pool:
        raise ValueError(
            "a fixed address is a load balancer's: set metallb_addresses, and let expose be auto "
            "or load-balancer"
        )
    if not any(first <= address <= last for first, last in map(address_span, pool)):
        raise ValueError(f"the address {address} is not in metallb_addresses ({', '.join(pool)})")


class Guest(HasImage):
    """One virtual machine: an entry of `guests`, or the `windows_vm_*` keys taken together."""

    name: values.GuestName
    os: Literal["windows", "linux"] = Field(
        "windows",
        description="The guest's operating system, which decides the defaults of its other keys.",
    )
    image_remote_path: values.ImagePath = None
    image_local_path: values.ImageLocalPath = None
    image_url: values.ImageUrl = Field(default=None, validate_default=True)
    image_sha256: values.ImageSha256 = None
    installer: values.Installer = None
    cpus: values.Cpus = 4
    memory: values.Memory = "8Gi"
    disk_size: values.DiskSize = None
    disks: FurtherDisks = ()
    gpus: values.Gpus = 1
    gpu_model: values.GpuModel = None
    firmware: values.Firmware = "efi"
    secure_boot: values.SecureBoot = None
    tpm: values.Tpm = None
    virtio: values.Virtio = None
    hide_kvm: values.HideKvm = False
    timezone: values.Timezone = "UTC"
    shutdown_grace: values.ShutdownGrace = 3600
    source_ranges: values.SourceRanges = ()
    ports: Ports = ()
    address: Address = None
    expose: values.Expose = "auto"
    sysprep: values.Sysprep = None
    unattended: UnattendedKey = None
    cloud_init: values.CloudInit = None
    ssh_keys: values.SshKeys = ()
    gpu_driver: GpuDriver = None
    state: values.State = None
    lan: workstation.Lan = None
    usb_devices: workstation.UsbDevices = ()
    pci_devices: workstation.PciDevices = ()
    dedicated_cpus: workstation.DedicatedCpus = False
    hugepages: workstation.Hugepages = False

    @field_validator(*_DEPENDENT)
    @classmethod
    def _consistent(cls, value: Any, info: ValidationInfo) -> Any:
        _check_against_earlier(info.field_name or "", value, info.data)
        # A path key that is missing from `info.data` was given, but failed its own validation.
        has_path = any(info.data.get(key, True) for key in IMAGE_KEYS[:2])
        if info.field_name == "image_url" and not (value or has_path):
            raise ValueError("expected image_remote_path or image_url, or else image_local_path")
        return value

    @property
    def is_windows(self) -> bool:
        return self.os == "windows"

    @property
    def has_tpm(self) -> bool:
        return self.is_windows and self.firmware == "efi" if self.tpm is None else self.tpm

    @property
    def user_data(self) -> SecretStr | None:
        """What cloud-init is given: `cloud_init` together with `ssh_keys` and `gpu_driver`."""
        return SecretStr(_user_data(dict(self))) or None

    @property
    def is_kept_off(self) -> bool:
        """Whether the settings say that it is stopped, so that it needs no card and no memory."""
        return self.state == "stopped"

    @property
    def uses_host_hardware(self) -> bool:
        """Whether it needs one particular host to be set up for it."""
        return bool(self.usb_devices or self.pci_devices or self.dedicated_cpus or self.hugepages)

    @property
    def is_installed_from_cd(self) -> bool:
        path = self.image_path or urlsplit(self.image).path
        return path.lower().endswith(".iso") if self.installer is None else self.installer

    @property
    def image_targets(self) -> "tuple[ImageTarget, ...]":
        """The guest itself, and each of its further disks that is copied from an image."""
        return (self, *(disk for disk in self.disks if disk.image))


ImageTarget = Guest | FurtherDisk
"""What an image is imported for: a guest's system disk or install CD, or a further disk."""


def _default(key: str) -> Any:
    return Guest.model_fields[key].default


class GuestSettings(AddonSettings):
    """Guests and their images."""

    vm_namespace: Name = Field(
        "vms", description="The Kubernetes namespace that holds the guests and their disks."
    )
    windows_vm_name: values.GuestName = "windows"
    windows_vm_image_remote_path: values.ImagePath = None
    windows_vm_image_local_path: values.ImageLocalPath = None
    windows_vm_image_url: values.ImageUrl = None
    windows_vm_image_sha256: values.ImageSha256 = None
    windows_vm_installer: values.Installer = None
    windows_vm_cpus: values.Cpus = _default("cpus")
    windows_vm_memory: values.Memory = _default("memory")
    windows_vm_disk_size: values.DiskSize = None
    windows_vm_disks: FurtherDisks = ()
    windows_vm_gpus: values.Gpus = _default("gpus")
    windows_vm_gpu_model: values.GpuModel = None
    windows_vm_firmware: values.Firmware = _default("firmware")
    windows_vm_secure_boot: values.SecureBoot = None
    windows_vm_tpm: values.Tpm = None
    windows_vm_virtio: values.Virtio = None
    windows_vm_hide_kvm: values.HideKvm = _default("hide_kvm")
    windows_vm_timezone: values.Timezone = _default("timezone")
    windows_vm_shutdown_grace: values.ShutdownGrace = _default("shutdown_grace")
    windows_vm_source_ranges: values.SourceRanges = _default("source_ranges")
    windows_vm_ports: Ports = ()
    windows_vm_address: Address = None
    windows_vm_expose: values.Expose = Field(default=_default("expose"), validate_default=True)
    windows_vm_sysprep: values.Sysprep = None
    windows_vm_unattended: UnattendedKey = None
    windows_vm_ssh_keys: values.SshKeys = ()
    windows_vm_gpu_driver: GpuDriver = None
    windows_vm_state: values.State = None
    windows_vm_lan: workstation.Lan = None
    windows_vm_usb_devices: workstation.UsbDevices = ()
    windows_vm_pci_devices: workstation.PciDevices = ()
    windows_vm_dedicated_cpus: workstation.DedicatedCpus = False
    windows_vm_hugepages: workstation.Hugepages = False
    guests: tuple[Guest, ...] = Field(
        (),
        description="More guests, each a dict of the `windows_vm_*` keys without that prefix; see "
        "guests.md.",
    )
    image_import_route: Literal["upload", "minio"] = Field(
        "upload",
        description="How a disk image on the host reaches CDI: by direct upload, or through MinIO.",
    )
    minio_image: Image = Field(
        "docker.io/pgsty/silo:RELEASE.2026-10-26T00-00-00Z",
        description="The container image of the MinIO-compatible server that is run when "
        "`image_import_route` is `minio`.",
    )
    node_public_address: DnsName | None = Field(
        None,
        description="The address at which clients reach a guest's NodePort. If unset, the node's "
        "own address.",
    )
    guest_boot_timeout: Count = Field(
        300, description="Seconds that stages 10 and 11 give a started guest to come up."
    )
    lifecycle_cycles: Count = Field(
        0, description="How many times stage 11 stops and starts each guest."
    )
    confirm_reimport: Many[values.GuestName] = Field(
        (), description="The guests whose disks stage 14 may destroy and rebuild from their images."
    )

    @field_validator(*(_FLAT + field for field in _DEPENDENT))
    @classmethod
    def _consistent(cls, value: Any, info: ValidationInfo) -> Any:
        earlier = {key.removeprefix(_FLAT): each for key, each in info.data.items()}
        _check_against_earlier((info.field_name or "").removeprefix(_FLAT), value, earlier)
        return value

    @field_validator("windows_vm_expose")
    @classmethod
    def _can_be_exposed(cls, expose: str, info: ValidationInfo) -> str:
        _check_exposure(expose, info.data.get("windows_vm_source_ranges", ()), info.data)
        _check_address(expose, info.data.get("windows_vm_address"), info.data)
        return expose

    @field_validator("guests")
    @classmethod
    def _fit_together(cls, guests: tuple[Guest, ...], info: ValidationInfo) -> tuple[Guest, ...]:
        names = Counter(guest.name for guest in guests)
        addresses = Counter(guest.address for guest in guests)
        if any(info.data.get(_FLAT + key) for key in IMAGE_KEYS):
            names[info.data.get("windows_vm_name", "")] += 1
            addresses[info.data.get("windows_vm_address")] += 1
        faults = [f"two guests are named {name}" for name, count in names.items() if count > 1]
        faults += [f"two guests have the address {a}" for a, n in addresses.items() if a and n > 1]
        for guest in guests:
            try:
                _check_exposure(guest.expose, guest.source_ranges, info.data)
                _check_address(guest.expose, guest.address, info.data)
            except ValueError as error:
                faults.append(f"{guest.name}: {error}")
        if faults:
            raise ValueError("\n".join(faults))
        return guests

    @property
    def declared_guests(self) -> tuple[Guest, ...]:
        """The guest of the `windows_vm_*` keys, if it has an image, and then `guests`."""
        if not any(getattr(self, _FLAT + key) for key in IMAGE_KEYS):
            return self.guests
        flat = {key.removeprefix(_FLAT): value for key, value in self if key.startswith(_FLAT)}
        return (Guest.model_validate(flat), *self.guests)

    @property
    def image_targets(self) -> list[ImageTarget]:
        return [target for guest in self.declared_guests for target in guest.image_targets]

    @property
    def has_guests(self) -> bool:
        return bool(self.declared_guests)

    @property
    def installs_windows(self) -> bool:
        return any(guest.unattended for guest in self.declared_guests)

    @property
    def uses_lan(self) -> bool:
        return any(guest.lan for guest in self.declared_guests)

    def with_guests(self, guests: Sequence[Guest]) -> Self:
        no_flat_guest = dict.fromkeys(_FLAT + key for key in IMAGE_KEYS)
        return self.model_copy(update={**no_flat_guest, "guests": tuple(guests)})

    @property
    def uses_minio(self) -> bool:
        on_host = any(target.image_remote_path for target in self.image_targets)
        return on_host and self.image_import_route == "minio"
