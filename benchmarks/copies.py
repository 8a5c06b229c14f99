"""Snapshots, backups and restores of a large sparse disk, beside bare cp and restic."""

import hashlib
import os
import random
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.timing import Cost, Row, Series, cost_of, memory_row, say
from lab.rig import Rig
from tests.rig.copies import STORE, disks, install

MIB = 1 << 20
STRETCH_MIB = 32
CHANGED_PLACES = 4
LARGE_GIB = 16
SLOWEST = 1.2
REPOSITORY, PASSWORD = "/srv/restic", "bench"


class Copies:
    """The guest is stopped, so that no shutdown or boot is in the times."""

    def __init__(self, rounds: int, disk_gib: int = 64, data_gib: int = 2) -> None:
        self.rounds, self.disk_gib, self.data_mib = rounds, disk_gib, data_gib << 10
        self.random = random.Random(0)
        self.peak = 0.0

    def rows(self, *, only_snapshots: bool = False) -> Iterator[Row]:
        with Rig() as rig:
            self.rig, self.bare = rig, rig.folder / "bare"
            self.bare.mkdir()
            install(rig, disk_size=f"{self.disk_gib}Gi", state="stopped")
            rig.data |= {"backup_repository": REPOSITORY, "backup_password": PASSWORD}
            self.disk = disks(rig)[0]
            count = self.data_mib // STRETCH_MIB
            self.stretches = [n * (self.disk_gib << 10) // count * MIB for n in range(count)]
            self._write(self.stretches, STRETCH_MIB * MIB)
            yield from self._snapshot_rows()
            if only_snapshots:
                return
            yield from self._backup_rows()
            yield from self._restore_rows()
            yield memory_row("  controller memory, in all of these", self.peak)

    def _snapshot_rows(self) -> Iterator[Row]:
        say(f"snapshots of {self.data_mib} MiB in a {self.disk_gib} GiB disk")
        copy, snapshots = self.bare / "copy", self.rig.hosts[0].path(f"{STORE}/snapshots")
        ours, copied, synced, start = Series(), Series(), Series(), Series()
        for _ in range(self.rounds):
            copied.values.append(self._shell('cp --sparse=always "$1" "$2"', self.disk, copy))
            synced.values.append(copied.values[-1] + self._shell('sync "$1"', copy))
            copy.unlink()
            start.values.append(self._guest("snapshot", "--as", "bench", "--dry").seconds)
            ours.values.append(self._guest("snapshot", "--as", "bench").seconds)
            shutil.rmtree(snapshots)
        yield Row(f"cp --sparse=always, of {self.data_mib >> 10} GiB of data", str(copied))
        yield Row("  and sync, as a snapshot does", str(synced))
        yield _compared("Snapshot", ours.median, copied.median)
        yield _compared("  beside cp and sync", ours.median, synced.median)
        yield Row("  of which start-up and checks (--dry)", str(start))

    def _backup_rows(self) -> Iterator[Row]:
        say("backups")
        self._shell("restic init")
        bare = self._shell('cd "$1" && restic backup disk.img', self.disk.parent)
        yield _compared("Backup", self._guest("backup").seconds, bare)
        before = self._stored()
        changed = self.data_mib * MIB // 100
        self._write(self.random.sample(self.stretches, CHANGED_PLACES), changed // CHANGED_PLACES)
        self._guest("backup")
        share = (self._stored() - before) / (self.data_mib * MIB)
        measure = f"  after a 1% change in {CHANGED_PLACES} places"
        yield Row(measure, f"stores {share:.1%} of the data", "at most 3%", share <= 0.03)

    def _restore_rows(self) -> Iterator[Row]:
        say("restores")
        script = 'restic restore latest --sparse --verify --target "$1"'
        if "--sparse" not in _output("restic", "restore", "--help"):
            # This restic's own restore would write out every zero.
            script = 'restic dump latest /disk.img | cp --sparse=always /dev/stdin "$1"'
        bare = self._shell(script, self.bare / "restored")
        digest, blocks = self._digest(), self.disk.stat().st_blocks
        self._write(self.stretches[:1], MIB)
        ours = self._guest("restore", "--confirm", "cad").seconds
        if self._digest() != digest:
            raise SystemExit("the restored disk differs from the one that was backed up")
        yield _compared("Restore", ours, bare)
        share = self.disk.stat().st_blocks / blocks
        # The filesystem's own blocks for a file vary a little.
        yield Row("  room that the disk takes", f"{share:.1%} of before", "no more", share < 1.001)
        version = re.search(r"[\d.]+", _output("restic", "version"))
        yield Row("  restic", version[0] if version else "unknown")

    def _guest(self, action: str, *options: str) -> Cost:
        command = "pyinfra-kubevirt", "guest", action, self.rig.inventory(), "cad", *options
        os.sync()
        cost = cost_of(partial(self.rig.start, *command))
        self.peak = max(self.peak, cost.megabytes)
        return cost

    def _shell(self, script: str, *arguments: Path) -> float:
        repository = {"RESTIC_REPOSITORY": str(self.bare / "restic"), "RESTIC_PASSWORD": PASSWORD}
        env = os.environ | repository | {"RESTIC_CACHE_DIR": str(self.bare / "cache")}
        began = time.monotonic()
        command = ["sh", "-ec", script, "sh", *map(str, arguments)]
        subprocess.run(command, env=env, check=True, stdout=subprocess.DEVNULL)
        return time.monotonic() - began

    def _write(self, offsets: list[int], size: int) -> None:
        with self.disk.open("r+b") as file:
            for offset in offsets:
                file.seek(offset)
                file.write(self.random.randbytes(size))
        os.sync()

    def _digest(self) -> str:
        """Of the stretches that hold data. The check of the room shows that the rest is holes."""
        digest = hashlib.sha256()
        with self.disk.open("rb") as file:
            for offset in self.stretches:
                file.seek(offset)
                digest.update(file.read(STRETCH_MIB * MIB))
        return digest.hexdigest()

    def _stored(self) -> int:
        files = self.rig.hosts[0].path(REPOSITORY).rglob("*")
        return sum(path.stat().st_size for path in files if path.is_file())


def copy_rows(rounds: int) -> Iterator[Row]:
    yield from Copies(rounds).rows()
    # cp takes less time over 2 GiB than the command takes to start, so a real disk's worth follows.
    yield from Copies(min(rounds, 3), data_gib=LARGE_GIB).rows(only_snapshots=True)


def _compared(measure: str, ours: float, bare: float) -> Row:
    result = f"{ours:.1f} s, which is {ours / bare:.2f} times the bare {bare:.1f} s"
    return Row(measure, result, f"at most {SLOWEST} times", ours <= SLOWEST * bare)


def _output(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout
