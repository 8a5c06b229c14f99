"""How a worker joins: kubeadm's configuration, its token, and what rules a join out."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from secrets import choice
from string import ascii_lowercase, digits
from typing import Self

from pyinfra_kubevirt.cluster import kubeadm
from pyinfra_kubevirt.cluster.kubeadm import ClusterFiles
from pyinfra_kubevirt.findings import Finding
from pyinfra_kubevirt.objects import Object, Ref, dig, merged
from pyinfra_kubevirt.objects.labels import MANAGED
from pyinfra_kubevirt.settings import Settings

BOOTSTRAP_CONF = "/etc/kubernetes/bootstrap-kubelet.conf"
LIFETIME = timedelta(minutes=15)
# kubeadm's preflight checks that fail on what an earlier attempt of ours left behind.
LEFTOVERS = (
    "FileAvailable--etc-kubernetes-kubelet.conf",
    "FileAvailable--etc-kubernetes-bootstrap-kubelet.conf",
    "FileAvailable--etc-kubernetes-pki-ca.crt",
    "Port-10250",
)
_FOR_NODE = "pyinfra-kubevirt/for-node"


@dataclass(frozen=True)
class Token:
    id: str
    secret: str = field(repr=False)

    @classmethod
    def random(cls) -> Self:
        text = "".join(choice(ascii_lowercase + digits) for _ in range(22))
        return cls(text[:6], text[6:])

    @property
    def ref(self) -> Ref:
        return Ref("v1", "Secret", f"bootstrap-token-{self.id}", "kube-system")

    def as_secret(self, node: str, now: datetime) -> Object:
        """Return the token's Secret. `now` is the control plane's time, whose clock expires it."""
        return self.ref.stub(
            metadata={"labels": MANAGED, "annotations": {_FOR_NODE: node}},
            type="bootstrap.kubernetes.io/token",
            stringData={
                "token-id": self.id,
                "token-secret": self.secret,
                "expiration": (now + LIFETIME).astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
                "usage-bootstrap-authentication": "true",
                "usage-bootstrap-signing": "true",
                "auth-extra-groups": "system:bootstrappers:kubeadm:default-node-token",
            },
        )


def is_token_for(secret: Object, node: str) -> bool:
    return bool(dig(secret, "metadata", "annotations", _FOR_NODE) == node)


def configuration(settings: Settings, node: str, cluster: ClusterFiles, token: Token) -> Object:
    ours = {
        "apiVersion": kubeadm.API,
        "kind": "JoinConfiguration",
        "nodeRegistration": kubeadm.registration(settings, node),
    }
    pinned = {
        "apiServerEndpoint": cluster.endpoint,
        "token": f"{token.id}.{token.secret}",
        "caCertHashes": list(cluster.authorities),
        "unsafeSkipCAVerification": False,
    }
    overridden = merged(ours, settings.kubeadm_overrides.get("JoinConfiguration", {}))
    return merged(overridden, {"discovery": {"bootstrapToken": pinned}})


def has_joined(worker: ClusterFiles) -> bool:
    """Return whether the kubelet has its own credentials. Its node may not be registered yet."""
    return kubeadm.KUBELET_CONF in worker.present


def conflicts(
    worker: ClusterFiles, cluster: ClusterFiles, settings: Settings, node: str
) -> Iterator[Finding]:
    """Yield the reasons why the host cannot join as `node`, judging by files.

    `worker` describes the host's files, and `cluster` the control plane's.
    """
    is_stranger = not set(worker.authorities) & set(cluster.authorities)
    if own := worker.present - {kubeadm.KUBELET_CONF}:
        yield Finding(
            "cluster-different",
            f"the host is listed as a worker, but has a control plane: {', '.join(sorted(own))}",
            f"Take it out of the group workers. {kubeadm.START_OVER}",
            is_waivable=False,
        )
    elif is_stranger and (worker.authorities or has_joined(worker)):
        yield Finding(
            "cluster-different",
            f"the host is a node of another cluster: its {kubeadm.CA} is not the control plane's",
            f"Take it out of this inventory. {kubeadm.START_OVER}",
            is_waivable=False,
        )
    else:
        yield from kubeadm.name_conflicts(worker, node)
    yield from kubeadm.version_conflicts(cluster.values.get("version"), settings.kubernetes_version)


def node_conflicts(
    worker: ClusterFiles, live: Object | None, settings: Settings
) -> Iterator[Finding]:
    """Yield the reasons why the host cannot join, judging by the Node that already has its name."""
    if live is None:
        return
    name = live["metadata"]["name"]
    if not has_joined(worker):
        yield Finding(
            "node-name-taken",
            f"the cluster already has a node named {name}, and this host has not joined it",
            "Give this host another node_name. If that node is gone for good, or was this host "
            f"before a reinstall: kubectl delete node {name}",
            is_waivable=False,
        )
    else:
        running = dig(live, "status", "nodeInfo", "kubeletVersion", default="").partition("+")[0]
        remedy = "Run deploys/upgrade.py, with kubernetes_version unset or as on the control plane."
        for each in kubeadm.version_conflicts(running, settings.kubernetes_version, "this node"):
            yield replace(each, remedy=remedy)
