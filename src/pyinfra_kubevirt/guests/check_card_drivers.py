"""The last link: what a guest itself says about the driver of each of its cards."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.objects import Object, dig
from pyinfra_kubevirt.objects.cluster import devices_asked
from pyinfra_kubevirt.settings.guests import Guest

# A guest may print anything, and its words reach the user's terminal.
_CARD = re.compile(
    r"card\|([0-9a-f]{4}:[0-9a-f]{4})\|(\d{0,3})\|([\w.+-]{0,60})\|([\w.+~-]{0,60})\|(\d{0,3})",
    re.ASCII,
)
_EMULATED_VENDORS = ("1013", "1234", "1af4", "1b36")
_NO_DRIVER_CODE = 28


@dataclass(frozen=True)
class CardDriver:
    pci_id: str
    driver: str
    version: str
    problem_code: int | None
    """Device Manager's code, which is 0 for a card that works. Linux has none."""

    def __str__(self) -> str:
        code = "" if self.problem_code is None else f", problem code {self.problem_code}"
        return f"{self.pci_id} on {f'{self.driver} {self.version}'.strip() or 'no driver'}{code}"


@dataclass(frozen=True)
class DriverReport:
    guest: str
    asked: int
    """How many cards its instance asks for."""
    is_promised: bool
    """Whether its settings have gpu_driver."""
    cards: Sequence[CardDriver] = ()
    unasked: str = ""
    """Why the guest could not be asked."""

    def __str__(self) -> str:
        return f"{self.guest} has {' and '.join(map(str, self.cards))}"


def script_for(vmi: Object, guest: Guest | None) -> str:
    is_windows = dig(vmi, "status", "guestOSInfo", "id") == "mswindows"
    return "windows/cards.ps1" if is_windows or (guest and guest.is_windows) else "cards.sh"


def cards_asked(vmi: Object) -> int:
    return len(devices_asked(vmi["spec"], ["gpus"]))


def parse_cards(lines: Sequence[str]) -> list[CardDriver]:
    """Return the guest's cards. QEMU's own display, which is on the first bus, is left out."""
    rows = (match.groups() for line in lines if (match := _CARD.fullmatch(line)))
    return [
        CardDriver(pci_id, driver, version, int(code) if code else None)
        for pci_id, bus, driver, version, code in rows
        if not (pci_id.startswith(_EMULATED_VENDORS) and bus in ("", "0"))
    ]


def drivers_work(report: DriverReport) -> Iterator[Finding]:
    if report.unasked:
        yield Finding(
            "guest-driver-unchecked",
            f"the driver in guest {report.guest} was not checked: {report.unasked}",
            "Install the QEMU guest agent in the guest, and let the agent run commands.",
            Severity.UNCHECKED,
        )
        return
    if len(report.cards) < report.asked:
        yield Finding(
            "guest-card-unseen",
            f"guest {report.guest} sees {len(report.cards)} of its {report.asked} cards",
            "Restart the guest. If that does not help, see `sudo dmesg | tail` on the host.",
        )
    for card in report.cards:
        yield from _faults(f"guest {report.guest} has {card}", card, report.is_promised)


def _faults(seen: str, card: CardDriver, is_promised: bool) -> Iterator[Finding]:
    # A driver that nobody has installed yet is work to do, and not a fault of the chain.
    missing = Severity.ERROR if is_promised else Severity.WARNING
    if card.problem_code == 43:
        yield Finding(
            "guest-code-43",
            f"{seen}: its driver started, and then gave the card up. An old driver does that in a "
            "VM, and any driver does if the card was not reset or its ROM cannot be read",
            "Install the vendor's current driver. For a GeForce driver before 465, set hide_kvm. "
            "Otherwise power the host off and on, and let it boot on another display.",
        )
    elif card.problem_code == 12:
        yield Finding(
            "guest-code-12",
            f"{seen}: the guest's firmware found no room for the card's memory regions (BARs)",
            "Use EFI in the guest. In the host's firmware, turn on Above 4G Decoding, and turn "
            "off Resizable BAR if that is not enough.",
        )
    elif card.driver.lower() == "basicdisplay":
        yield Finding(
            "guest-basic-display",
            f"{seen}: that is Microsoft's Basic Display driver, so nothing is drawn on the GPU",
            "Install the vendor's driver for this very model in the guest. A datacentre card has "
            "another driver than a desktop card.",
            missing,
        )
    elif card.problem_code not in (None, 0, _NO_DRIVER_CODE):
        yield Finding(
            "guest-card-problem",
            f"{seen}: Windows cannot use the card",
            "Device Manager in the guest explains the code.",
        )
    elif not card.driver or (is_promised and card.driver == "nouveau"):
        log = " /var/log/cloud-init-output.log there tells how its install went."
        yield Finding(
            "guest-driver-absent",
            f"{seen}, so it cannot use the card" if not card.driver else f"{seen}, not NVIDIA's",
            "Install the vendor's driver in the guest, and restart the guest."
            + log * (is_promised and card.problem_code is None),
            missing,
        )
