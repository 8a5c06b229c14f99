"""Volumes whose folders we fill ourselves, made to look as if local-path had made them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from posixpath import dirname
from uuid import uuid4

from pyinfra_kubevirt.disks.guest_identity import SYSTEM_DISK
from pyinfra_kubevirt.disks.kept import POLICY, Disk, path_of
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.guests.copies.manifest import STATE, Manifest, SavedDisk
from pyinfra_kubevirt.guests.copies.storage import GuestStorage
from pyinfra_kubevirt.host import paths
from pyinfra_kubevirt.objects import Object, Ref
from pyinfra_kubevirt.objects.cluster import HOSTNAME, STATE_OF

# It is outside the prefix whose notes a reset keeps, so it marks only what is yet to be attached.
MADE_FOR = "copies.pyinfra-kubevirt/made-for"
_STATE_SIZE = "10Mi"


def mark(guest: Ref, origin: str) -> str:
    return f"{guest.namespace}/{guest.name} from {origin}"


@dataclass(frozen=True)
class Place:
    """Where on a node new volumes go."""

    storage_class: Object
    node: str
    hostname: str
    parent: str

    @classmethod
    def on(cls, node: str, storage_class: Object, storage: GuestStorage) -> "Place":
        name = Ref.of(storage_class).name
        if not storage_class["provisioner"].endswith("/local-path"):
            raise Refusal.of(
                "storage-unsupported",
                f"guest {storage.name} needs new volumes, and the StorageClass {name} does not "
                f"keep them as folders of local-path: it uses {storage_class['provisioner']}",
                "Set storage_class to a class of local-path.",
            )
        parents = [
            dirname(path)
            for volume in storage.persistent_volumes.values()
            if volume["spec"].get("storageClassName") == name and storage.node_of(volume) == node
            if (path := path_of(volume["spec"]))
        ]
        parent = storage.parent_folder if storage.parent_folder in parents else None
        parent = parent or next(iter(parents), paths.LOCAL_PATH)
        return cls(storage_class, node, storage.hostname_of(node), parent)


def new_volumes(
    place: Place,
    guest: Ref,
    manifest: Manifest,
    disks: Sequence[tuple[str, SavedDisk]],
    *,
    with_state: bool,
    origin: str,
) -> dict[str, Disk]:
    """Return a volume for each claim name and disk, by the path in the copy that will fill it."""
    marked = {MADE_FOR: mark(guest, origin)}
    made = {}
    for claim, saved in disks:
        notes = saved.notes | marked
        if saved.is_system:
            notes |= manifest.identity_notes | {SYSTEM_DISK: claim}
        bare = _volume(place, guest, claim, saved.capacity)
        made[saved.path] = replace(bare, labels=saved.labels, notes=notes, size=saved.size)
    if with_state:
        bare = _volume(place, guest, f"{STATE_OF}-{guest.name}-{uuid4().hex[:5]}", _STATE_SIZE)
        unlocks = [disk.volume_name for disk in made.values()]
        made[STATE] = replace(bare, labels={STATE_OF: guest.name}, notes=marked, goes_with=unlocks)
    return made


def _volume(place: Place, guest: Ref, claim: str, capacity: str) -> Disk:
    name, namespace = f"pvc-{uuid4()}", str(guest.namespace)
    on_node = {
        "matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": [place.hostname]}]
    }
    return Disk(
        namespace=namespace,
        name=claim,
        node=place.node,
        labels={},
        notes={},
        size=None,
        volume_name=name,
        volume_spec={
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": capacity},
            # A reset that cannot ask the cluster reads the claim's name from the folder's.
            "hostPath": {"path": f"{place.parent}/{name}_{namespace}_{claim}", "type": "Directory"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [on_node]}},
            POLICY: place.storage_class.get("reclaimPolicy", "Delete"),
            "storageClassName": Ref.of(place.storage_class).name,
            "volumeMode": "Filesystem",
        },
        provisioner=place.storage_class["provisioner"],
    )
