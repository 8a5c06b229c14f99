"""The checks that need only the hardware and a choice of cards, by the link that each tests."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from pyinfra_kubevirt.findings import Finding
from pyinfra_kubevirt.host import (
    check_card,
    check_drivers,
    check_iommu,
    check_next_boot,
    check_nvidia_loop,
    check_speed,
)
from pyinfra_kubevirt.host.cards import Card
from pyinfra_kubevirt.host.state import HostState

if TYPE_CHECKING:
    from pyinfra_kubevirt.settings import Settings

CardCheck = Callable[[HostState, Sequence[Card]], Iterable[Finding]]

FIRMWARE: tuple[CardCheck, ...] = (
    check_iommu.firmware_offers_iommu,
    check_iommu.interrupts_are_remapped,
    check_iommu.no_memory_is_reserved,
    check_card.bars_are_usable,
)
IOMMU: tuple[CardCheck, ...] = (check_iommu.iommu_is_on,)
GROUP: tuple[CardCheck, ...] = (
    check_iommu.groups_are_isolated,
    check_iommu.cards_are_in_separate_groups,
    check_iommu.isolation_is_real,
    check_iommu.hardware_is_as_recorded,
)
DRIVERS: tuple[CardCheck, ...] = (
    check_card.cards_answer,
    check_drivers.no_driver_is_stuck,
    check_drivers.host_can_spare_the_cards,
    check_drivers.no_virtual_functions_are_lost,
    check_drivers.functions_are_on_vfio,
    check_drivers.kubevirt_knows_the_driver,
    check_drivers.no_twin_is_offered,
    check_drivers.nvswitches_go_with_the_gpus,
    check_nvidia_loop.nvidia_driver_rests,
    check_card.console_is_elsewhere,
    check_card.cards_can_be_reset,
)
PERSISTENCE: tuple[CardCheck, ...] = (
    check_next_boot.binding_survives_a_reboot,
    check_next_boot.iommu_survives_a_reboot,
    check_next_boot.no_driver_comes_first,
)
SPEED: tuple[CardCheck, ...] = (check_speed.links_are_wide, check_speed.bars_are_large)
OF_ANY_DEVICE: tuple[CardCheck, ...] = (
    *FIRMWARE,
    *IOMMU,
    check_iommu.groups_are_isolated,
    check_drivers.no_driver_is_stuck,
    check_drivers.no_virtual_functions_are_lost,
    check_drivers.functions_are_on_vfio,
    check_card.cards_can_be_reset,
    *PERSISTENCE,
)


def examine(
    checks: Sequence[CardCheck],
    state: HostState,
    cards: Sequence[Card],
    settings: "Settings | None" = None,
) -> tuple[Finding, ...]:
    """Run the checks on the cards, and return their findings.

    If settings are given, their provider decides which driver a card should be on.
    """
    findings = [finding for check in checks for finding in check(state, cards)]
    if settings is None:
        return tuple(findings)
    # Imported here, so that checking a listing does not load pydantic.
    from pyinfra_kubevirt.gpu.providers import View, provider_of
    from pyinfra_kubevirt.gpu.providers.choice import obstacles

    kept = [finding for finding in findings if finding.code not in provider_of(settings).moot]
    is_about_drivers = check_drivers.functions_are_on_vfio in checks
    return (*kept, *(obstacles(View(settings, state)) if is_about_drivers else ()))
