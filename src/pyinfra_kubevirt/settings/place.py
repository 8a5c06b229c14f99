"""What follows for a host from being in the group control_plane or workers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    is_worker: bool
    guests: frozenset[str] = frozenset()
    """Those that live on this host. Group data declares a guest on many."""
    node: str = ""
    """The node's name, once it has guests."""
