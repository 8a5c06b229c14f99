"""The Kubernetes repository, and reading what apt says."""

import re
from collections.abc import Mapping

from pyinfra_kubevirt.cluster.node import Package
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.settings import Settings

PREREQUISITES = ("ca-certificates", "curl")
KUBERNETES = ("kubeadm", "kubelet", "kubectl")


def repository_url(settings: Settings) -> str:
    minor = ".".join(settings.kubernetes_version.split(".")[:2])
    url = settings.kubernetes_apt_url or f"https://pkgs.k8s.io/core:/stable:/{minor}/deb"
    return f"{url.rstrip('/')}/"


def is_release(package_version: str, release: str) -> bool:
    return release_of(package_version) == release


def release_of(package_version: str) -> str:
    """Return the release in a package: 1.35.0~rc.1-1.1 holds v1.35.0-rc.1."""
    upstream = package_version.rpartition("-")[0] or package_version
    return f"v{upstream.split(':')[-1].replace('~', '-')}"


def at_release(installed: Mapping[str, Package], release: str) -> dict[str, Package]:
    """Those of Kubernetes' packages that are fully installed at this release."""
    return {
        name: package
        for name in KUBERNETES
        if (package := installed.get(name))
        and package.is_configured
        and is_release(package.version, release)
    }


def resolve(madison: str, release: str) -> dict[str, str]:
    """Return each package's newest revision of a release. `apt-cache madison` lists it first."""
    rows = re.findall(r"^\s*(\S+) \|\s*(\S+) \|", madison, re.MULTILINE)
    chosen = {}
    for name in KUBERNETES:
        offered = [version for package, version in rows if package == name]
        matching = [version for version in offered if is_release(version, release)]
        if not matching:
            raise Refusal.of(
                "version-unavailable",
                f"apt has no {name} {release}; it offers {', '.join(offered[:12]) or 'none'}",
                "Set kubernetes_version to one of those, or correct kubernetes_apt_url.",
            )
        chosen[name] = matching[0]
    return chosen


def to_be_installed(simulation: str) -> dict[str, str | None]:
    """From `apt-get --simulate`: each package, with the version that it replaces."""
    rows = re.findall(r"^Inst (\S+) (?:\[(\S+)\] )?\(", simulation, re.MULTILINE)
    return {name: before or None for name, before in rows}


def to_be_removed(simulation: str) -> list[str]:
    return re.findall(r"^(?:Purg|Remv) (\S+)", simulation, re.MULTILINE)


def lock_holder(output: str) -> str | None:
    """The line in which apt or dpkg says that another process has its lock."""
    busy = re.search(r".*(Could not get lock|locked by another process).*", output)
    return busy[0].strip() if busy else None
