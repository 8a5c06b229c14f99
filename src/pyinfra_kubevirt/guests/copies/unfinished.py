"""The note on a VM whose disks are being replaced or renamed, which keeps it from starting."""

import json

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.guests.windows.install_state import is_installing
from pyinfra_kubevirt.objects import Object, Ref
from pyinfra_kubevirt.objects.labels import read_annotation

UNFINISHED = "pyinfra-kubevirt/unfinished"


def note(action: str, arguments: str, **details: str | None) -> dict[str, str]:
    """Return the annotation. `action` and `arguments` make up the command that finishes it."""
    record = {"version": 1, "action": action, "arguments": arguments, **details}
    return {UNFINISHED: json.dumps(record)}


def unfinished(vm: Object | None) -> Object:
    return read_annotation(vm, UNFINISHED)


def require_finished(vm: Object | None, *, unless: tuple[str, ...] = ()) -> None:
    """Refuse a guest that an action left half changed, unless it is one of the named actions."""
    if vm and (record := unfinished(vm)) and (action := record.get("action")) not in unless:
        raise Refusal.of(
            "guest-unfinished",
            f"a {action} of guest {Ref.of(vm).name} was interrupted, so its disks may not belong "
            "together",
            f"Finish it: pyinfra-kubevirt guest {action} inventory.py {record.get('arguments')}",
        )


def require_installed(vm: Object | None) -> None:
    """Refuse a guest whose install has not ended. Its further disks are not attached yet."""
    if vm and is_installing(vm):
        name = Ref.of(vm).name
        raise Refusal.of(
            "install-unfinished",
            f"the install of Windows on guest {name} has not ended",
            "Run deploys/site.py to finish it. To restore a backup in its place, first run: "
            f"pyinfra-kubevirt guest remove inventory.py {name} --confirm {name}",
        )
