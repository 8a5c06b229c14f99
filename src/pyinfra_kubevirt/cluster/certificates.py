"""When the cluster's certificates are due, and what kubeadm needs to issue new ones."""

import re
from base64 import b64decode
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta

import yaml

from pyinfra_kubevirt.cluster import kubeadm
from pyinfra_kubevirt.findings import Finding
from pyinfra_kubevirt.objects import Object, dig
from pyinfra_kubevirt.settings import Settings

FOLDER = "/etc/kubernetes"
AUTHORITIES = ("pki/ca.crt", "pki/front-proxy-ca.crt", "pki/etcd/ca.crt")
AUTHORITY_KEYS = tuple(name.replace(".crt", ".key") for name in AUTHORITIES)
# What `kubeadm certs renew all` renews.
LEAVES = (
    "pki/apiserver.crt",
    "pki/apiserver-etcd-client.crt",
    "pki/apiserver-kubelet-client.crt",
    "pki/front-proxy-client.crt",
    "pki/etcd/server.crt",
    "pki/etcd/peer.crt",
    "pki/etcd/healthcheck-client.crt",
    "admin.conf",
    "super-admin.conf",
    "controller-manager.conf",
    "scheduler.conf",
)
# Each container of the control plane, and a file that it reads as it starts.
READERS = {
    "etcd": "pki/etcd/server.crt",
    "kube-apiserver": "pki/apiserver.crt",
    "kube-controller-manager": "controller-manager.conf",
    "kube-scheduler": "scheduler.conf",
}
KUBELET_CERTIFICATE = "/var/lib/kubelet/pki/kubelet-client-current.pem"

_NOTICE = timedelta(days=90)
# kubeadm dates a certificate back by this much.
_TOLERANCE = timedelta(minutes=5)
_SECONDS = {"h": 3600, "m": 60, "s": 1}


@dataclass(frozen=True)
class Container:
    id: str
    name: str
    started_at: datetime


@dataclass(frozen=True)
class Certificates:
    """A node's certificates. Paths start at `FOLDER`, and times are by the host's clock."""

    now: datetime | None = None
    ends: Mapping[str, datetime] = field(default_factory=dict)
    written: Mapping[str, datetime] = field(default_factory=dict)
    kubelet_ends: datetime | None = None
    containers: tuple[Container, ...] = ()

    @property
    def can_sign(self) -> bool:
        """Whether each authority's key is on the host. With an external CA it is not."""
        pairs = zip(AUTHORITIES, AUTHORITY_KEYS, strict=True)
        return bool(self.ends) and all(key in self.written for ca, key in pairs if ca in self.ends)

    @property
    def kubelet_has_lapsed(self) -> bool:
        return bool(self.now and self.kubelet_ends and self.kubelet_ends <= self.now)

    def first_end(self, names: tuple[str, ...], within: timedelta = timedelta()) -> datetime | None:
        """Return the earliest end among these certificates, if it is past or comes `within`."""
        first = min((self.ends[name] for name in names if name in self.ends), default=None)
        return first if first and self.now and first <= self.now + within else None

    @property
    def outdated_containers(self) -> list[Container]:
        """The containers that started before their certificate was last written."""
        # A file from the future shows that the clock was set back. No restart would settle that.
        return [
            each
            for each in self.containers
            if (written := self.written.get(READERS[each.name]))
            and self.now
            and each.started_at < written <= self.now
        ]


def notice(settings: Settings) -> timedelta:
    """Return how long before their end certificates are renewed.

    A lifetime that the user has shortened gets its last quarter, or every run would renew.
    """
    period = dig(settings.kubeadm_overrides, "ClusterConfiguration", "certificateValidityPeriod")
    parts = re.findall(r"(\d+(?:\.\d+)?)([hms])", str(period or ""))
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    return timedelta(seconds=min(_NOTICE.total_seconds(), seconds / 4)) if seconds else _NOTICE


def clock_faults(seen: Certificates, controller_time: datetime) -> Iterator[Finding]:
    """Yield a finding if a certificate that the host signs now would not be valid yet."""
    if seen.now and seen.now > controller_time + _TOLERANCE:
        yield Finding(
            "clock-ahead",
            f"certificates look due, but the host's clock says {seen.now:%Y-%m-%d %H:%M} UTC and "
            f"the controller's {controller_time:%Y-%m-%d %H:%M}, so none was renewed",
            "Correct the clock that is wrong; see `timedatectl`. Then run again.",
        )


def signing_documents(settings: Settings, version: str) -> list[Object]:
    """Return a configuration with which kubeadm signs, and asks neither the API nor the internet.

    The one that made the cluster will not do, since kubeadm refuses its version after upgrades.
    """
    given = settings.kubeadm_overrides.get("ClusterConfiguration", {})
    kept = ("encryptionAlgorithm", "certificateValidityPeriod")
    return [
        {
            "apiVersion": kubeadm.API,
            "kind": "InitConfiguration",
            # Neither is used or signed. Left out, they would be looked for on the host.
            "localAPIEndpoint": {"advertiseAddress": "192.0.2.1"},
            "nodeRegistration": {"name": "signer", "criSocket": kubeadm.CRI_SOCKET},
        },
        {
            "apiVersion": kubeadm.API,
            "kind": "ClusterConfiguration",
            "kubernetesVersion": version,
            **{key: given[key] for key in kept if key in given},
        },
    ]


def client_pair(kubeconfig: str) -> bytes | None:
    """Return a kubeconfig's certificate and key as the kubelet stores them, if it has both."""
    try:
        user = yaml.safe_load(kubeconfig)["users"][0]["user"]
        parts = [b64decode(user[f"client-{each}-data"]) for each in ("certificate", "key")]
    except (yaml.YAMLError, LookupError, TypeError, ValueError):
        return None
    return b"".join(parts) if all(parts) else None
