"""What stage 02 sees of a host, and the kernel settings that the kubelet needs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from pyinfra_kubevirt.cluster.certificates import Certificates
from pyinfra_kubevirt.cluster.kubeadm import ClusterFiles

MODULES = ("overlay", "br_netfilter")
# Minimum values. virt-handler runs out of inotify instances at the default of 128.
SYSCTLS = {
    "net.ipv4.ip_forward": 1,
    "net.bridge.bridge-nf-call-iptables": 1,
    "fs.inotify.max_user_instances": 8192,
    "fs.inotify.max_user_watches": 1048576,
}
SWAP_MARK = "# off for the kubelet (pyinfra-kubevirt): "
_SWAP_LINE = re.compile(r"^[ \t]*[^#\s]\S*[ \t]+\S+[ \t]+swap(?:[ \t].*)?$", re.MULTILINE)


@dataclass(frozen=True)
class Package:
    version: str
    is_held: bool = False
    is_configured: bool = True


@dataclass(frozen=True)
class Service:
    is_enabled: bool = False
    is_active: bool = False


@dataclass(frozen=True)
class Containerd:
    is_installed: bool = False
    started_at: float | None = None
    configured_at: float | None = None
    other_users: tuple[str, ...] = ()

    @property
    def runs_its_configuration(self) -> bool:
        return self.started_at is not None and self.started_at >= (self.configured_at or 0)


@dataclass(frozen=True)
class NodeState:
    swaps: tuple[str, ...] = ()
    modules: frozenset[str] = frozenset()
    sysctls: Mapping[str, int] = field(default_factory=dict)
    packages: Mapping[str, Package] = field(default_factory=dict)
    dpkg_was_interrupted: bool = False
    apt_sources: tuple[str, ...] = ()
    """Files that list the Kubernetes repository."""
    served_key: bytes | None = None
    services: Mapping[str, Service] = field(default_factory=dict)
    containerd: Containerd = field(default_factory=Containerd)
    lacks_private_ca: bool = False
    """Whether the private CA's file is on the host, but the host does not trust it yet."""
    has_kubeadm: bool = False
    cluster: ClusterFiles = field(default_factory=ClusterFiles)
    certificates: Certificates = field(default_factory=Certificates)
    home: str | None = None
    digests: Mapping[str, str] = field(default_factory=dict)
    """The sha256 of admin.conf and of the login user's kubeconfigs, by path."""

    def service(self, name: str) -> Service:
        return self.services.get(name, Service())


def sysctls(running: Mapping[str, int]) -> dict[str, int]:
    """Return the sysctls to set: our minimums, or the host's values where those are higher."""
    return {key: max(least, running.get(key, 0)) for key, least in SYSCTLS.items()}


def swap_lines(fstab: str) -> list[str]:
    return _SWAP_LINE.findall(fstab)


def without_swap(fstab: str) -> str:
    return _SWAP_LINE.sub(lambda line: SWAP_MARK + line[0], fstab)
