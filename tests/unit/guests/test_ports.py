"""A guest's further ports and its fixed address."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyinfra_kubevirt import Settings
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.guests.service import service

GUEST = {"name": "cad", "image_remote_path": "/a.qcow2"}
POOL = {"metallb_addresses": "192.0.2.200-192.0.2.210"}
quick = settings(max_examples=150, derandomize=True, database=None, deadline=None)


def ports_of(ports):
    given = Settings.from_data({"guests": [GUEST | {"ports": ports}]})
    listed = service(given, given.guests[0])["spec"]["ports"]
    assert len({each["name"] for each in listed}) == len(listed)
    return [(each["port"], each["protocol"]) for each in listed]


@pytest.mark.parametrize(
    "typed",
    [
        [47989, "47998-47999/udp"],
        "47989, 47998-47999/udp",
        [" 47989/TCP ", "47998:47999/UDP", "47999/udp", 3389],
    ],
)
def test_ports_as_people_type_them(typed):
    assert ports_of(typed) == [(3389, "TCP"), (47989, "TCP"), (47998, "UDP"), (47999, "UDP")]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"ports": [0]}, "from 1 to 65535"),
        ({"ports": ["9-8"]}, "lower one first"),
        ({"ports": [True]}, "a port or a range"),
        ({"ports": ["80/sctp"]}, "a port or a range"),
        ({"ports": ["1-65535"]}, "at most 100"),
        ({"address": "192.0.2.199"}, "not in metallb_addresses"),
        ({"address": "192.0.2.200", "expose": "node-port"}, "a load balancer's"),
        ({"address": "192.0.2.201"}, "two guests have the address"),
    ],
)
def test_what_cannot_work_is_refused(keys, cause):
    other = {"windows_vm_image_remote_path": "/a.qcow2", "windows_vm_address": "192.0.2.201"}
    with pytest.raises(Refusal, match=cause):
        Settings.from_data(POOL | other | {"guests": [GUEST | keys]})


@quick
@given(st.lists(st.text("0123456789-:/ udptc", max_size=12) | st.integers(), max_size=3))
def test_any_entry_gives_valid_ports_or_a_refusal(typed):
    with suppress(Refusal):
        assert all(0 < number < 65536 for number, _ in ports_of(typed))
