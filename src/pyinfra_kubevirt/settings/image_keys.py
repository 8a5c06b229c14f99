"""What a guest and a further disk share: the keys that say where an image is."""

from typing import TYPE_CHECKING

from pyinfra_kubevirt.settings.values import Section

IMAGE_KEYS = ("image_remote_path", "image_local_path", "image_url")


class HasImage(Section):
    # Each subclass declares these fields itself, because their order is that of the checks.
    if TYPE_CHECKING:
        image_remote_path: str | None = None
        image_local_path: str | None = None
        image_url: str | None = None

    @property
    def image_path(self) -> str | None:
        return self.image_remote_path or self.image_local_path

    @property
    def image(self) -> str:
        """The image's path or URL for messages, without the query, which may be a signature."""
        return self.image_path or (self.image_url or "").partition("?")[0]
