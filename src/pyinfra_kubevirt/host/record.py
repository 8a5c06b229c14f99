"""What cannot be observed on a host: what is ours, and what was there before we came."""

import json
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.host import paths

FORMAT = 1


class _Entry(BaseModel):
    # Keys that a later release adds within this format survive a rewrite by this one.
    model_config = ConfigDict(extra="allow", defer_build=True)


class FileEntry(_Entry):
    origin: Literal["created", "replaced", "found"]
    original: str | None = None
    sha256: str | None = None


class FunctionEntry(_Entry):
    pci_id: str
    driver_before: str | None
    on_vfio_before: bool
    group_members: list[str]


class PackageEntry(_Entry):
    version_before: str | None
    held_before: bool = False


class SwapEntry(_Entry):
    fstab_lines: list[str] = []
    active_before: list[str] = []


class ClusterEntry(_Entry):
    origin: Literal["created", "joined", "found"]
    authorities: list[str] = []
    """The hashes of the cluster's CA, which tell it from a cluster that someone has made since."""
    disks: list[str] | None = None
    """Our guests' volumes, as `namespace/name`. None in a record from before they were noted."""
    volumes: dict[str, str] = {}
    """The PersistentVolume of each of those claims, and of their guests' TPM state, once bound."""
    notes: dict[str, dict[str, str]] = {}
    """By disk, what its guest's next VirtualMachine must take over, such as its UUID."""


class InitramfsEntry(_Entry):
    """What a listing of the image showed. It counts only while the file's stamp is the same."""

    stamp: str
    binding: str


class Record(_Entry):
    format: int = FORMAT
    files: dict[str, FileEntry] = {}
    functions: dict[str, FunctionEntry] = {}
    packages: dict[str, PackageEntry] = {}
    enabled_before: dict[str, bool] = {}
    sysctls_before: dict[str, int] = {}
    huge_pages_before: dict[str, int] = {}
    """By the path of each pool that we fill, the pages that it had before."""
    swap: SwapEntry = SwapEntry()
    cluster: ClusterEntry | None = None
    initramfs: dict[str, InitramfsEntry] = {}
    prepared_in_boot: str | None = None
    """The id of the boot that needed a reboot. If a later boot needs one too, it would not help."""

    @classmethod
    def parse(cls, text: str | bytes | None) -> Self:
        """Parse a record, or refuse a damaged or newer one. None gives a new, empty record."""
        if text is None:
            return cls()
        try:
            data = json.loads(text)
        except ValueError as error:
            raise _unreadable(str(error)) from None
        version = data.get("format") if isinstance(data, dict) else None
        if not isinstance(version, int) or version < 1:
            raise _unreadable("it names no format")
        if version > FORMAT:
            raise Refusal.of(
                "record-too-new",
                f"{paths.RECORD} has format {version}, and this release knows up to {FORMAT}",
                "Upgrade pyinfra-kubevirt on the controller.",
            )
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first = error.errors()[0]
            raise _unreadable(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None

    def dump(self) -> str:
        return json.dumps(self.model_dump(), indent=2) + "\n"

    def note_file(self, path: str, *, exists: bool, sha256: str | None) -> FileEntry:
        """Note a write that is about to happen. Only the first one decides the origin."""
        entry = self.files.get(path)
        if entry is None or entry.origin == "found":
            entry = self.files[path] = FileEntry(
                origin="replaced" if exists else "created",
                original=f"{paths.ORIGINALS}{path}" if exists else None,
            )
        entry.sha256 = sha256
        return entry

    def wrote(self, path: str) -> bool:
        return path in self.files and self.files[path].origin != "found"


def _unreadable(reason: str) -> Refusal:
    return Refusal.of(
        "record-unreadable",
        f"{paths.RECORD} is damaged: {reason}",
        "Fix it or restore it from a backup. If you move the record away, the library forgets "
        "what it installed, and a reset will not remove those things.",
    )
