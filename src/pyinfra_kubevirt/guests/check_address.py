"""Checks that a guest's fixed address is free."""

from collections.abc import Iterator, Sequence

from pyinfra_kubevirt.findings import Finding
from pyinfra_kubevirt.objects import Object, Ref
from pyinfra_kubevirt.objects.load_balancer import assigned_addresses, requested_addresses


def addresses_are_free(wanted: Sequence[Object], live: Sequence[Object]) -> Iterator[Finding]:
    """Refuse an address that another Service has, unless this run gives that Service another.

    Each Service in `wanted` asks for an address. MetalLB would take the guest's present address
    away, and then give it none.
    """
    moving = set(map(Ref.of, wanted))
    holders = {
        address: Ref.of(each)
        for each in live
        if Ref.of(each) not in moving
        for address in assigned_addresses(each)
    }
    for service in wanted:
        for address in (each for each in requested_addresses(service) if each in holders):
            yield Finding(
                "address-taken",
                f"{Ref.of(service)} is to have the address {address}, which {holders[address]} has",
                "Choose another address. If the other Service is a guest's, you can also give that "
                "guest an address of its own.",
            )
