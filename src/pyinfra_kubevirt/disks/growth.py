"""Decides whether a disk must grow to the size in the settings, and whether it can."""

from collections.abc import Iterator
from dataclasses import dataclass

from pyinfra_kubevirt.disks import volumes
from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.objects import Object, Ref, dig, quantity
from pyinfra_kubevirt.settings.guest_values import MIB, size_text

# CDI may give a disk's file a few percent more or less than was requested.
_CDI_ROUNDING = 0.07


@dataclass(frozen=True, kw_only=True)
class SizedDisk:
    """A complete disk of a guest, with the size that the settings give it."""

    guest: str
    setting: str
    """The key that gives the size, in words for a message."""
    wanted: str | None
    volume: Object
    """The disk's DataVolume."""
    file: str | None = None
    """The path of the disk's image, if it was seen on this host."""
    file_size: int = 0
    capacity: int = 0
    """What the claim has, which is more than was requested if its storage has expanded it."""
    obstacle: str = ""
    """Why there is no `file`, such as `is on the StorageClass nfs`."""

    @property
    def ref(self) -> Ref:
        return Ref.of(self.volume)

    @property
    def present(self) -> int:
        if self.file:
            return self.file_size
        noted = volumes.note(self.volume, volumes.SIZE)
        return quantity(noted) if noted else max(self.requested, self.capacity)

    @property
    def requested(self) -> int:
        return quantity(volumes.size_of(self.volume))

    @property
    def follows_size(self) -> bool:
        """False for a disk of an earlier release, whose size must not stop a run or a guest."""
        return any(volumes.note(self.volume, key) for key in (volumes.FOLLOWS_SIZE, volumes.SIZE))

    @property
    def was_made_short(self) -> bool:
        """Whether CDI made a smaller file than was requested, as it does if free space is short."""
        is_as_requested = self.wanted is not None and quantity(self.wanted) == self.requested
        is_new = self.follows_size and not volumes.note(self.volume, volumes.SIZE)
        return is_as_requested and is_new and self.present < self.requested - MIB

    @property
    def may_stop_its_guest(self) -> bool:
        """Whether its growth is worth a shutdown. If not, it waits until the guest is off."""
        return self.follows_size and not self.was_made_short

    @property
    def change(self) -> int:
        """The bytes that the settings add to the disk. Negative if they take some away."""
        if self.wanted is None:
            return 0
        wanted = quantity(self.wanted)
        change = wanted - self.present
        if volumes.note(self.volume, volumes.SIZE) or self.was_made_short:
            return change
        # A reset that found the disk by its folder has requested the size of its file.
        was_found = "upload" in dig(self.volume, "spec", "source", default={})
        is_slight = abs(change) <= _CDI_ROUNDING * self.present
        if wanted == self.requested or (was_found and is_slight):
            return 0
        return max(change, 0) if wanted > self.requested else change

    @property
    def growth(self) -> int:
        """The bytes that a run will add."""
        return max(self.change, 0) if self.file else 0

    @property
    def has_outdated_note(self) -> bool:
        """Whether the DataVolume misstates the size, as after a rollback or an interrupted run."""
        if not self.file or volumes.present_size(self.volume) == size_text(self.file_size):
            return False
        has_grown = self.wanted is not None and quantity(self.wanted) == self.file_size
        return has_grown or bool(volumes.note(self.volume, volumes.SIZE))


def size_is_reachable(disk: SizedDisk) -> Iterator[Finding]:
    """Refuse a smaller size, and a larger one for a disk that is no file on this host."""
    present = size_text(disk.present)
    seen = f"{disk.setting} of guest {disk.guest} is {disk.wanted}, and {disk.ref} has {present}"
    severity = Severity.ERROR if disk.follows_size else Severity.WARNING
    if disk.change < 0:
        yield Finding(
            "disk-would-shrink",
            f"{seen}; a disk never shrinks, because that would cut off the data at its end",
            f"Set the size to {present}. The disk was not touched.",
            severity,
        )
    elif disk.change > 0 and not disk.file:
        yield Finding(
            "disk-size-fixed",
            f"{seen}; only a disk in a folder on the guest's host can grow, and this one "
            f"{disk.obstacle}",
            f"Set the size back to {present}. For more room, add a disk to the guest's disks.",
            severity,
        )


def needs_shutdown(guest: str, disks: list[SizedDisk]) -> Finding:
    names = ", ".join(disk.ref.name for disk in disks)
    problem = f"guest {guest} runs, and must be off for {names} to grow"
    stop = f"pyinfra-kubevirt guest stop inventory.py {guest}"
    if not any(disk.may_stop_its_guest for disk in disks):
        remedy = f"That happens in the first run that finds the guest off. To stop it: {stop}"
        return Finding("disk-in-use", problem, remedy, Severity.WARNING)
    remedy = "Set allow_guest_shutdown=True to have it shut down and started again."
    return Finding("disk-in-use", problem, f"{remedy} Or stop it first: {stop}")
