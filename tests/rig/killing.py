"""Kills a run after each of its changes in turn, until one run gets through."""

from tests.rig.expect import succeeded


def killed_at_each_change(start, finish_run):
    """`start` begins a run. Each dies as it begins a change that no earlier run had reached.

    So the next run makes that change, and dies before the one after. Returns those changes.
    """
    cut_short = []
    while len(cut_short) < 80:
        run, seen, operation = start(), [], ""
        for line in run.stdout:
            seen.append(line)
            operation = line.partition("Starting operation: ")[2].strip() or operation
            change = line.partition("] Will ")[2].strip()
            if change and (operation, change) not in cut_short:
                run.kill()
                run.communicate()
                cut_short.append((operation, change))
                break
        else:
            assert run.wait() == 0, "".join(seen)
            assert "Will " not in succeeded(finish_run())
            return cut_short
    raise AssertionError(f"it does not converge: {cut_short}")
