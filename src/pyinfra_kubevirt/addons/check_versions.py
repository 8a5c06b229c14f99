"""Which changes of version upstream supports, and which versions go together."""

import re
from collections.abc import Iterator

from pyinfra_kubevirt.findings import Finding

# The minors of Kubernetes that each minor of an add-on supports, from its own table.
_KUBERNETES = {
    ("kubevirt", 1, 6): (31, 33),
    ("kubevirt", 1, 7): (32, 34),
    ("kubevirt", 1, 8): (33, 35),
    ("kubevirt", 1, 9): (34, 36),
    ("metrics-server", 0, 7): (27, None),
    ("metrics-server", 0, 8): (31, None),
    ("metrics-server", 0, 9): (34, None),
}


def numbers(version: str) -> tuple[int, ...]:
    """Return a version's three numbers, or an empty tuple for a tag that is not a version."""
    match = re.match(r"v?(\d+)\.(\d+)\.(\d+)", version)
    return tuple(map(int, match.groups())) if match else ()


def change_is_supported(component: str, running: str, wanted: str) -> Iterator[Finding]:
    old, new, key = numbers(running), numbers(wanted), setting_of(component)
    if old and new < old:
        yield Finding(
            "version-downgrade",
            f"{component} runs {running}, and cannot go back to {wanted}",
            f"Set {key} to {running}.",
        )
    elif old and new[:2] > (old[0], old[1] + 1):
        yield Finding(
            "version-skipped",
            f"{component} runs {running}, and goes up one minor at a time, so not to {wanted}",
            f"Set {key} to the latest v{old[0]}.{old[1] + 1} and run, then go on from there.",
        )


def suits_kubernetes(component: str, wanted: str, kubernetes: str) -> Iterator[Finding]:
    major, minor, _ = numbers(wanted)
    first, last = _KUBERNETES.get((component, major, minor), (0, None))
    if (running := numbers(kubernetes)) and not first <= running[1] <= (last or running[1]):
        span = f"1.{first} to 1.{last}" if last else f"1.{first} and later"
        yield Finding(
            "version-incompatible",
            f"{component} {wanted} supports Kubernetes {span}, not {kubernetes}",
            f"Choose a {setting_of(component)} and a kubernetes_version that go together.",
        )


def is_listed(component: str, version: str) -> bool:
    return (component, *numbers(version)[:2]) in _KUBERNETES


def is_outgrown(component: str, version: str, kubernetes_minor: int) -> bool:
    """Whether the add-on's support is known to end before this minor of Kubernetes."""
    major, minor, _ = numbers(version)
    _, last = _KUBERNETES.get((component, major, minor), (0, None))
    return last is not None and last < kubernetes_minor


def setting_of(component: str) -> str:
    return f"{component.replace('-', '_')}_version"
