"""Settings that put a guest on the LAN, and give it the host's devices, cores and huge pages."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationError,
    model_serializer,
    model_validator,
)

from pyinfra_kubevirt.settings.values import (
    Count,
    Many,
    PciAddress,
    Repeatable,
    Section,
    matching,
)

DEFAULT_BRIDGE = "br0"
# Linux allows 15 characters, and the bridge of a VLAN adds up to five to its parent's name.
_LONGEST_NEW_BRIDGE = 10

InterfaceName = Annotated[
    str, BeforeValidator(matching(r"\w[\w.-]{0,14}", "an interface's name, such as eno1 or br0"))
]
UsbId = Annotated[
    str,
    BeforeValidator(
        matching(
            r"(?:id\s+)?(?:0x)?([0-9a-f]{4}):(?:0x)?([0-9a-f]{4})",
            "a vendor and product id as lsusb shows it, such as 0529:0001",
            "{1}:{2}",
            lower=True,
        )
    ),
]


class LanLink(Section):
    """How a guest is attached to the host's network."""

    vlan: Annotated[Count, Field(ge=1, le=4094)] | None = None

    @model_serializer
    def _as_typed(self) -> Literal[True] | dict[str, int]:
        return {"vlan": self.vlan} if self.vlan else True


def _lan_link(value: object) -> object:
    expected = 'expected True, False, or a VLAN such as {"vlan": 20}'
    if isinstance(value, Mapping) and set(value) - {"vlan"}:
        raise ValueError(expected)
    if value is None or isinstance(value, Mapping | LanLink):
        return value
    try:
        return LanLink() if TypeAdapter(bool).validate_python(value) else None
    except ValidationError:
        raise ValueError(expected) from None


Lan = Annotated[
    LanLink | None,
    BeforeValidator(_lan_link),
    Field(
        description="`True` gives the guest its own address on the host's network, by DHCP. "
        '`{"vlan": 20}` does so on a VLAN. It needs `lan_bridge` or `lan_interface`.'
    ),
]
UsbDevices = Annotated[
    Repeatable[UsbId],
    Field(
        description="USB devices of the host to give to the guest, by id, such as `0529:0001`. "
        "Name an id twice for two identical devices."
    ),
]
PciDevices = Annotated[
    Many[PciAddress],
    Field(
        description="PCI addresses of further devices to give to the guest, such as an NVMe "
        "drive, a network card or a USB controller."
    ),
]
DedicatedCpus = Annotated[
    bool, Field(description="Give the guest host CPUs that no other pod or guest runs on.")
]
Hugepages = Annotated[
    bool, Field(description="Reserve the guest's memory on the host as huge pages, at each boot.")
]


class LanSettings(Section):
    """The LAN."""

    lan_bridge: InterfaceName | None = Field(
        None,
        description="The host's bridge to which guests with `lan` are attached. Beside "
        f"`lan_interface`, it is the name of the bridge to build, in place of `{DEFAULT_BRIDGE}`.",
    )
    lan_interface: InterfaceName | None = Field(
        None,
        description="The host's wired interface on which stage 00 builds a bridge, through "
        "netplan. The host's addresses move to that bridge.",
    )
    lan_undo_timeout: Annotated[Count, Field(ge=30)] = Field(
        120,
        description="Seconds after which the host undoes a change to its network, unless the run "
        "has logged in again and confirmed it.",
    )

    @model_validator(mode="after")
    def _name_a_new_bridge(self) -> Self:
        if self.lan_interface and self.lan_bridge == self.lan_interface:
            raise ValueError(
                "lan_bridge and lan_interface name the same interface; set only lan_bridge for a "
                "bridge that exists, or only lan_interface to have one built"
            )
        if self.lan_interface and len(self.bridge) > _LONGEST_NEW_BRIDGE:
            raise ValueError(
                f"beside lan_interface, lan_bridge may have {_LONGEST_NEW_BRIDGE} characters"
            )
        return self

    @property
    def bridge(self) -> str:
        """The name of the bridge that carries the host's untagged network."""
        return self.lan_bridge or DEFAULT_BRIDGE
