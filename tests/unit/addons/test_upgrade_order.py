"""The way from one Kubernetes to another."""

import re

import pytest

from pyinfra_kubevirt.addons.check_versions import is_outgrown
from pyinfra_kubevirt.addons.upgrade_order import obstacles, order

ADDONS = {"kubevirt": "v1.8.4", "metrics-server": "v0.8.1", "cdi": "v1.65.0"}


@pytest.mark.parametrize(
    ("running", "wanted", "codes"),
    [
        ("v1.33.4", "v1.34.3", []),
        ("v1.35.1", "v1.35.10", []),
        ("v1.35.10", "v1.35.10", []),
        ("v1.35.10", "v1.35.9", ["version-downgrade"]),
        ("v1.33.4", "v1.35.0", ["version-skipped"]),
        ("v1.33.4", "v2.34.0", ["version-skipped"]),
        ("v1.35.10", "v1.36.6", ["version-incompatible"]),
        # A pair that runs already does not stand in the way of its fixes.
        ("v1.36.1", "v1.36.6", []),
        # Nor does an add-on that is ahead, since the upgrade mends that.
        ("v1.31.1", "v1.32.0", []),
    ],
)
def test_what_is_refused(running, wanted, codes):
    assert [each.code for each in obstacles(running, wanted, ADDONS)] == codes


def test_only_the_table_of_pairs_can_be_waived():
    found = [next(obstacles("v1.35.1", each, ADDONS)) for each in ("v1.34.0", "v1.37.0", "v1.36.0")]
    assert [each.is_waivable for each in found] == [False, False, True]


def test_a_kubevirt_that_is_newer_than_the_table_gets_a_warning():
    [found] = obstacles("v1.36.6", "v1.37.3", {"kubevirt": "v1.10.0"})
    assert (found.code, found.is_error) == ("version-unchecked", False)


def test_the_order_alternates_where_it_must():
    steps = order("v1.34.3", "v1.37.3", ADDONS)
    assert [re.match(r"Set (\w+)_version to \D*([\d.]+),", each).groups() for each in steps] == [
        ("kubernetes", "1.35"),
        ("kubevirt", "1.9"),
        ("kubernetes", "1.36"),
        ("kubevirt", "1.10"),
        ("kubernetes", "1.37.3"),
    ]
    assert ["release notes" in each for each in steps] == [False, False, False, True, False]


@pytest.mark.parametrize("minor", range(6, 10))
def test_each_step_of_an_order_is_allowed(minor):
    running, kubevirt = f"v1.{minor + 25}.0", f"v1.{minor}.0"
    for step in order(running, "v1.37.0", {"kubevirt": kubevirt}):
        key, version = re.match(r"Set (\w+)_version to \D*(1\.\d+)", step).groups()
        if key == "kubevirt":
            kubevirt = f"v{version}.0"
            continue
        assert not any(
            f.is_error for f in obstacles(running, f"v{version}.0", ADDONS | {"kubevirt": kubevirt})
        )
        running = f"v{version}.0"
        assert not is_outgrown("kubevirt", kubevirt, int(version[2:]))
    assert running == "v1.37.0"
