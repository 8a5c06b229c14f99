"""The host checks, in the sets that the stages run. The doctor arranges the same ones by link."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from pyinfra_kubevirt.addons.check_metallb import pool_is_free
from pyinfra_kubevirt.checks.cards import (
    DRIVERS,
    FIRMWARE,
    GROUP,
    IOMMU,
    OF_ANY_DEVICE,
    PERSISTENCE,
    CardCheck,
    examine,
)
from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.gpu.check_vfio_nodes import kernel_suits_wanted_kubevirt
from pyinfra_kubevirt.guests import check_cpus_and_pages, check_devices, check_lan
from pyinfra_kubevirt.guests.check_fit_host import guests_fit
from pyinfra_kubevirt.guests.check_settings import doubtful_settings
from pyinfra_kubevirt.guests.placement import guests_before_placement
from pyinfra_kubevirt.host import (
    check_card,
    check_disk_space,
    check_drivers,
    check_iommu,
    check_machine,
    check_network,
    check_node,
)
from pyinfra_kubevirt.host.cards import select
from pyinfra_kubevirt.host.named_devices import as_cards, named_devices
from pyinfra_kubevirt.host.state import HostState
from pyinfra_kubevirt.settings import Settings
from pyinfra_kubevirt.settings.guests import Guest

HostCheck = Callable[[HostState, Settings], Iterable[Finding]]

HOST_UNSEEN = Finding(
    "host-unseen",
    "with no SSH to a node these were not checked: firmware, the IOMMU and its groups, the "
    "cards' drivers, KVM, memory and free space",
    "To check them, put the node's SSH address in the inventory in place of @local.",
    Severity.UNCHECKED,
)


def on_chosen_cards(*checks: CardCheck) -> HostCheck:
    """Combine card checks into one host check, which runs them on the chosen cards.

    The checks run even if no card could be chosen, and the findings say why none was.
    """

    def run(state: HostState, settings: Settings) -> Iterator[Finding]:
        selection = select(state, settings)
        yield from selection.findings
        if not selection.is_spared:
            yield from examine(checks, state, selection.cards, settings)
        yield from examine_devices(checks, state, settings)

    return run


def examine_devices(
    checks: Sequence[CardCheck], state: HostState, settings: Settings
) -> tuple[Finding, ...]:
    """Run those of the card checks that suit any PCI device on the guests' `pci_devices`."""
    devices = as_cards(named_devices(state, settings))
    return examine([c for c in checks if c in OF_ANY_DEVICE], state, devices) if devices else ()


def root_was_available(state: HostState, settings: Settings) -> Iterator[Finding]:
    if not state.is_root:
        yield Finding(
            "needs-root",
            "without root these were not checked: processes that hold a card, the boot "
            "framebuffer, the next boot's options, LVM, ufw's rules, and the cluster",
            "Log in as root or as a user with sudo; give its password as _sudo_password.",
            Severity.UNCHECKED,
        )


def for_kubeadm(*checks: HostCheck) -> HostCheck:
    """Combine checks into one that runs only if we build the cluster.

    They check what we install and keep. A node of someone else's cluster may be set up differently.
    """
    return lambda state, settings: run(checks, state, settings) if settings.builds_cluster else ()


def of_guests(state: HostState, settings: Settings, guests: Sequence[Guest]) -> Iterator[Finding]:
    """Check that the host suits these guests, and that their settings are as meant."""
    yield from guests_fit(state, settings, guests)
    yield from doubtful_settings(guests)


def of_certain_guests(state: HostState, settings: Settings) -> Iterator[Finding]:
    return of_guests(state, settings, guests_before_placement(state.role, settings))


INSTALLABLE: tuple[HostCheck, ...] = (
    for_kubeadm(
        check_machine.os_is_supported,
        check_machine.no_other_distribution,
        check_machine.ranges_are_free,
    ),
    for_kubeadm(check_disk_space.cluster_has_room),
    pool_is_free,
    of_certain_guests,
)
SURROUNDINGS: tuple[HostCheck, ...] = (
    for_kubeadm(
        check_machine.node_address_is_fixed,
        check_network.firewall_admits_the_cluster,
        check_network.network_manager_leaves_calico_alone,
        check_disk_space.root_has_its_disk,
    ),
    check_disk_space.kubelet_has_room,
)
NODE: tuple[HostCheck, ...] = (
    for_kubeadm(
        check_node.certificates_are_valid,
        check_node.swap_stays_off,
        check_node.containerd_suits_the_cluster,
    ),
    check_node.inotify_has_room,
)
BINDING: tuple[HostCheck, ...] = (
    on_chosen_cards(
        check_iommu.iommu_is_on,
        check_iommu.groups_are_isolated,
        check_card.cards_answer,
        check_drivers.functions_are_on_vfio,
    ),
)
DEVICES: tuple[HostCheck, ...] = (check_devices.pci_devices_suit, check_devices.usb_devices_suit)
CPUS_AND_PAGES: tuple[HostCheck, ...] = (
    check_cpus_and_pages.kubelet_pins_cpus,
    check_cpus_and_pages.pages_are_reserved,
    check_cpus_and_pages.pinned_guests_fit_their_nodes,
)
LAN: tuple[HostCheck, ...] = (check_lan.bridges_lead_to_the_lan,)
WORKSTATION = (*DEVICES, *CPUS_AND_PAGES, *LAN)
PREFLIGHT: tuple[HostCheck, ...] = (
    on_chosen_cards(*FIRMWARE, *IOMMU, *GROUP, *DRIVERS, *PERSISTENCE),
    check_machine.kvm_is_available,
    *INSTALLABLE,
    *SURROUNDINGS,
    *WORKSTATION,
    kernel_suits_wanted_kubevirt,
    root_was_available,
)

FIXED_BY_HOST_STAGE = frozenset(
    {
        "binding-not-applied",
        "binding-not-persistent",
        "card-in-use",
        "initramfs-stale",
        "iommu-not-persistent",
        "iommu-off",
        "no-driver",
        "persistence-unseen",
        "rival-driver",
        "wrong-driver",
    }
)


def run(checks: Iterable[HostCheck], state: HostState, settings: Settings) -> list[Finding]:
    if not state.is_seen:
        return [HOST_UNSEEN]
    return [finding for check in checks for finding in check(state, settings)]
