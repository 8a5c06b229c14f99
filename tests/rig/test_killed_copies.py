"""Each action on a guest's data, killed after each of its steps in turn. Run in order."""

from itertools import count

import pytest

from lab.rig import wait_until
from tests.rig.copies import (
    CONSENT,
    GUESTS,
    PASSWORD,
    STORE,
    agent_log,
    content,
    folders,
    guest,
    identity,
    install,
    instance_uid,
    is_attaching,
    is_unfinished,
    killed,
    leftovers,
    machine,
    reflinks,
    refusal,
    write,
)
from tests.rig.expect import succeeded

pytestmark = pytest.mark.faults


@pytest.fixture(scope="module", autouse=True)
def _stack(rig):
    install(rig)
    write(rig, "saved")
    rig.data.update(backup_repository="/srv/restic", backup_password=PASSWORD, **CONSENT)


def sweep(rig, action, *arguments):
    """Yield after each kill. Each run is also the rerun of the one before, and the last ends."""
    for step in count(1):
        if not killed(rig, step, action, *arguments):
            assert step > 4 and leftovers(rig) == []
            return
        yield step


def test_snapshot(rig):
    saved, folder = content(rig), rig.hosts[0].path(f"{STORE}/snapshots/vms/cad/one")
    for _ in sweep(rig, "snapshot", "cad", "--as", "one"):
        assert content(rig) == saved
        if folder.exists():
            break
    assert (folder / "manifest.json").exists()
    wait_until(lambda: instance_uid(rig), "the guest to run again")


def test_a_guest_is_thawed_although_the_run_died_while_it_was_frozen(rig):
    with reflinks(rig):
        for _ in sweep(rig, "snapshot", "cad", "--as", "frozen"):
            if agent_log(rig) == ["freeze"]:
                break
        wait_until(lambda: agent_log(rig) == ["freeze", "thaw"], "the thaw")
        guest(rig, "snapshot", "cad", "--as", "frozen")


def test_backup(rig):
    saved = content(rig)
    for _ in sweep(rig, "backup", "cad"):
        assert content(rig) == saved
    assert instance_uid(rig)


@pytest.mark.parametrize(
    ("saving", "arguments"),
    [
        (("snapshot", "cad", "--as", "two"), ("rollback", "cad", "--to", "two")),
        (("backup", "cad"), ("restore", "cad")),
    ],
)
def test_the_disks_are_all_old_or_all_new(rig, saving, arguments):
    guest(rig, *saving)
    saved, was_held_back = content(rig), False
    write(rig, "later")
    later = content(rig)
    for _ in sweep(rig, *arguments, "--confirm", "cad"):
        assert content(rig) in (saved, later)
        if is_unfinished(rig) and not was_held_back:
            refusal(rig, "guest-unfinished", "start", "cad")
            was_held_back = True
    assert was_held_back and content(rig) == saved and instance_uid(rig)


def test_restore_with_no_guest(rig):
    saved, own = content(rig), identity(rig)
    guest(rig, "backup", "cad")
    guest(rig, "remove", "cad", "--confirm", "cad", "--delete-disks")
    for _ in sweep(rig, "restore", "cad"):
        if rig.api.get("DataVolume", "cad-disk", "vms") and not is_attaching(rig):
            break
    succeeded(rig.pyinfra(GUESTS))
    assert (content(rig), identity(rig)) == (saved, own)


def test_clone(rig):
    saved = content(rig)
    for _ in sweep(rig, "clone", "cad", "twin"):
        assert content(rig) == saved
        if machine(rig, "twin") and not is_attaching(rig):
            break
    assert content(rig, "twin") == {k: v for k, v in saved.items() if "swtpm" not in k}
    assert not set(identity(rig)) & set(identity(rig, "twin"))
    wait_until(lambda: instance_uid(rig), "the guest to run again")


def test_remove(rig):
    saved, before = content(rig), folders(rig)
    for step in count(1):
        if not killed(rig, step, "remove", "twin", "--confirm", "twin", "--delete-disks"):
            break
    assert step > 2 and not machine(rig, "twin") and content(rig) == saved
    wait_until(lambda: folders(rig) == before - 3, "the clone's folders to go")
