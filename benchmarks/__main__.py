"""Prints the table, and then one line of JSON for loopback."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks import growth
from benchmarks.copies import copy_rows
from benchmarks.rerun import Rerun, listing_rows
from benchmarks.timing import Row


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="runs behind each median")
    parser.add_argument("--one-host", action="store_true", help="leave out the slow rows")
    parser.add_argument("--copies", action="store_true", help="only snapshots and backups")
    options = parser.parse_args()
    if options.copies:
        show(list(copy_rows(options.rounds)))
        return
    rerun = Rerun(options.rounds)
    rows = list(rerun.rows())
    with tempfile.TemporaryDirectory() as folder:
        rows += listing_rows(Path(folder), options.rounds)
    if not options.one_host:
        rows += [*growth.host_rows(options.rounds), *growth.memory_rows()]
        rows += copy_rows(options.rounds)
    show(rows)
    print(json.dumps(rerun.summary))


def show(rows: list[Row]) -> None:
    print(f"{'Measure':<46}{'Result (median, range)':<52}Target")
    for row in rows:
        verdict = {True: ": holds", False: ": MISSED", None: ""}[row.holds]
        print(f"{row.measure:<46}{row.result:<52}{row.target}{verdict}".rstrip())


if __name__ == "__main__":
    main()
