"""`python tests/rig/dying.py N ARGUMENTS`: the real command, killed right after its Nth step.

A step is a command that may change the host, or a write to the API. They are counted from the
first announced change on.
"""

# First, for gevent.
import pyinfra_kubevirt.cli.inventory  # noqa: F401

# isort: split
import os
import signal
import sys
import traceback
from itertools import count

from pyinfra_kubevirt.cli import main
from pyinfra_kubevirt.kube.client import Client
from pyinfra_kubevirt.remote.shell import Shell
from pyinfra_kubevirt.runtime import Session


def after(owner, method, act):
    real = getattr(owner, method)

    def wrapped(self, *arguments, **options):
        result = real(self, *arguments, **options)
        act(*arguments, **options)
        return result

    setattr(owner, method, wrapped)


def is_reading():
    return any(
        frame.f_code is Shell.read.__code__ for frame, _ in traceback.walk_stack(sys._getframe())
    )


def die_at(last):
    steps, changes = count(1), []

    def step(description):
        if changes and next(steps) == last:
            print(f"killed after: {description}", file=sys.stderr, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    after(Session, "report_change", lambda *change: changes.append(change))
    after(Shell, "attempt", lambda script, **_: is_reading() or step(script[-200:]))
    after(Client, "_send", lambda verb, path, *_, **__: verb == "GET" or step(f"{verb} {path}"))


if __name__ == "__main__":
    die_at(int(sys.argv.pop(1)))
    main()
