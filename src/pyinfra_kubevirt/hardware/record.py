"""What the bound functions and their groups looked like, so that drift can be noticed."""

import json
from collections.abc import Iterable

from pyinfra_kubevirt.hardware.cards import Card, functions_of
from pyinfra_kubevirt.hardware.state import HostState, Recorded

CARDS_RECORD = "/var/lib/pyinfra-kubevirt/cards.json"
_VERSION = 1


def dump_cards(state: HostState, cards: Iterable[Card]) -> str:
    # Group numbers differ from boot to boot, so the members stand for the group.
    functions = {
        address: {
            "pci_id": function.pci_id,
            "group_members": sorted(member.address for member in state.group_of(function)),
        }
        for address, function in functions_of(cards).items()
    }
    return json.dumps({"version": _VERSION, "functions": functions}, indent=2) + "\n"


def load_cards(text: str) -> dict[str, Recorded]:
    """Nothing for a record that is absent, damaged or of another version: it only adds warnings."""
    try:
        record = json.loads(text)
        if record["version"] != _VERSION:
            return {}
        return {
            address: Recorded(entry["pci_id"], tuple(entry["group_members"]))
            for address, entry in record["functions"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError):
        return {}
