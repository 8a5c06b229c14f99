"""Editions are read from ISOs that genisoimage and wimlib wrote."""

import io
import random

import pytest

from lab.guest.tools import run
from lab.windows.layout import Image, write_iso
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.guests.windows.driver_cd import cd_head
from pyinfra_kubevirt.guests.windows.editions import choose_edition, read_editions

SERVER = [
    Image(f"Server{name}Eval", f"Windows Server 2025 {name} Evaluation{more}", kind)
    for name in ("Standard", "Datacenter")
    for kind, more in (("Server Core", ""), ("Server", " (Desktop Experience)"))
]


def read(iso):
    return read_editions(io.BytesIO(iso), "the ISO")


@pytest.fixture(scope="module")
def iso(tmp_path_factory):
    return write_iso(tmp_path_factory.mktemp("iso") / "windows.iso").read_bytes()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = tmp_path_factory.mktemp("iso") / "server.iso"
    return read(write_iso(path, SERVER, payload="install.esd").read_bytes())


@pytest.mark.parametrize(
    ("typed", "index"),
    [("Pro", 3), (" pro n", 4), ("Professional", 3), ("Windows 11 Pro", 3), ("education", 2)],
)
def test_an_edition_is_found_by_any_of_its_names(iso, windows, typed, index):
    assert choose_edition(read(iso), windows(edition=typed).unattended, "").index == index


def test_a_server_has_its_desktop_unless_core_is_asked_for(server, windows):
    names = ["Standard Core", "Standard", "Datacenter Core", "Datacenter"]
    chosen = [choose_edition(server, windows(edition=name).unattended, "") for name in names]
    assert [each.index for each in chosen] == [1, 2, 3, 4]
    assert {(each.is_evaluation, each.virtio_folder) for each in chosen} == {(True, "2k25")}


@pytest.mark.parametrize(
    ("changes", "code", "said"),
    [
        ({"edition": "Ultimate"}, "edition-unknown", "Pro N: Windows 11 Pro N"),
        ({}, "edition-unknown", "Home: Windows 11 Home (no RDP server)"),
        ({"edition": "Home"}, "edition-without-rdp", "Education, Pro, Pro N"),
        ({"edition": "Pro", "language": "de-DE"}, "language-absent", "in en-US"),
    ],
)
def test_a_refusal_lists_what_the_iso_has(iso, windows, changes, code, said):
    with pytest.raises(Refusal, match=code) as refusal:
        choose_edition(read(iso), windows(**changes).unattended, "")
    assert said in str(refusal.value)


@pytest.mark.parametrize("changes", [{"is_x64": False}, {"build": 9600}])
def test_a_windows_for_arm_or_an_old_one_is_refused(windows, edition, changes):
    with pytest.raises(Refusal, match="edition-unsupported"):
        choose_edition([edition(**changes)], windows().unattended, "")


def test_an_iso_with_no_windows_is_refused(tmp_path):
    for other in write_iso(tmp_path / "a.iso", payload="boot.wim").read_bytes(), cd_head(1) + b"x":
        with pytest.raises(Refusal, match="iso-unreadable"):
            read(other)


def test_a_damaged_iso_is_read_or_refused_and_never_raises_anything_else(iso):
    chance, refusals = random.Random(16), 0
    used = [offset for offset, byte in enumerate(iso) if byte]
    for _ in range(200):
        damaged = bytearray(iso)
        for offset in chance.sample(used, 3):
            damaged[offset] = chance.randrange(256)
        try:
            assert read(damaged)
        except Refusal:
            refusals += 1
    assert refusals


@pytest.mark.parametrize("size", [2, 2048, 3_000_001])
def test_a_driver_behind_its_head_is_a_cd_with_that_file(tmp_path, size):
    content = random.Random(size).randbytes(size // 2).hex().ljust(size, "x")
    (tmp_path / "cd").write_bytes((cd_head(size) + content.encode()).ljust(4 << 20, b"\0"))
    assert run("isoinfo", "-i", tmp_path / "cd", "-x", "/GPUSETUP.EXE;1") == content
