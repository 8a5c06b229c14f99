"""Whether a disk grows, stays or is refused, given its request, its note and its file."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyinfra_kubevirt.disks import volumes
from pyinfra_kubevirt.disks.growth import SizedDisk, needs_shutdown, size_is_reachable
from pyinfra_kubevirt.objects import merged
from pyinfra_kubevirt.settings.guest_values import GIB
from pyinfra_kubevirt.settings.guests import Guest

quick = settings(derandomize=True, max_examples=200, deadline=None)
REF = volumes.volume_ref("vms", "cad-disk")


def disk(wanted, requested, file=None, noted=None, source="blank", released=False, capacity=0):
    """All sizes are in GiB."""
    notes = {} if released else {volumes.FOLLOWS_SIZE: "true"}
    volume = REF.stub(
        metadata={"annotations": notes | ({volumes.SIZE: f"{noted}Gi"} if noted else {})},
        spec={
            "source": {source: {}},
            "storage": {"resources": {"requests": {"storage": f"{requested}Gi"}}},
        },
    )
    return SizedDisk(
        guest="cad",
        setting="disk_size",
        wanted=wanted and f"{wanted}Gi",
        volume=volume,
        file=file and "/folder/disk.img",
        file_size=(file or 0) * GIB,
        capacity=capacity * GIB,
        obstacle="is on the StorageClass nfs",
    )


@pytest.mark.parametrize(
    ("sized", "growth", "codes"),
    [
        pytest.param(disk(100, 100, 100), 0, [], id="as made"),
        pytest.param(disk(101, 100, 100), 1, [], id="raised a little"),
        pytest.param(disk(99, 100, 100), 0, ["disk-would-shrink"], id="lowered a little"),
        pytest.param(disk(100, 100, 106), 0, [], id="made larger by CDI"),
        pytest.param(disk(100, 100, 95), 5, [], id="made smaller by CDI"),
        pytest.param(disk(100, 100, 300), 0, [], id="grown by hand"),
        pytest.param(disk(100, 100, 50), 50, [], id="cut to the free room by CDI"),
        pytest.param(disk(100, 100, 50, released=True), 0, [], id="released, cut by CDI"),
        pytest.param(disk(100, 100, 50, 50), 50, [], id="restored from a smaller backup"),
        pytest.param(disk(100, 95, 95, source="upload"), 0, [], id="found a little smaller"),
        pytest.param(disk(200, 100, capacity=200), 0, [], id="expanded by its storage"),
        pytest.param(disk(50, 100, 100, released=True), 0, [], id="released, lowered"),
        pytest.param(disk(200, 100, released=True), 0, [], id="released, other storage"),
        pytest.param(disk(200, 100, 100, released=True), 100, [], id="released, raised"),
        pytest.param(disk(200, 100, 200, 200), 0, [], id="grown"),
        pytest.param(disk(100, 100, 200, 200), 0, ["disk-would-shrink"], id="set back"),
        pytest.param(disk(None, 100, 200, 200), 0, [], id="unset"),
        pytest.param(disk(200, 100, 100, 200), 100, [], id="rolled back"),
        pytest.param(disk(100, 106, 106, source="upload"), 0, [], id="found by its folder"),
        pytest.param(disk(100, 100), 0, [], id="other storage"),
        pytest.param(disk(200, 100), 0, ["disk-size-fixed"], id="other storage, raised"),
        pytest.param(disk(50, 100), 0, ["disk-would-shrink"], id="other storage, lowered"),
    ],
)
def test_the_verdict(sized, growth, codes):
    assert sized.growth == growth * GIB
    assert [each.code for each in size_is_reachable(sized) if each.is_error] == codes


def test_only_a_size_that_the_user_raised_stops_a_run_whose_guest_is_on():
    assert needs_shutdown("cad", [disk(200, 100, 100)]).is_error
    assert not needs_shutdown("cad", [disk(100, 100, 50)]).is_error


def test_other_storage_is_named():
    (finding,) = size_is_reachable(disk(200, 100))
    assert "vms/cad-disk" in finding.problem and "StorageClass nfs" in finding.problem


@pytest.mark.parametrize(
    ("sized", "is_outdated"),
    [
        (disk(100, 100, 100), False),
        (disk(100, 100, 106), False),
        (disk(200, 100, 200, 200), False),
        (disk(200, 100, 200), True),
        (disk(None, 100, 100, 200), True),
        (disk(200, 100, None, 200), False),
    ],
)
def test_the_note_follows_the_file(sized, is_outdated):
    assert sized.has_outdated_note is is_outdated


@quick
@given(*[st.integers(90, 110)] * 3, st.none() | st.integers(90, 110))
def test_growth_ends_at_the_wanted_size_and_leaves_nothing_to_do(wanted, requested, file, noted):
    before = disk(wanted, requested, file, noted)
    assert before.growth in (0, (wanted - file) * GIB) and before.growth >= 0
    if before.growth:
        after = disk(wanted, requested, wanted, wanted)
        assert (after.change, after.has_outdated_note) == (0, False)


@pytest.mark.parametrize("first_size", [None, "20Gi"])
def test_the_golden_volume_of_an_earlier_size_is_known_as_the_same_image(first_size):
    def golden(guest):
        ref = volumes.volume_ref("vms", volumes.golden_name(guest))
        return volumes.golden(ref, guest, {}, volumes.golden_size(guest), None, {})

    first = Guest(name="cad", image_remote_path="/a.qcow2", disk_size=first_size)
    grown = first.model_copy(update={"disk_size": "90Gi"})
    other = grown.model_copy(update={"image_remote_path": "/b.qcow2"})
    name, copy = volumes.golden_name(first), volumes.clone(REF, golden(first), None)
    assert volumes.goldens_of_any_size(grown, "", {name: golden(first)}) == [name]
    assert volumes.goldens_of_any_size(other, "", {name: golden(first)}) == []
    assert volumes.differs_only_in_size(grown, copy, volumes.golden_name(grown), "")
    assert not volumes.differs_only_in_size(other, copy, volumes.golden_name(other), "")
    assert not volumes.differs_only_in_size(grown, copy, f"{name}-2", "")
    noted = merged(copy, {"metadata": {"annotations": {volumes.SIZE: "90Gi"}}})
    assert (volumes.present_size(noted), volumes.size_of(noted)) == ("90Gi", first_size or "64Gi")
