"""`unattended` and `gpu_driver` as people give them."""

from pathlib import Path

import pytest

from pyinfra_kubevirt import Settings
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.guests.copies.definition import entry_of


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"accept_eula": False}, "accept Microsoft's licence"),
        ({"accept_eula": "no"}, "accept Microsoft's licence"),
        ({"pasword": "hunter2"}, "pasword: not a key of unattended"),
        ({"password": ""}, "empty password"),
        ({"password": "hunter2\n"}, ".strip()"),
        ({"password": "hunter2" * 19}, "127 characters"),
        ({"password": 1234}, "quote it"),
        ({"user": "a<b"}, "in the name of a user"),
        ({"user": "x" * 21}, "1 to 20"),
        ({"user": "Administrator"}, "choose another"),
        ({"user": "CAD"}, "the computer's name"),
        ({"product_key": "hunter2"}, "five groups"),
        ({"language": "German"}, "en-US"),
        ({"keyboard": "de"}, "de-DE"),
        ({"scripts": ["setup.ps1"]}, ".read_text()"),
        ({"scripts": [Path("setup.ps1")]}, ".read_text()"),
        ({"scripts": ["hunter2" * 130_000]}, "fit in a Secret"),
        ({"guest": {"os": "linux"}}, "give Linux cloud_init"),
        ({"guest": {"firmware": "bios"}}, "to be efi"),
        ({"guest": {"sysprep": "<unattend/>"}}, "drop either"),
        ({"guest": {"unattended": "<unattend>hunter2</unattend>"}}, "goes in sysprep"),
        ({"guest": {"gpu_driver": "auto"}}, "the driver's .exe"),
        ({"guest": {"gpu_driver": "/srv/driver.zip"}}, "of an .exe"),
        ({"guest": {"os": "linux", "unattended": None, "gpu_driver": "/a.exe"}}, 'takes "auto"'),
    ],
)
def test_a_bad_value_is_refused_with_its_cause_and_without_a_secret(windows, changes, cause):
    with pytest.raises(Refusal) as refusal:
        windows(**changes)
    assert cause in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_script_is_the_same_however_it_was_saved(windows, encoding):
    (script,) = windows(scripts="'Größe'\r\n".encode(encoding)).unattended.scripts
    assert script.get_secret_value() == "'Größe'\r\n"


def test_the_flat_keys_describe_the_same_guest(windows):
    guest = windows(
        {"gpu_driver": "/srv/d.EXE"}, scripts=["1", "2"], product_key="-".join(["abcde"] * 5)
    )
    keys = {f"windows_vm_{key}": getattr(guest, key) for key in guest.model_fields_set}
    (flat,) = Settings.from_data(keys).declared_guests
    assert (flat.unattended, flat.gpu_driver) == (guest.unattended, "/srv/d.EXE")


def test_no_repr_and_no_backup_holds_the_password(windows):
    guest = windows(scripts=["hunter2"])
    assert "hunter2" not in repr(guest)
    assert entry_of(guest)["unattended"] == "..."
