"""The host's pools of huge pages, and the file that fills them at each boot."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from pyinfra_kubevirt.host.state import HostState

_PATH = r"/sys/devices/system/node/node(\d+)/hugepages/hugepages-(\d+)kB/nr_hugepages"


class Pool(NamedTuple):
    """The huge pages of one size, in bytes, on one NUMA node."""

    node: int
    size: int

    @classmethod
    def at(cls, path: str) -> "Pool":
        node, kibibytes = re.findall(_PATH, path)[0]
        return cls(int(node), int(kibibytes) << 10)

    @property
    def path(self) -> str:
        folder = f"/sys/devices/system/node/node{self.node}/hugepages"
        return f"{folder}/hugepages-{self.size >> 10}kB/nr_hugepages"

    def count(self, state: HostState) -> int:
        node = state.numa_nodes.get(self.node)
        return node.huge_pages.get(self.size, 0) if node else 0

    def __str__(self) -> str:
        return f"huge pages of {self.size >> 20} MiB on NUMA node {self.node}"


def reserved_at_boot(tmpfiles: str) -> dict[Pool, int]:
    """Return the counts that our file for systemd-tmpfiles sets."""
    lines = re.finditer(rf"^w ({_PATH}) - - - - (?P<count>\d+)$", tmpfiles, re.MULTILINE)
    return {Pool.at(line[1]): int(line["count"]) for line in lines}


def shortages(state: HostState, wanted: Mapping[Pool, int]) -> Iterator[str]:
    for pool, count in wanted.items():
        if pool.count(state) < count:
            yield f"the host has {pool.count(state)} of {count} {pool}"
