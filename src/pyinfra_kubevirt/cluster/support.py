"""When upstream stops fixing each minor of Kubernetes."""

import re
from collections.abc import Iterable, Iterator
from datetime import date, timedelta

from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.objects import Object, dig

# From data/releases in kubernetes/website.
END_OF_SUPPORT = {
    32: date(2026, 2, 28),
    33: date(2026, 6, 28),
    34: date(2026, 10, 27),
    35: date(2027, 2, 28),
    36: date(2027, 6, 28),
    37: date(2027, 10, 28),
}
_NOTICE = timedelta(days=90)
_REMEDY = "Raise kubernetes_version by one minor, and run deploys/upgrade.py; see docs/versions.md."


def support_lasts(nodes: Iterable[Object], today: date) -> Iterator[Finding]:
    """Warn if the oldest Kubernetes among the nodes is near the end of its support, or past it."""
    versions = (dig(node, "status", "nodeInfo", "kubeletVersion", default="") for node in nodes)
    minors = [int(found[1]) for each in versions if (found := re.match(r"v1\.(\d+)\.", each))]
    if not minors or (minor := min(minors)) > max(END_OF_SUPPORT):
        return
    end = END_OF_SUPPORT.get(minor)
    if end is None or end < today:
        when = f" on {end}" if end else ""
        problem = f"security fixes for Kubernetes 1.{minor} ended{when}"
        yield Finding("support-ending", problem, _REMEDY, Severity.WARNING)
    elif end - today <= _NOTICE:
        problem = f"security fixes for Kubernetes 1.{minor} end on {end}"
        yield Finding("support-ending", problem, _REMEDY, Severity.WARNING)
