"""A guest's `disks`: the disks that it has beside its system disk."""

from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from pyinfra_kubevirt.settings import guest_values as values
from pyinfra_kubevirt.settings.image_keys import IMAGE_KEYS, HasImage
from pyinfra_kubevirt.settings.values import matching

_EXAMPLE = '{"name": "data", "size": "500Gi"}'


def _unlike_other_volumes(name: str) -> str:
    """Refuse a name with which `GUEST-disk-NAME` could be another guest's volume as well."""
    if name == "system":
        raise ValueError("the system disk is not listed here; disk_size gives its size")
    if {"disk", "installer"} & set(name.split("-")):
        raise ValueError('expected a name without the words "disk" and "installer", such as data')
    return name


# With the guest's name it must fit in 63 characters, and as a virtio serial number in 20.
DiskName = Annotated[
    str,
    BeforeValidator(
        matching(
            r"[a-z](?:[-a-z0-9]{0,14}[a-z0-9])?",
            "at most 16 lower-case letters, digits and inner hyphens, starting with a letter",
        )
    ),
    AfterValidator(_unlike_other_volumes),
]


class FurtherDisk(HasImage):
    """An entry of `disks`. It has a guest's image keys, so its image is imported the same way."""

    name: DiskName
    size: values.Size | None = None
    image_remote_path: values.ImagePath = None
    image_local_path: values.ImageLocalPath = None
    image_url: values.ImageUrl = None
    image_sha256: values.ImageSha256 = None

    @model_validator(mode="before")
    @classmethod
    def _has_known_keys(cls, given: Any) -> Any:
        if not isinstance(given, Mapping | cls):
            raise ValueError(f"expected a dict such as {_EXAMPLE}")
        if unknown := [str(key) for key in dict(given) if key not in cls.model_fields]:
            raise ValueError(
                f"{', '.join(unknown)}: not a key of a disk, which has "
                + ", ".join(cls.model_fields)
            )
        return given

    @model_validator(mode="after")
    def _is_blank_or_from_one_image(self) -> Self:
        if sum(bool(getattr(self, key)) for key in IMAGE_KEYS) > 1:
            raise ValueError(f"disk {self.name} takes only one of {', '.join(IMAGE_KEYS)}")
        if not (self.image or self.size):
            raise ValueError(f"disk {self.name} needs a size, or an image to take its size from")
        if self.image_sha256 and not self.image:
            raise ValueError(f"disk {self.name} has image_sha256, but no image")
        return self

    @property
    def disk_size(self) -> str | None:
        return self.size

    @property
    def is_installed_from_cd(self) -> bool:
        return False


def _listed(value: object) -> object:
    if not isinstance(value, list | tuple):
        raise ValueError(f"expected a list such as [{_EXAMPLE}]")
    return value


def _named_once(disks: tuple[FurtherDisk, ...]) -> tuple[FurtherDisk, ...]:
    counts = Counter(disk.name for disk in disks)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f"more than one disk is named {', '.join(repeated)}")
    return disks


FurtherDisks = Annotated[
    tuple[FurtherDisk, ...],
    BeforeValidator(_listed),
    AfterValidator(_named_once),
    Field(
        description="The guest's further disks, each a dict with a `name` and a `size` or an "
        "image; see guests.md."
    ),
]
