"""What a guest says about its cards, and what is made of that."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyinfra_kubevirt.guests.check_card_drivers import DriverReport, drivers_work, parse_cards

DISPLAY = "card|1234:1111|0|BasicDisplay|10.0|0"


@pytest.mark.parametrize(
    ("line", "is_promised", "verdict"),
    [
        ("card|10de:26b9|9|nvlddmkm|32.0.15|0", True, None),
        ("card|10de:26b9|9|nvidia|580.65.06|", True, None),
        ("card|10de:26b9|9|nouveau|6.8.0-1|", False, None),
        ("card|10de:26b9|9|nouveau|6.8.0-1|", True, "error guest-driver-absent"),
        ("card|10de:26b9|9|||", False, "warning guest-driver-absent"),
        ("card|10de:26b9|9|||28", True, "error guest-driver-absent"),
        ("card|10de:26b9|9|nvlddmkm|32.0.15|43", False, "error guest-code-43"),
        ("card|10de:26b9|9|nvlddmkm|32.0.15|12", False, "error guest-code-12"),
        ("card|10de:26b9|9|nvlddmkm|32.0.15|22", False, "error guest-card-problem"),
        ("card|10de:26b9|9|BasicDisplay|10.0|0", False, "warning guest-basic-display"),
        ("card|10de:26b9|9|BasicDisplay|10.0|31", True, "error guest-basic-display"),
        ("", False, "error guest-card-unseen"),
    ],
)
def test_each_state_of_a_card_has_its_finding(line, is_promised, verdict):
    report = DriverReport("cad", 1, is_promised, parse_cards([DISPLAY, line]))
    found = [f"{each.severity} {each.code}" for each in drivers_work(report)]
    assert found == [verdict] * bool(verdict)


def test_a_guest_that_was_not_asked_is_not_checked():
    (finding,) = drivers_work(DriverReport("cad", 1, True, unasked="it has no agent"))
    assert finding.severity == "unchecked"


@settings(max_examples=100, derandomize=True)
@given(st.lists(st.text(max_size=8), min_size=4, max_size=4))
def test_nothing_that_a_guest_prints_reaches_the_terminal_as_a_control_character(fields):
    cards = parse_cards(["|".join(["card", "10de:26b9", *fields]), "card|10de:26b9|1|a|1|"])
    assert cards and all(str(card).isascii() and str(card).isprintable() for card in cards)
