"""The cluster checks, by the link of the chain that each one tests."""

from collections.abc import Callable, Iterable

from pyinfra_kubevirt.addons import check_metallb
from pyinfra_kubevirt.checks import stack
from pyinfra_kubevirt.findings import Finding
from pyinfra_kubevirt.gpu import check_offered as cards
from pyinfra_kubevirt.gpu.check_requests import requests_can_be_met
from pyinfra_kubevirt.gpu.check_vfio_nodes import kernel_suits_running_kubevirt
from pyinfra_kubevirt.guests import check_lan, check_offered
from pyinfra_kubevirt.guests.check_state import guests_run
from pyinfra_kubevirt.host.state import HostState
from pyinfra_kubevirt.objects.cluster import ClusterState
from pyinfra_kubevirt.settings import Settings

ClusterCheck = Callable[[ClusterState, HostState, Settings], Iterable[Finding]]

LINKS: dict[str, tuple[ClusterCheck, ...]] = {
    "cluster": (stack.node_takes_guests, stack.workloads_run),
    "KubeVirt": (stack.kubevirt_runs, kernel_suits_running_kubevirt),
    "permitted": (cards.cards_are_permitted, check_offered.hardware_is_permitted),
    "advertised": (cards.cards_are_advertised, check_offered.hardware_is_offered),
    "allocated": (
        cards.launchers_hold_their_cards,
        cards.no_guest_waits_for_a_held_card,
        cards.cards_are_proven,
        check_offered.usb_devices_are_still_attached,
    ),
    "VM": (requests_can_be_met, stack.launchers_survive, guests_run),
    "disk": (stack.storage_is_there, stack.volumes_fill),
    "network": (check_metallb.addresses_are_announced, check_lan.guests_are_on_the_lan),
}
STACK = tuple(check for checks in LINKS.values() for check in checks)
