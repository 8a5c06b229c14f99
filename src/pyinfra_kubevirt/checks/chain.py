"""The chain from firmware to a guest's network, and what is known of each link."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import TYPE_CHECKING

from pyinfra_kubevirt.checks.cards import DRIVERS, FIRMWARE, GROUP, IOMMU, examine
from pyinfra_kubevirt.findings import Finding, Refusal, Severity
from pyinfra_kubevirt.host.cards import Card, Selection, functions_of, gpu_missing, named
from pyinfra_kubevirt.host.listings.read import RUN_LSPCI
from pyinfra_kubevirt.host.state import HostState

if TYPE_CHECKING:
    from pyinfra_kubevirt.settings import Settings

HOST_LINKS = ("firmware", "IOMMU", "group", "drivers", "persistence", "KVM")
CLUSTER_LINKS = (
    "cluster",
    "KubeVirt",
    "permitted",
    "advertised",
    "allocated",
    "VM",
    "disk",
    "network",
    "driver",
)


class Verdict(StrEnum):
    BROKEN = "broken"
    WARNING = "warning"
    UNCHECKED = "not checked"
    GOOD = "good"


_VERDICTS = {
    Severity.ERROR: Verdict.BROKEN,
    Severity.WARNING: Verdict.WARNING,
    Severity.UNCHECKED: Verdict.UNCHECKED,
}


@dataclass(frozen=True)
class Link:
    """What is known of one link of the chain.

    The link is good only if `seen` says what was seen. `unseen` says why it was not checked.
    """

    findings: tuple[Finding, ...] = ()
    seen: str = ""
    unseen: str = ""

    @property
    def worst(self) -> Finding | None:
        order = list(_VERDICTS)
        return min(self.findings, key=lambda each: order.index(each.severity), default=None)

    @property
    def verdict(self) -> Verdict:
        if self.worst:
            return _VERDICTS[self.worst.severity]
        return Verdict.GOOD if self.seen and not self.unseen else Verdict.UNCHECKED

    @property
    def note(self) -> str:
        return self.worst.problem.partition("\n")[0] if self.worst else self.unseen or self.seen

    def adding(self, findings: Iterable[Finding]) -> "Link":
        return replace(self, findings=tuple(dict.fromkeys((*self.findings, *findings))))


@dataclass(frozen=True)
class Diagnosis:
    name: str
    links: Mapping[str, Link]
    state: HostState = field(default_factory=HostState)
    cards: tuple[Card, ...] = ()
    guests: Mapping[str, str] = field(default_factory=dict)
    """The VM that holds each card, by the card's address, as the cluster tells it."""

    @property
    def findings(self) -> list[Finding]:
        return [finding for link in self.links.values() for finding in link.findings]

    @property
    def is_ready(self) -> bool:
        return not any(finding.is_error for finding in self.findings)

    def holders(self, card: Card) -> list[str]:
        if guest := self.guests.get(card.gpu.address):
            return [f"VM {guest}"]
        found = (self.state.holders.get(function.address, ()) for function in card.functions)
        return list({holder.pid: str(holder) for each in found for holder in each}.values())


def unseen(names: Iterable[str], reason: str) -> dict[str, Link]:
    return {name: Link(unseen=reason) for name in names}


def diagnose_listing(name: str, state: HostState, addresses: Sequence[str]) -> Diagnosis:
    selection = named(state, addresses or [gpu.address for gpu in state.gpus])
    if not selection.cards and not selection.findings:
        selection = Selection(findings=(gpu_missing(state, "the listing has no GPU"),))
    if unknown := sorted(state.drivers_unseen.intersection(functions_of(selection.cards))):
        raise Refusal.of(
            "listing-incomplete",
            f"the lspci listing cannot decide: it has no driver lines for {', '.join(unknown)} "
            "(grep cut them off, or -k was left out)",
            RUN_LSPCI,
        )
    links = unseen((*HOST_LINKS, *CLUSTER_LINKS), "a listing does not show it")
    links["firmware"] = links["firmware"].adding(examine(FIRMWARE, state, selection.cards))
    return Diagnosis(name, links | card_links(state, selection), state, selection.cards)


def card_links(
    state: HostState, selection: Selection, settings: "Settings | None" = None
) -> dict[str, Link]:
    cards = selection.cards
    no_card = "" if cards else "there is no card to check"
    return {
        "IOMMU": Link(
            examine(IOMMU, state, cards),
            seen=f"on, with {len({*state.groups, *state.unlisted_members})} groups",
            unseen="" if state.groups_seen else "there is no listing of the IOMMU groups",
        ),
        "group": Link(
            examine(GROUP, state, cards, settings),
            seen="nothing that the host uses shares a group with a card",
            unseen=no_card
            or ("there is no group" if any(card.gpu.group is None for card in cards) else ""),
        ),
        "drivers": Link(
            (*selection.findings, *examine(DRIVERS, state, cards, settings)),
            seen="every function is on vfio-pci",
            unseen=no_card or _hidden_from_drivers(state, cards),
        ),
    }


def _hidden_from_drivers(state: HostState, cards: Sequence[Card]) -> str:
    slots = {card.gpu.slot for card in cards if card.gpu.physfn is None}
    unlisted = (address for each in state.unlisted_members.values() for address in each)
    if left_out := [address for address in unlisted if address[:-2] in slots]:
        return f"the lspci listing leaves out {', '.join(left_out)}"
    if not state.is_root and any(card.gpu.boot_vga and card.gpu.on_vfio for card in cards):
        return "on vfio-pci, but the boot framebuffer needs root"
    return ""
