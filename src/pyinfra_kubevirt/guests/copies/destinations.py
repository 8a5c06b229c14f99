"""Which volume each part of a snapshot or backup goes back into."""

from collections.abc import Iterator
from dataclasses import dataclass

from pyinfra_kubevirt.disks.volumes import volume_ref
from pyinfra_kubevirt.findings import Finding, Refusal, Severity
from pyinfra_kubevirt.guests.check_name_conflicts import foreign_volume
from pyinfra_kubevirt.guests.copies.manifest import Firmware, Identity, Manifest, SavedDisk
from pyinfra_kubevirt.guests.copies.names import renamed
from pyinfra_kubevirt.guests.copies.storage import GuestStorage, Volume
from pyinfra_kubevirt.objects.labels import MANAGED


@dataclass(frozen=True)
class Destinations:
    replaced: list[tuple[Volume, SavedDisk]]
    created: list[tuple[str, SavedDisk]]
    """The disks whose claims do not exist, with the name that each claim gets."""
    state: Volume | None

    @classmethod
    def of(cls, manifest: Manifest, storage: GuestStorage, node: str) -> "Destinations":
        replaced, created = [], []
        for disk in manifest.disks:
            claim = _claim_for(disk, manifest, storage)
            if claim not in storage.claims and claim not in storage.data_volumes:
                created.append((claim, disk))
            elif claim in storage.attached.values() or storage.is_own(claim):
                replaced.append((storage.volume(claim, node), disk))
            else:
                ref = volume_ref(storage.namespace, claim)
                raise Refusal(foreign_volume(ref, f"a disk of guest {storage.name}"))
        return cls(replaced, created, storage.state(node))

    @property
    def overwritten(self) -> list[Volume]:
        return [*(volume for volume, _ in self.replaced), *filter(None, [self.state])]

    @property
    def claims(self) -> list[str]:
        return [*(volume.name for volume, _ in self.replaced), *(name for name, _ in self.created)]


def _claim_for(disk: SavedDisk, manifest: Manifest, storage: GuestStorage) -> str:
    if disk.is_system:
        return storage.system_claim
    if MANAGED.items() <= disk.labels.items():
        return renamed(disk.claim, manifest.guest, storage.name)
    return disk.claim


def misfits(
    manifest: Manifest, storage: GuestStorage, destinations: Destinations, source: str
) -> Iterator[Finding]:
    """Yield what differs between a copy and the guest that it is to be put back into."""
    uuid = manifest.identity.uuid
    is_its_own = storage.vm is not None and Identity.of(storage.vm).uuid == uuid
    if storage.vm and not is_its_own and manifest.guest != storage.name:
        yield Finding(
            "copy-of-other-guest",
            f"{source} is of guest {manifest.guest}, and would replace guest {storage.name}",
            "Choose a copy of this guest. If you mean it, add copy-of-other-guest to "
            "waived_findings.",
        )
    for name, other in storage.machines.items():
        if uuid and not is_its_own and Identity.of(other).uuid == uuid:
            yield Finding(
                "identity-taken",
                f"guest {name} has the UUID in {source}, so two guests would be one machine",
                f"Put it back into guest {name}, or remove that guest first.",
            )
    if storage.vm:
        now, then = Firmware.of(storage.vm), manifest.firmware
        if now.kind != then.kind or (then.tpm and not now.tpm):
            yield Finding(
                "copy-firmware-differs",
                f"{source} is of a guest with {_shown(then)}, and guest {storage.name} has "
                f"{_shown(now)}",
                "Set the guest's firmware and tpm as they were, and run deploys/site.py first.",
                is_waivable=False,
            )
    attached = storage.attached.values()
    if newer := [claim for claim in attached if claim not in destinations.claims]:
        yield Finding(
            "copy-disks-differ",
            f"{source} does not hold these disks, which stay as they are: {', '.join(newer)}",
            "Check in the guest that they agree with its other disks.",
            Severity.WARNING,
        )
    by_hand = [name for name, disk in destinations.created if MANAGED.items() - disk.labels.items()]
    detached = [claim for claim in destinations.claims if claim not in attached]
    if loose := detached if storage.vm else by_hand:
        yield Finding(
            "copy-disks-differ",
            f"these disks of {source} come back, but are not attached: {', '.join(loose)}",
            "List each in the guest's disks, or attach it by hand as it was.",
            Severity.WARNING,
        )


def _shown(firmware: Firmware) -> str:
    return f"{firmware.kind} firmware and {'a' if firmware.tpm else 'no'} TPM"
