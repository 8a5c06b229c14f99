"""The host checks, in the sets that the stages run. The doctor arranges the same ones by link."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from pyinfra_kubevirt.checks import drivers, health, iommu, machine, node, persistence
from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.hardware.cards import Card, select
from pyinfra_kubevirt.hardware.state import HostState

if TYPE_CHECKING:
    from pyinfra_kubevirt.settings import Settings

HostCheck = Callable[[HostState, "Settings"], Iterable[Finding]]
CardCheck = Callable[[HostState, Sequence[Card]], Iterable[Finding]]

FIRMWARE: tuple[CardCheck, ...] = (
    iommu.firmware_offers_iommu,
    iommu.interrupts_are_remapped,
    iommu.no_memory_is_reserved,
    health.bars_are_usable,
)
IOMMU: tuple[CardCheck, ...] = (iommu.iommu_is_on,)
GROUP: tuple[CardCheck, ...] = (
    iommu.groups_are_isolated,
    iommu.cards_are_in_separate_groups,
    iommu.isolation_is_real,
    iommu.hardware_is_as_recorded,
)
DRIVERS: tuple[CardCheck, ...] = (
    health.cards_answer,
    drivers.host_can_spare_the_cards,
    drivers.no_virtual_functions_are_lost,
    drivers.functions_are_on_vfio,
    drivers.kubevirt_knows_the_driver,
    drivers.no_twin_is_offered,
    drivers.nvswitches_go_with_the_gpus,
    health.console_is_elsewhere,
    health.cards_can_be_reset,
)
PERSISTENCE: tuple[CardCheck, ...] = (
    persistence.binding_survives_a_reboot,
    persistence.iommu_survives_a_reboot,
    persistence.no_driver_comes_first,
)


def on_chosen_cards(*checks: CardCheck) -> HostCheck:
    """Runs every check even where no card could be chosen, and says why none was."""

    def run(state: HostState, settings: "Settings") -> Iterator[Finding]:
        selection = select(state, settings)
        yield from selection.findings
        for check in checks:
            yield from check(state, selection.cards)

    return run


def root_was_available(state: HostState, settings: "Settings") -> Iterator[Finding]:
    if not state.is_root:
        yield Finding(
            "needs-root",
            "without root these were not checked: processes that hold a card, the boot "
            "framebuffer, the next boot's options, AppArmor, and the cluster",
            "Log in as root or as a user with sudo; give its password as _sudo_password.",
            Severity.UNCHECKED,
        )


INSTALLABLE: tuple[HostCheck, ...] = (
    machine.os_is_supported,
    machine.no_other_distribution,
    machine.ranges_are_free,
)
SURROUNDINGS: tuple[HostCheck, ...] = (
    machine.node_address_is_fixed,
    machine.libvirt_profile_is_absent,
)
NODE: tuple[HostCheck, ...] = (
    node.certificates_are_valid,
    node.swap_stays_off,
    node.containerd_suits_the_cluster,
    node.inotify_has_room,
)
BINDING: tuple[HostCheck, ...] = (
    on_chosen_cards(
        iommu.iommu_is_on,
        iommu.groups_are_isolated,
        health.cards_answer,
        drivers.functions_are_on_vfio,
    ),
)
PREFLIGHT: tuple[HostCheck, ...] = (
    on_chosen_cards(*FIRMWARE, *IOMMU, *GROUP, *DRIVERS, *PERSISTENCE),
    machine.kvm_is_available,
    *INSTALLABLE,
    *SURROUNDINGS,
    root_was_available,
)

MENDED_BY_HOST_STAGE = frozenset(
    {
        "binding-not-applied",
        "binding-not-persistent",
        "card-in-use",
        "initramfs-stale",
        "iommu-not-persistent",
        "iommu-off",
        "no-driver",
        "rival-driver",
        "wrong-driver",
    }
)


def run(checks: Iterable[HostCheck], state: HostState, settings: "Settings") -> list[Finding]:
    return [finding for check in checks for finding in check(state, settings)]
