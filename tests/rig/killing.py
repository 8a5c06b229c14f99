"""Kills a run after each of its changes in turn, until one run gets through."""

from tests.rig.expect import succeeded


def killed_at_each_change(start, finish_run):
    """`start` begins a run. Each dies inside the change after the one that it has finished.

    So every change is both cut short and, in the next run, followed by a kill. Returns the
    changes that were cut short.
    """
    cut_short = []
    while len(cut_short) < 80:
        run, seen = start(), []
        for line in run.stdout:
            seen.append(line)
            change = line.partition("] Will ")[2].strip()
            if change and change not in cut_short:
                run.kill()
                run.communicate()
                cut_short.append(change)
                break
        else:
            assert run.wait() == 0, "".join(seen)
            assert "Will " not in succeeded(finish_run())
            return cut_short
    raise AssertionError(f"it does not converge: {cut_short}")
