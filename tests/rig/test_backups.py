"""Backups with the real restic, to a folder and to an S3 server, and restores. Run in order."""

import json
import os
import random
import re
import shutil

import pytest

from lab.guest.tools import run
from lab.rig import Card, Rig, wait_until
from lab.rig.running import accepts
from lab.standin.processes import end, free_port
from tests.rig.copies import (
    CONSENT,
    GUESTS,
    IMPORT,
    PASSWORD,
    STACK,
    content,
    disks,
    entry,
    guest,
    identity,
    install,
    instance_uid,
    leftovers,
    machine,
    refusal,
    untouched,
    write,
)
from tests.rig.expect import command, succeeded
from tests.rig.site import program, replaced

REPOSITORY = "/srv/nas/restic repo"
S3_KEYS = {"AWS_ACCESS_KEY_ID": "studio-key", "AWS_SECRET_ACCESS_KEY": "studio-s3-secret"}
seen = {}


@pytest.fixture(scope="module", autouse=True)
def _stack(rig):
    install(rig)
    write(rig, "first")
    # restic cuts such data at odd offsets, which a restore must not turn into more blocks.
    with disks(rig)[1].open("r+b") as file:
        for number in range(20, 60):
            file.seek(number << 20)
            file.write(random.Random(number).randbytes(600 << 10))
    rig.hosts[0].path("/srv/nas").mkdir()
    rig.data.update(backup_repository=REPOSITORY, backup_password=PASSWORD, **CONSENT)


@pytest.fixture(scope="module")
def s3(rig):
    """The settings for a bucket on a real S3 server."""
    address = rig.hosts[0].address
    port, (user, secret) = free_port(address), S3_KEYS.values()
    env = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": secret, "HOME": str(rig.home)}
    env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "PATH": os.environ["PATH"]}
    arguments = "server", rig.folder / "s3", "--address", f"{address}:{port}"
    seen["s3"] = rig.server.launch("s3", rig.server.bin / "minio", *arguments, env=env)
    wait_until(lambda: accepts(address, port), "the S3 server")
    return {"backup_repository": f"s3:http://{address}:{port}/vms", "backup_environment": S3_KEYS}


def ids(rig, **data):
    return [row["id"] for row in json.loads(guest(rig, "backups", "--json", **data))["backups"]]


def allocated(rig):
    """Each disk's bytes outside its holes. st_blocks would add the filesystem's own index."""
    maps = (run("qemu-img", "map", "-f", "raw", "--output=json", disk) for disk in disks(rig))
    return [sum(part["length"] for part in json.loads(each) if part["data"]) for each in maps]


def test_a_preview_creates_nothing(rig):
    with untouched(rig):
        output = guest(rig, "backup", "--all", "--dry")
    assert "Would create the repository" in output and "back up guest cad" in output
    assert not rig.hosts[0].path(REPOSITORY).exists()


def test_the_first_backup_creates_the_repository_and_no_secret_is_an_argument(rig):
    seen["first"], earlier = content(rig), instance_uid(rig)
    noting = 'echo "$*" >>/tmp/arguments; exec /usr/bin/timeout "$@"'
    with program(rig, "timeout", noting):
        output = guest(rig, "backup", "--all", "--verify")
    assert "reads back the same" in output and instance_uid(rig) not in (None, earlier)
    seen["id"] = re.search(r"Stored backup (\w{8}) ", output)[1]
    arguments = rig.hosts[0].path("/tmp/arguments").read_text()
    assert "restic backup" in arguments
    assert "ecret" not in "".join([output, arguments, *rig.hosts[0].commands()])
    assert leftovers(rig) == []


def test_a_wrong_password_is_found_before_the_guest_is_stopped(rig):
    with untouched(rig):
        output = refusal(rig, "backup-password-wrong", "backup", "cad", backup_password="guessed")
    assert "guessed" not in output


def test_a_repository_that_is_gone_is_not_made_again(rig):
    folder = rig.hosts[0].path(REPOSITORY)
    moved = folder.rename(folder.with_name("unmounted"))
    with untouched(rig):
        refusal(rig, "backup-repository-gone", "backup", "cad")
    assert not folder.exists()
    moved.rename(folder)


def test_a_repository_that_goes_away_during_the_upload_is_an_error(rig):
    doomed, before = "/srv/nas/doomed", content(rig)
    unmounting = f"""[ "$3" = backup ] || exec /usr/bin/timeout "$@"
        /usr/bin/timeout "$@" & restic=$!
        until [ "$(find {doomed}/data -type f)" ]; do sleep 0.01; done
        mv {doomed} {doomed}-unmounted; wait $restic"""
    with program(rig, "timeout", unmounting):
        output = guest(rig, "backup", "cad", backup_repository=doomed, exits=1)
    assert "error [backup-" in output and "Stored" not in output
    wait_until(lambda: instance_uid(rig), "the guest to run again")
    assert content(rig) == before and leftovers(rig) == []


def test_a_restore_that_is_not_confirmed_or_does_not_fit_touches_nothing(rig):
    write(rig, "second")
    nearly_full = replaced(rig.hosts[0], "/run/rig/filesystems", "/dev/sda 1000000 16 /\n")
    with untouched(rig):
        refusal(rig, "not-confirmed", "restore", "cad")
        with nearly_full:
            refusal(rig, "disk-short", "restore", "cad", "--confirm", "cad")


