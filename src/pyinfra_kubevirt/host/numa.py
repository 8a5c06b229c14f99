"""The host's NUMA nodes, each with its CPUs, its memory and its huge pages."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class NumaNode:
    cpus: frozenset[int] = frozenset()
    memory_bytes: int = 0
    huge_pages: Mapping[int, int] = field(default_factory=dict)
    """How many pages are reserved, for each page size in bytes that the host supports."""


def cpus_in(listed: str) -> frozenset[int]:
    """Parse the kernel's way of listing CPUs, such as `0-3,8`."""
    spans = (each.split("-") for each in listed.strip().split(",") if each)
    return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))
