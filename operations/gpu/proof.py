"""The proof: a disposable guest takes each free card and says what it sees."""

import secrets
import time
from contextlib import suppress
from datetime import UTC, datetime

from pyinfra_kubevirt.checks import host as host_checks
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.gpu import proof_record
from pyinfra_kubevirt.gpu import proof_vm as manifests
from pyinfra_kubevirt.gpu.providers import Offer, View, provider_of
from pyinfra_kubevirt.gpu.providers.availability import (
    card_availability,
    places,
    proof_key,
    recorded,
    route,
)
from pyinfra_kubevirt.gpu.providers.choice import card_offers, functions_with, request_for
from pyinfra_kubevirt.guests.check_running import driver_after, driver_during
from pyinfra_kubevirt.host.pci import PciDevice
from pyinfra_kubevirt.objects import Ref, merged
from pyinfra_kubevirt.objects.labels import managed, namespace
from pyinfra_kubevirt.objects.maintenance import PAST_THE_CORDON, absence_of
from pyinfra_kubevirt.operations.common.bundles import note_kubevirt
from pyinfra_kubevirt.operations.common.converge import KUBEVIRT, converge, require
from pyinfra_kubevirt.operations.common.ownership import claimable
from pyinfra_kubevirt.operations.gpu import proof_guest as guest
from pyinfra_kubevirt.operations.gpu.offer import (
    restart_handler,
    view_of,
    view_with_holders,
    views_of_all,
)
from pyinfra_kubevirt.remote.survey import survey_guests
from pyinfra_kubevirt.runtime import Change, Session, Steps, cluster_wide, step

_FIXES = ("proof-missing", "proof-postponed")
_WHO = "the proof guest"
_HAND_BACK_SECONDS = 30


@step
def no_leftovers(session: Session) -> Steps:
    yield from remove_leftovers(session)


def remove_leftovers(session: Session) -> Steps:
    """Remove any proof guest that a killed run left behind, since it still holds a card."""
    if leftovers := guest.instances(session):
        session.plan("proof-leftover")
        yield Change(f"remove what an interrupted proof left: {', '.join(map(str, leftovers))}")
        guest.tear_down(session)


@step
@cluster_wide
def proof_namespace(session: Session) -> Steps:
    """Make the proof guests' namespace, with what the provider needs in it."""
    by_ref = {
        Ref.of(obj): obj
        for view in views_of_all(session)
        for obj in provider_of(view.settings).objects(view, proof_record.NAMESPACE)
    }
    needed = managed(list(by_ref.values()))
    fixes = ("not-permitted",) if needed else ()
    wanted = claimable(session, [namespace(proof_record.NAMESPACE), *needed])
    yield from converge(session, wanted, fixes=fixes)


@step
def proven(session: Session) -> Steps:
    yield from prove_cards(session)


def prove_cards(session: Session) -> Steps:
    if session.is_planned("not-advertised") or session.is_planned("proof-leftover"):
        if card_offers(view_of(session)):
            session.plan(*_FIXES)
            yield Change(
                "start a disposable guest on each free card that is not proven, then remove it"
            )
        return
    require(session, KUBEVIRT)
    note_kubevirt(session)
    first = view_of(session, survey_guests)
    unproven = [
        (offer, node)
        for offer in card_offers(first)
        for here in places(first, offer)
        if (node := here.node)
        and not all(each.is_proven for each in card_availability(here, offer))
    ]
    for offer, node in unproven:
        view = view_with_holders(session).on(node)
        if count := _guests_needed(session, view, offer):
            session.plan(*_FIXES)
            where = "" if session.sees_host else f" on {node}"
            yield Change(
                f"start {count} disposable guest(s) with {offer.resource}{where}, then remove them"
            )
            try:
                _prove(session, view, node, offer, count)
            except guest.StaleOffer as stale:
                # Only a guest reveals a swapped card: under the same name, the count stays right.
                yield Change(
                    f"restart the node's virt-handler, as {stale.findings[0].problem}; "
                    "guests keep running"
                )
                restart_handler(session)
                _prove(session, view, node, offer, count)


def _guests_needed(session: Session, view: View, offer: Offer) -> int:
    """Return how many proof guests to start, or 0 if no proof can be made now.

    A guest cannot pick its card, so reaching every free card takes one guest for each.
    """
    provider, cards = provider_of(view.settings), card_availability(view, offer)
    takers = [*provider.holders(view, offer), *view.cluster.waiting_for(offer.resource, view.node)]
    free = provider.advertised(view, offer) - len(takers)
    # A QEMU outside the cluster holds a card that the kubelet still believes is free.
    outsiders = [
        str(holder)
        for each in cards
        if each.device and each.device.on_vfio and not each.holder
        for holder in view.host.holders.get(each.device.address, ())
    ]
    if free > 0 and any(not (each.is_proven or each.holder) for each in cards) and not outsiders:
        return 1 if provider.divides_cards else free
    names = ", ".join(dict.fromkeys(takers + outsiders))
    session.log(f"No proof now: {offer.resource} is taken by {names}")
    return 0


