"""Whether each function of a card is on vfio-pci, and free to go there."""

from collections.abc import Iterator, Sequence
from shlex import quote

from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.host.cards import Card, card_of, functions_of, host_claims
from pyinfra_kubevirt.host.pci import VFIO, PciDevice
from pyinfra_kubevirt.host.state import HostState


def run_host_stage(state: HostState) -> str:
    limit = f" --limit {quote(state.inventory_name)}" if state.inventory_name else ""
    return f"pyinfra inventory.py deploys/s00_host.py{limit} --data allow_reboot=yes"


def bind_at_boot(state: HostState, cards: Sequence[Card]) -> str:
    """Return the stage 00 command that binds the cards at boot.

    The command seldom names an address, which would override the inventory and count as consent.
    """
    match cards:
        case [card] if card.is_guessed and state.is_root and not host_claims(state, card):
            return f"{run_host_stage(state)} --data gpu_pci_addresses={card.gpu.address}"
    if cards and not any(card.gpu.is_gpu for card in cards):
        return run_host_stage(state)
    return f"{run_host_stage(state)}  # with your cards in gpu_pci_addresses"


def keep_by_driverctl(function: PciDevice, driver: str = VFIO) -> str:
    """Return a command that has driverctl bind a function at boot, where stage 00 does not.

    It writes the file itself, because `driverctl set-override` would unbind the function at once.
    """
    return (
        "sudo apt install driverctl && echo "
        f"{driver} | sudo tee /etc/driverctl.d/pci-{function.address}"
    )


def bind_one_at_boot(state: HostState, function: PciDevice, binds_cards: bool) -> str:
    """Return advice on binding any function at boot. Stage 00 binds only a card's functions."""
    cards = (card_of(state, gpu, [function.address]) for gpu in state.gpus if binds_cards)
    for card in cards:
        if function in card.functions:
            is_extra = function not in card_of(state, card.gpu).functions
            extra = f" and {function.address} to gpu_extra_functions" * is_extra
            return (
                f"Bind it at boot instead: add {card.gpu.address} to gpu_pci_addresses{extra}, "
                f"then run: {run_host_stage(state)}"
            )
    return (
        "If the host can do without it, have driverctl bind it at each boot, and then reboot:\n"
        + keep_by_driverctl(function)
    )


def no_driver_is_stuck(state: HostState, cards: Sequence[Card]) -> Iterator[Finding]:
    for device in state.devices.values():
        if device.is_locked or _is_half_unbound(state, device):
            holders = ", ".join(map(str, state.holders.get(device.address, ())))
            yield Finding(
                "driver-stuck",
                f"the kernel is stuck binding or unbinding {device}",
                f"Stop {holders or 'whatever has the card open'}. If that fails, reboot.",
            )


def _is_half_unbound(state: HostState, device: PciDevice) -> bool:
    """Return whether an unbind from vfio-pci is hanging.

    vfio-pci drops its driver link first, and then waits for whoever has the function open.
    """
    if device.driver or not state.holders.get(device.address):
        return False
    group = (each for each in state.devices.values() if each.group == device.group)
    return device.override == VFIO or not any(each.on_vfio for each in group)


def functions_are_on_vfio(state: HostState, cards: Sequence[Card]) -> Iterator[Finding]:
    remedy = bind_at_boot(state, cards)
    for function in functions_of(cards).values():
        if function.driver is None:
            yield Finding("no-driver", f"{function} has no driver; it needs {VFIO}", remedy)
        elif not function.on_vfio:
            problem = f"{function} is on {function.driver}; it needs {VFIO}"
            yield Finding("wrong-driver", problem, remedy)


def kubevirt_knows_the_driver(state: HostState, cards: Sequence[Card]) -> Iterator[Finding]:
    for gpu in (card.gpu for card in cards):
        if gpu.on_vfio and gpu.driver != VFIO:
            problem = f"{gpu} is on {gpu.driver}, a variant of {VFIO}"
        elif gpu.variant_modules:
            problem = f"the kernel has a variant of {VFIO} for {gpu}: {gpu.variant_modules[0]}"
        else:
            continue
        yield Finding(
            "variant-driver",
            f"{problem}\nKubeVirt's own device plugin offers only cards on {VFIO} itself",
            "Keep the card on the variant, install the vendor's device plugin, and permit the "
            "card with externalResourceProvider: true.",
            Severity.WARNING,
        )


def host_can_spare_the_cards(state: HostState, cards: Sequence[Card]) -> Iterator[Finding]:
    for address, function in functions_of(cards).items():
        if uses := state.uses.get(address):
            yield Finding(
                "host-needs-device",
                f"{function} carries {' and '.join(uses)}",
                "Plug that disk or network adapter in elsewhere, or choose another card.",
            )
        if not function.on_vfio and (holders := state.holders.get(address)):
            yield Finding(
                "card-in-use",
                f"{address} is open in {', '.join(map(str, holders))}",
                "Do not unbind it by hand, which would hang: bind it at boot, as stage 00 does.",
                Severity.WARNING,
            )


def no_virtual_functions_are_lost(state: HostState, cards: Sequence[Card]) -> Iterator[Finding]:
    for gpu in (card.gpu for card in cards):
        if gpu.virtual_functions:
            yield Finding(
                "sriov-active",
                f"{gpu} has {gpu.virtual_functions} virtual functions, which cannot stay if the "
                "whole card goes to a guest",
                "Name a virtual function instead, or remove them: "
                f"echo 0 | sudo tee /sys/bus/pci/devices/{gpu.address}/sriov_numvfs",
                # A listing only lets us guess which functions are virtual.
                Severity.WARNING if state.is_listing else Severity.ERROR,
            )


def no_twin_is_offered(state: HostState, cards: Sequence[Card]) -> Iterator[Finding]:
    wanted = functions_of(cards)
    models = {card.gpu.model for card in cards}
    for twin in state.gpus:
        if twin.model in models and twin.address not in wanted and twin.driver == VFIO:
            yield Finding(
                "twin-offered",
                f"{twin} was not chosen, but is on {VFIO} with the id of a chosen card, so "
                "KubeVirt may give it to a guest",
                "Add it to gpu_pci_addresses, or bind by address instead of by vfio-pci.ids.",
                Severity.WARNING,
            )


def nvswitches_go_with_the_gpus(state: HostState, cards: Sequence[Card]) -> Iterator[Finding]:
    switches = [device for device in state.devices.values() if device.is_nvswitch]
    left = [switch.address for switch in switches if not switch.on_vfio]
    # nForce chipsets share the class, so only datacentre cards make it a switch.
    if left and any(card.gpu.pci_class == "0302" for card in cards):
        yield Finding(
            "nvswitch-left-behind",
            f"the NVSwitches {', '.join(left)} stay with the host, so guests get no NVLink "
            "unless a fabric manager runs here",
            "Run NVIDIA's fabric manager in shared mode, or give one guest all GPUs and switches.",
            Severity.WARNING,
        )
