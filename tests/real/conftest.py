"""Fixtures for tests on a real KubeVirt: the real lab's guest, or the host in LAB_INVENTORY."""

import os
from pathlib import Path

import pytest

from lab.guest.tools import LabError, install_for_the_guest
from lab.real.inventory import write_inventory
from lab.real.machine import RealGuest
from tests.real.target import Target


@pytest.fixture(scope="session", autouse=True)
def _tools():
    install_for_the_guest()


@pytest.fixture(scope="session")
def target(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("real")
    if inventory := os.environ.get("LAB_INVENTORY"):
        yield Target(Path(inventory).absolute(), folder)
        return
    guest = RealGuest()
    try:
        guest.supplies()  # Without the images, stop before the demo's disk is thrown away.
    except LabError as error:
        pytest.exit(f"lab: {error}", returncode=1)
    if not os.environ.get("LAB_KEEP_DISK"):
        guest.reset()
    guest.up()
    inventory = write_inventory(guest, guest.folder / "test_inventory.py", confirm_reset="lab")
    yield Target(inventory, folder, expose_ports=guest.forward_node_ports)
    if not request.session.testsfailed:  # After a failure it is there to be looked at.
        guest.stop()