def _prove(session: Session, view: View, node: str, offer: Offer, count: int) -> None:
    settings, provider, nonce = view.settings, provider_of(view.settings), secrets.token_hex(6)
    functions = [each.pci_id for each in functions_with(view, offer)]
    model = next(iter(provider.units(view, offer).values()), None)
    script = manifests.guest_script(offer.pci_id, _bars(view, model), nonce, functions)
    request = request_for(view, offer, 1)
    if absence_of(session.cluster.get(Ref("v1", "Node", node))):
        request = merged(request, PAST_THE_CORDON)
    instances = [manifests.instance(settings, node, n, request, script) for n in range(count)]
    can_go_stale = provider.is_virt_handler and view.host.is_seen and not provider.divides_cards
    expected = provider.units(view, offer) if can_go_stale else None
    record = _proofs_to_keep(view)
    units = []
    try:
        for instance in instances:
            session.cluster.apply(instance)
        for instance in instances:
            unit, report = guest.observe(session, Ref.of(instance), offer.resource, nonce, expected)
            device = view.host.device_behind(unit)
            if findings := report.findings(offer.pci_id, _bars(view, device), functions):
                raise Refusal(*findings)
            units.append(unit)
            record[proof_key(view, offer, unit)] = proof_record.Proof(
                offer.pci_id,
                view.boot_id,
                view.kubevirt_version,
                datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
                sorted(report.bars),
                route(view, offer),
            )
            what = offer.mdev_name or device or f"{unit} [{offer.pci_id}]"
            also = "".join(f", and {each}" for each in functions)
            session.log(f"A guest reported {what} with its BARs assigned{also}")
        if provider.drivers.during != provider.drivers.before:
            session.forget()
            session.judge(driver_during(_WHO, units, session.host_state, provider.drivers.during))
    except BaseException as failure:
        guest.tear_down_after_failure(session)
        if isinstance(failure, Refusal) and _has_restarted(session, view, node):
            raise _host_restarted(node, failure) from None
        raise
    guest.tear_down(session)
    _confirm_return(session, units)
    session.cluster.apply(proof_record.record(node, record))


def _has_restarted(session: Session, before: View, node: str) -> bool:
    session.forget()
    with suppress(Refusal):
        return view_of(session).on(node).boot_id != before.boot_id
    return False


def _host_restarted(node: str, failure: Refusal) -> Refusal:
    return Refusal.of(
        "host-restarted",
        f"{node} restarted while the proof guest had a card, so its kernel may have crashed\n"
        + failure.findings[0].problem,
        "If someone rebooted it, run this again. If not, the same can happen with any guest. Look "
        "for the cause in `sudo journalctl -k -b -1`, in /var/lib/systemd/pstore, or on the "
        "machine's own console or management log.",
    )


def _proofs_to_keep(view: View) -> dict[str, proof_record.Proof]:
    provider, record = provider_of(view.settings), recorded(view)
    if not view.host.is_seen or provider.divides_cards:
        return dict(record)
    # Drop the proofs of cards that are no longer offered. A card that is chosen again needs a new
    # proof, because virt-handler may still offer the card that replaced it.
    offered = [unit for each in card_offers(view) for unit in provider.units(view, each)]
    present = offered if provider.is_virt_handler else view.host.devices
    return {key: proof for key, proof in record.items() if key in present}


def _bars(view: View, device: PciDevice | None) -> list[int]:
    """Return the indexes of the BARs that the guest must see, as far as the host shows them."""
    is_whole = not provider_of(view.settings).divides_cards
    return [bar.index for bar in device.bars] if device and is_whole else []


def _confirm_return(session: Session, units: list[str]) -> None:
    """Check that each card is back on its driver after the proof.

    A card that does not come back from its reset is not proven.
    """
    settings = session.settings
    drivers = provider_of(settings).drivers
    patience = min(_HAND_BACK_SECONDS, settings.wait_timeout) * (drivers.after != drivers.during)
    deadline = time.monotonic() + patience
    while True:
        session.forget()
        astray = list(driver_after(_WHO, units, session.host_state, drivers.after))
        if not astray or time.monotonic() >= deadline:
            break
        time.sleep(1)
    session.judge(host_checks.run(host_checks.BINDING, session.host_state, settings))
    session.judge(astray)
