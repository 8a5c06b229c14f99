import pytest

from pyinfra_kubevirt import Settings
from pyinfra_kubevirt.guests.windows.editions import Edition

UNATTENDED = {"accept_eula": True, "user": "artist", "password": "hunter2"}


@pytest.fixture(scope="session")
def windows():
    """Makes a guest from changes to its `unattended`, with changes to the guest as `guest`."""

    def make(guest=None, **unattended):
        entry = {"name": "cad", "image_remote_path": "/srv/Win11.iso"}
        entry |= {"unattended": UNATTENDED | unattended, **(guest or {})}
        return Settings.from_data({"guests": [entry]}).guests[0]

    return make


@pytest.fixture(scope="session")
def edition():
    def make(**changes):
        values = {"index": 6, "id": "Professional", "kind": "Client", "title": "Windows 11 Pro"}
        return Edition(
            **values | {"build": 26100, "is_x64": True, "languages": ("de-DE",)} | changes
        )

    return make
