"""The further ports of a guest's Service, and its fixed address."""

import re
from collections.abc import Iterable
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from pyinfra_kubevirt.settings.values import IpAddress, Many

# Kubernetes has no ranges, so each port costs a firewall rule on every node.
MOST_PORTS = 100
_HIGHEST = 65535
_ENTRY = re.compile(r"(\d{1,5})(?: *[-:] *(\d{1,5}))? *(?:/ *(tcp|udp))?", re.ASCII)


class Port(NamedTuple):
    number: int
    protocol: str
    """`tcp` or `udp`."""


def _parsed(value: object) -> tuple[range, str]:
    typed = str(value).strip().lower() if isinstance(value, int | str) else ""
    if not (found := _ENTRY.fullmatch(typed)):
        raise ValueError('expected a port or a range, such as 47989 or "47998-48000/udp"')
    first, last = int(found[1]), int(found[2] or found[1])
    if not 0 < first <= last <= _HIGHEST:
        raise ValueError(f"expected ports from 1 to {_HIGHEST}, with the lower one first")
    return range(first, last + 1), found[3] or "tcp"


def _entry(value: object) -> str:
    numbers, protocol = _parsed(value)
    return f"{numbers[0]}{f'-{numbers[-1]}' * (len(numbers) > 1)}/{protocol}"


def each_port(entries: Iterable[str]) -> list[Port]:
    """Return the ports of these entries, each once. Raises ValueError if they are too many."""
    ports: dict[Port, None] = {}
    for numbers, protocol in map(_parsed, entries):
        ports |= dict.fromkeys(Port(number, protocol) for number in numbers[: MOST_PORTS + 1])
        if len(ports) > MOST_PORTS:
            raise ValueError(f"expected at most {MOST_PORTS} ports, counting each one of a range")
    return list(ports)


def _few_enough(entries: tuple[str, ...]) -> tuple[str, ...]:
    each_port(entries)
    return entries


Ports = Annotated[
    Many[Annotated[str, BeforeValidator(_entry)]],
    AfterValidator(_few_enough),
    Field(
        description="Ports to expose beside the guest's RDP or SSH port, such as `47989` or "
        f'`"47998-48000/udp"`. TCP is the default. At most {MOST_PORTS} in all.'
    ),
]
Address = Annotated[
    IpAddress | None,
    Field(
        description="The guest's load-balancer address, from `metallb_addresses`. If unset, "
        "MetalLB chooses one."
    ),
]
