"""The record of a host that is out of service, and the settings for maintenance and shutdowns."""

import pytest

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.objects import Ref
from pyinfra_kubevirt.objects.maintenance import MAINTENANCE, Absence, absence_of
from pyinfra_kubevirt.settings import Settings

NODE = Ref("v1", "Node", "gpu1")
CAD = Ref("kubevirt.io/v1", "VirtualMachine", "cad", "vms")


@pytest.mark.parametrize("has_cordoned", [True, False])
def test_the_record_reads_back_and_touches_only_our_own_cordon(has_cordoned):
    record = Absence("gpu1", {CAD: "Always"}, has_cordoned)
    assert absence_of(NODE.stub(**record.patch)) == record
    assert absence_of(NODE.stub(**record.ending)) is None
    assert ("spec" in record.patch, "spec" in record.ending) == (has_cordoned, has_cordoned)


@pytest.mark.parametrize(
    "text",
    [
        "yes",
        '{"version": 2}',
        '{"version": 1}',
        '{"version": 1, "host": "a", "cordoned": true, "guests": []}',
        '{"version": 1, "host": "a", "cordoned": true, "guests": {"cad": "Always"}}',
    ],
)
def test_a_damaged_record_is_refused(text):
    with pytest.raises(Refusal, match="record-unreadable"):
        absence_of(NODE.stub(metadata={"annotations": {MAINTENANCE: text}}))


@pytest.mark.parametrize(
    "data",
    [
        {"take_out_of_service": "a,b", "put_in_service": "b"},
        {"host_shutdown_grace": 0},
        {"host_shutdown_grace": "1501"},
    ],
)
def test_bad_settings_are_refused(data):
    with pytest.raises(Refusal, match="bad-setting"):
        Settings.from_data(data)
