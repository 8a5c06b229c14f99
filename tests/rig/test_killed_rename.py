"""A rename, killed at every fourth step. It has some forty, and each needs a rerun of its own."""

from itertools import count

import pytest

from lab.rig import wait_until
from tests.rig.copies import (
    CONSENT,
    content,
    folders,
    guest,
    identity,
    install,
    instance_uid,
    is_attaching,
    is_unfinished,
    killed,
    machine,
    write,
)

pytestmark = pytest.mark.faults


@pytest.fixture(scope="module", autouse=True)
def _stack(rig):
    install(rig)
    write(rig, "saved")
    rig.data.update(CONSENT)


def test_rename(rig):
    saved, own, before, names = content(rig), identity(rig), folders(rig), ["cad", "draw"]
    for step in count(1, 4):
        was_killed = killed(rig, step, "rename", *names)
        if machine(rig, names[0]) or is_unfinished(rig, names[1]):
            guest(rig, "rename", *names)
        assert (content(rig, names[1]), identity(rig, names[1])) == (saved, own)
        wait_until(lambda: instance_uid(rig, names[1]), "the guest to run again")
        wait_until(lambda: folders(rig) == before, "the old folders to go")
        assert not machine(rig, names[0]) and not is_attaching(rig)
        if not was_killed:
            break
        names.reverse()
    assert step > 15
