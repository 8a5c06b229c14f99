"""Whether Kubernetes can go to a version in one step, and if not, the steps that lead there."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from pyinfra_kubevirt.addons.check_versions import (
    is_listed,
    is_outgrown,
    numbers,
    setting_of,
    suits_kubernetes,
)
from pyinfra_kubevirt.findings import Finding, Severity


def obstacles(running: str, wanted: str, addons: Mapping[str, str]) -> Iterator[Finding]:
    """Yield the reasons why the cluster cannot go from `running` to `wanted` now.

    `addons` holds the installed version of each add-on, by component.
    """
    old, new = numbers(running), numbers(wanted)
    if new < old:
        yield Finding(
            "version-downgrade",
            f"the cluster runs Kubernetes {running}, and cannot go back to {wanted}",
            f"Set kubernetes_version to {running}.",
            is_waivable=False,
        )
    elif new[0] != old[0]:
        problem = f"the cluster runs Kubernetes {running}, and no upgrade leads to {wanted}"
        yield Finding("version-skipped", problem, "Correct kubernetes_version.", is_waivable=False)
    elif new[1] > old[1] + 1:
        yield Finding(
            "version-skipped",
            f"the cluster runs Kubernetes {running}, and goes up one minor at a time, "
            f"so not to {wanted}",
            _as_remedy(order(running, wanted, addons)),
            is_waivable=False,
        )
    elif new[1] > old[1]:
        for component, version in addons.items():
            if is_outgrown(component, version, new[1]):
                for fault in suits_kubernetes(component, version, wanted):
                    yield replace(fault, remedy=_as_remedy(order(running, wanted, addons)))
        if (kubevirt := addons.get("kubevirt")) and not is_listed("kubevirt", kubevirt):
            yield Finding(
                "version-unchecked",
                f"this release does not know which Kubernetes KubeVirt {kubevirt} supports",
                f"See that KubeVirt's release notes name Kubernetes 1.{new[1]}.",
                Severity.WARNING,
            )


def order(running: str, wanted: str, addons: Mapping[str, str]) -> list[str]:
    """Return the steps from `running` to `wanted`. An add-on goes up only when it has to."""
    steps, versions = [], dict(addons)
    first, last = numbers(running)[1] + 1, numbers(wanted)[1]
    for minor in range(first, last + 1):
        for component in versions:
            while is_outgrown(component, versions[component], minor):
                major, before, _ = numbers(versions[component])
                newer = f"v{major}.{before + 1}"
                versions[component] = f"{newer}.0"
                steps.append(
                    f"Set {setting_of(component)} to the latest {newer}, keep kubernetes_version "
                    f"at {running if minor == first else f'v1.{minor - 1}'}, "
                    "and run deploys/site.py."
                )
                if not is_listed(component, versions[component]):
                    steps[-1] += f" First see that its release notes name Kubernetes 1.{minor}."
        version = wanted if minor == last else f"the latest v1.{minor}"
        steps.append(f"Set kubernetes_version to {version}, and run deploys/upgrade.py.")
    return steps


def _as_remedy(steps: list[str]) -> str:
    return "\n".join(["Go in this order:", *(f"{n}. {each}" for n, each in enumerate(steps, 1))])
