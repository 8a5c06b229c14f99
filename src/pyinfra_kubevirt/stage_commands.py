"""Names stages so that they can be run from the folder that the user is in.

Messages name a stage by its file, such as `deploys/site.py`, which only a clone has, and call the
inventory `inventory.py`. Whatever prints a message passes it through `runnable`.
"""

import re
import shlex
from pathlib import Path

_STAGE_FILE = re.compile(
    r"""
    (?P<command>\bpyinfra\ (?:-\S+\ )*\S+\.py\ )?
    (?P<quote>`)?
    (?<![\w/.-])deploys/
    (?:s\d\d_|(?=(?:site|reset|openshift|upgrade|kernel|maintenance|backup|restore)\.))
    (?P<name>\w+)\.py\b
    (?(quote)(?P<options>[^`\n]*)`)
    """,
    re.VERBOSE,
)
_INVENTORY = re.compile(r"(\bpyinfra(?:-kubevirt)?(?: [-a-z]+)* )inventory\.py\b")
_inventory_file: str | None = None


def name_inventory(given: str) -> None:
    """Make the commands in later messages name this inventory, if it is a file."""
    global _inventory_file
    if given.endswith(".py"):
        _inventory_file = given


def stage_argument(name: str) -> str:
    """What to give pyinfra for a stage whose file has no number, such as site."""
    return f"deploys/{name}.py" if _is_in_clone() else _function(name)


def runnable(text: str) -> str:
    """Make the commands in `text` work as printed, from this folder and on this inventory."""
    if "deploys/" in text and not _is_in_clone():
        text = _STAGE_FILE.sub(_as_command, text)
    inventory = shlex.quote(_inventory_file or "inventory.py")
    return _INVENTORY.sub(lambda found: found[1] + inventory, text)


def _as_command(found: re.Match[str]) -> str:
    stage = _function(found["name"]) + (found["options"] or "")
    return found["command"] + stage if found["command"] else f"`pyinfra inventory.py {stage}`"


def _function(name: str) -> str:
    return f"pyinfra_kubevirt.deploys.{name}"


def _is_in_clone() -> bool:
    """Tell whether the current folder is this clone. A user's project may have `deploys` too."""
    try:
        return Path("deploys").samefile(Path(__file__).with_name("deploys"))
    except OSError:
        return False
