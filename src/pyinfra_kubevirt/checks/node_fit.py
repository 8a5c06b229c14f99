"""Whether the guests fit, where no host is seen and only the Node objects tell."""

from collections import defaultdict
from collections.abc import Iterator

from pyinfra_kubevirt.findings import Finding
from pyinfra_kubevirt.manifests.guest import launcher_memory
from pyinfra_kubevirt.providers import Offer, View, provider_of
from pyinfra_kubevirt.providers.choice import offer_for
from pyinfra_kubevirt.settings.guest_values import size_shown
from pyinfra_kubevirt.settings.guests import Guest

_LOWER = "or lower a guest's gpus (windows_vm_gpus)."


def before_cards_are_offered(view: View) -> Iterator[Finding]:
    """Only `expected_gpu_count` can say how many cards there will be."""
    yield from _memory_suffices(view)
    settings = view.settings
    asked, expected = sum(guest.gpus for guest in settings.all_guests), settings.expected_gpu_count
    if expected is not None and asked > expected and not provider_of(settings).divides_cards:
        problem = f"the guests ask for {asked} cards, and expected_gpu_count is {expected}"
        yield Finding("too-few-cards", problem, f"Correct that, {_LOWER}")


def once_cards_are_offered(view: View) -> Iterator[Finding]:
    yield from _memory_suffices(view)
    takers: dict[Offer, list[Guest]] = defaultdict(list)
    for guest in (each for each in view.settings.all_guests if each.gpus):
        takers[offer_for(view, guest)].append(guest)
    for offer, guests in takers.items():
        offered = [provider_of(view.settings).advertised(view.on(n), offer) for n in view.nodes]
        if not _fits([guest.gpus for guest in guests], offered):
            shares = ", ".join(f"{guest.name} {guest.gpus}" for guest in guests)
            yield Finding(
                "too-few-cards",
                f"the guests ask for more of {offer.resource} ({shares}) than {view.place} offers: "
                f"{sum(offered)} in all, and at most {max(offered, default=0)} on one node",
                f"Add cards and run deploys/s06_gpu.py, {_LOWER}",
            )


def _memory_suffices(view: View) -> Iterator[Finding]:
    needed = [launcher_memory(guest) for guest in view.settings.all_guests]
    room = [view.cluster.allocatable("memory", node) for node in view.nodes]
    if any(room) and not _fits(needed, room):
        yield Finding(
            "memory-short",
            f"the guests need {size_shown(sum(needed))} with KubeVirt's overhead, and {view.place} "
            f"has {size_shown(sum(room))} for pods, at most {size_shown(max(room))} on one node",
            "Lower a guest's memory (windows_vm_memory). With a card it cannot be overcommitted.",
        )


def _fits(needs: list[int], room: list[int]) -> bool:
    """A guest cannot span nodes."""
    return sum(needs) <= sum(room) and max(needs, default=0) <= max(room, default=0)