def test_a_damaged_backup_is_refused_before_the_guest_is_stopped(rig):
    shutil.copytree(rig.hosts[0].path(REPOSITORY), copy := rig.hosts[0].path("/srv/nas/damaged"))
    pack = max((p for p in copy.glob("data/*/*")), key=lambda path: path.stat().st_size)
    damaged = bytearray(pack.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    pack.chmod(0o600)
    pack.write_bytes(damaged)
    with untouched(rig):
        arguments = "restore", "cad", "--confirm", "cad"
        refusal(rig, "backup-damaged", *arguments, backup_repository="/srv/nas/damaged")


def test_a_restore_brings_back_the_whole_guest_as_sparse_as_it_was(rig):
    before = allocated(rig)
    shutil.rmtree(disks(rig)[1].parent)
    guest(rig, "restore", "cad", "--confirm", "cad")
    assert content(rig) == seen["first"] and instance_uid(rig) and leftovers(rig) == []
    for now, then in zip(allocated(rig), before, strict=True):
        assert 0 < now <= then


def test_a_stopped_guest_that_is_written_to_during_its_backup_gets_none(rig):
    guest(rig, "stop", "cad")
    disk = f"/{disks(rig)[1].relative_to(rig.hosts[0].root)}"
    starting = f'[ "$3" != backup ] || touch {disk}; exec /usr/bin/timeout "$@"'
    with program(rig, "timeout", starting):
        refusal(rig, "copy-inconsistent", "backup", "cad")
    assert ids(rig) == [seen["id"]]


def test_a_backup_that_reads_back_differently_is_not_kept(rig):
    with program(rig, "cmp", "echo 'the files differ' >&2; exit 1"):
        assert "has been deleted" in refusal(rig, "backup-damaged", "backup", "cad", "--verify")
    assert ids(rig) == [seen["id"]]


def test_a_stopped_guest_needs_no_room_and_older_backups_go_by_the_policy(rig):
    with replaced(rig.hosts[0], "/run/rig/filesystems", "/dev/sda 1000000 16 /\n"):
        output = guest(rig, "backup", "cad", backup_keep=1, allow_guest_shutdown=None)
    assert f"Deleted backup {seen['id']}" in output and not instance_uid(rig)
    seen["id"] = re.search(r"Stored backup (\w{8}) ", output)[1]


def test_status_and_the_doctor_judge_the_age_by_what_the_repository_holds(rig):
    inventory = rig.inventory(backup_max_age="26h")
    fresh = command(rig, "status", inventory, "--json")
    [row] = json.loads(fresh.stdout)["clusters"][0]["guests"]
    assert fresh.returncode == 0 and row["last_backup"]
    guest(rig, "delete-backup", "cad", seen["id"], "--confirm", "cad")
    for name in ("status", "doctor"):
        result = command(rig, name, inventory)
        assert result.returncode == 1 and "[backup-overdue] guest vms/cad has no" in result.stdout


def test_a_guest_comes_back_from_s3_on_a_new_worker_with_another_card_and_no_image(rig, s3):
    write(rig, "third")
    guest(rig, "backup", "cad", **s3)
    with Rig({"plane": [], "new": [Card("0000:01:00.0", "10de:2204")]}) as fresh:
        succeeded(fresh.pyinfra(*STACK, IMPORT))
        fresh.data.update(s3, backup_password=PASSWORD, guest_boot_timeout=0)
        output = guest(fresh, "restore", "cad", "--limit", "new")
        assert "'name': 'cad'" in output and "'name': 'data'" in output and "hunter2" not in output
        succeeded(fresh.pyinfra(IMPORT, GUESTS, guests=[entry()]))
        assert (content(fresh), identity(fresh)) == (content(rig), identity(rig))
        domain = machine(fresh)["spec"]["template"]["spec"]["domain"]
        assert instance_uid(fresh) and "2204" in domain["devices"]["gpus"][0]["deviceName"]
        # No host declares it here, so the host that has its disks acts.
        stored = re.findall(r"\[(\w+)\] +Stored", guest(fresh, "backup", "--all", **CONSENT))
        assert stored == ["new"]


def test_a_blank_guest_under_an_old_name_leaves_the_old_backups_alone(rig):
    guest(rig, "backup", "cad")
    [old] = ids(rig)
    guest(rig, "remove", "cad", "--confirm", "cad", "--delete-disks")
    succeeded(rig.pyinfra(GUESTS, guests=[entry(), entry("other", state="stopped")]))
    assert "Deleted" not in guest(rig, "backup", "cad", backup_keep=1)
    assert old in refusal(rig, "backup-ambiguous", "restore", "cad", "--confirm", "cad")
    arguments = "restore", "other", "--from", old, "--confirm", "other"
    assert "[copy-of-other-guest]" in guest(rig, *arguments, exits=1)


def test_an_s3_server_that_is_gone_is_a_clear_error(rig, s3):
    end(seen["s3"])
    with untouched(rig):
        output = refusal(
            rig, "backup-repository-unreachable", "backup", "cad", wait_timeout=3, **s3
        )
    assert "studio-s3-secret" not in output
