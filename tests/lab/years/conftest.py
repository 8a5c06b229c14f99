"""A lab host as the first release installed it, with a running guest.

That install is made once and kept as a checkpoint, which each test file starts from.
LAB_KEEP_DISK makes a file go on with the guest's present disk instead.
"""

import os

import pytest

from tests.lab.years.released import CHECKPOINT, install, wait_for_the_vm
from tests.rig.expect import succeeded


@pytest.fixture(scope="module")
def released(guest):
    """The lab guest, which today's code has not touched yet."""
    if not os.environ.get("LAB_KEEP_DISK"):
        if not guest.has_checkpoint(CHECKPOINT):
            install(guest)
        guest.restore(CHECKPOINT)
    guest.up()
    wait_for_the_vm(guest)
    return guest


@pytest.fixture(scope="module")
def installed(released, pyinfra):
    """The same, after today's site."""
    succeeded(pyinfra("deploys/site.py"))
    return released
