"""Reads the listings of IOMMU groups that people make with `find` or a shell loop."""

import re
from collections.abc import Iterable

from pyinfra_kubevirt.hardware.pci import ADDRESS, full_address

LIST_GROUPS = "find /sys/kernel/iommu_groups -type l"

_NUMBER = r"([0-9]{1,9})"
_LINK = re.compile(rf"(?:^|/){_NUMBER}/devices/({ADDRESS})\b")
_HEADING = re.compile(rf"\W*(?:iommu[ _])?group:?\s*{_NUMBER}\b\W*")
_PAIR = re.compile(rf"^\W*{_NUMBER}:?\s+({ADDRESS})\b")
# Some scripts put the id, or a mark for "can be reset", before the address.
_MEMBER = re.compile(rf"\W*(?:(?:[0-9a-f]{{4}}:[0-9a-f]{{4}}|r|reset)\]\W*)*({ADDRESS})\b")


def members_by_group(lines: Iterable[str]) -> dict[int, list[str]]:
    group_of: dict[str, int] = {}
    current = None
    for raw in lines:
        line = raw.strip().lower()
        if pairs := _LINK.findall(line) or _PAIR.findall(line):
            group_of |= {full_address(address): int(group) for group, address in pairs}
            continue
        if heading := _HEADING.match(line):
            current, line = int(heading[1]), line[heading.end() :]
        if current is not None and (member := _MEMBER.match(line)):
            group_of[full_address(member[1])] = current
    groups: dict[int, list[str]] = {}
    for address, group in sorted(group_of.items(), key=lambda pair: pair[::-1]):
        groups.setdefault(group, []).append(address)
    return groups
