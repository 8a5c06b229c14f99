"""kubeadm's configuration, and what a host's files say about the cluster on it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from pyinfra_kubevirt.findings import Finding
from pyinfra_kubevirt.host.eviction import FOR_NEW_CLUSTERS
from pyinfra_kubevirt.host.paths import OUR_CA
from pyinfra_kubevirt.host.record import ClusterEntry
from pyinfra_kubevirt.objects import Object, dig, merged
from pyinfra_kubevirt.settings import Settings

ADMIN_CONF = "/etc/kubernetes/admin.conf"
KUBELET_CONF = "/etc/kubernetes/kubelet.conf"
CA = "/etc/kubernetes/pki/ca.crt"
CA_KEY = "/etc/kubernetes/pki/ca.key"
ETCD_DATA = "/var/lib/etcd/member"
MANIFESTS = tuple(
    f"/etc/kubernetes/manifests/{name}.yaml"
    for name in ("kube-apiserver", "kube-controller-manager", "kube-scheduler", "etcd")
)
TRACES = (ADMIN_CONF, KUBELET_CONF, CA_KEY, ETCD_DATA, *MANIFESTS)

CRI_SOCKET = "unix:///run/containerd/containerd.sock"
API = "kubeadm.k8s.io/v1beta4"
# Do not advise `kubeadm reset`: only the cluster knows which folder is which guest's disk or TPM
# state.
START_OVER = (
    "To start over on this host: if this library made that cluster, run deploys/reset.py with "
    "the settings that made it, which keeps the guests' disks for the next install. Another's "
    "cluster is for its owner to remove, once its volumes are backed up."
)


class Progress(Enum):
    ABSENT = auto()
    HALF_INITIALISED = auto()
    INITIALISED = auto()


@dataclass(frozen=True)
class ClusterFiles:
    present: frozenset[str] = frozenset()
    values: Mapping[str, str] = field(default_factory=dict)
    """The static pods' flags that identify the cluster, and `version`."""
    is_finalised: bool = False
    """Whether `kubeadm init` has finished its last phase before the add-ons."""
    networks: tuple[str, ...] = ()
    authorities: tuple[str, ...] = ()
    """The hash of each key in the cluster's CA file, as `kubeadm join` pins it."""
    made_by_our_init: tuple[str, ...] = ()
    """The key hashes of the CA that our `kubeadm init` made, until the record has them."""
    endpoint: str | None = None
    kubelet_name: str | None = None

    @property
    def progress(self) -> Progress:
        if not self.present:
            return Progress.ABSENT
        if self.is_finalised and {ADMIN_CONF, MANIFESTS[0]} <= self.present:
            return Progress.INITIALISED
        return Progress.HALF_INITIALISED

    def is_recorded_as_ours(self, entry: ClusterEntry | None) -> bool:
        """Tell whether this is the cluster that the record says we created or joined.

        A reset that was cut short leaves a cluster with no CA, which still counts as ours.
        """
        if entry is None or entry.origin == "found":
            return False
        ours = entry.authorities or self.made_by_our_init
        return not self.authorities or bool({*ours} & {*self.authorities})


def registration(settings: Settings, node_name: str) -> Object:
    node: Object = {
        "name": node_name,
        "criSocket": CRI_SOCKET,
        "taints": [],
    }
    if settings.node_address:
        node["kubeletExtraArgs"] = [{"name": "node-ip", "value": str(settings.node_address)}]
    return node


def documents(
    settings: Settings, node_name: str, *, sets_eviction: bool = True
) -> dict[str, Object]:
    """kubeadm's documents by kind, with the user's overrides merged in."""
    init: Object = {
        "apiVersion": API,
        "nodeRegistration": registration(settings, node_name),
        # Nothing uses the token that init insists on making.
        "bootstrapTokens": [{"ttl": "15m"}],
    }
    if settings.node_address:
        init["localAPIEndpoint"] = {"advertiseAddress": str(settings.node_address)}
    endpoint = settings.control_plane_endpoint
    ours: dict[str, Object] = {
        "InitConfiguration": init,
        "ClusterConfiguration": {
            "apiVersion": API,
            "kubernetesVersion": settings.kubernetes_version,
            "imageRepository": settings.kubernetes_image_repository,
            "networking": {
                "podSubnet": str(settings.pod_cidr),
                "serviceSubnet": str(settings.service_cidr),
            },
            **({"controlPlaneEndpoint": endpoint} if endpoint else {}),
        },
        "KubeletConfiguration": {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "cgroupDriver": "systemd",
            "serializeImagePulls": False,
            "maxParallelImagePulls": 5,
            **(FOR_NEW_CLUSTERS if sets_eviction else {}),
        },
        "KubeProxyConfiguration": {"apiVersion": "kubeproxy.config.k8s.io/v1alpha1"},
    }
    overrides = {str(kind): partial for kind, partial in settings.kubeadm_overrides.items()}
    return {kind: merged({"kind": kind, **ours[kind]}, overrides.get(kind, {})) for kind in ours}


def tolerates_swap(settings: Settings) -> bool:
    return dig(settings.kubeadm_overrides, "KubeletConfiguration", "failSwapOn") is False


def skipped_phases(settings: Settings) -> list[str]:
    listed = dig(settings.kubeadm_overrides, "InitConfiguration", "skipPhases", default=[])
    return [*settings.kubeadm_skip_phases, *map(str, listed)]


def phases_to_skip_on_resume(cluster: ClusterFiles, *, is_ours: bool) -> list[str]:
    """Return the phases to skip when resuming an interrupted `kubeadm init`.

    Preflight fails on what the first attempt left. Every other phase keeps what it finds sound.
    """
    if is_ours or not cluster.present >= set(MANIFESTS):
        return ["preflight"]
    # These two would replace somebody's static pods with ours.
    return ["preflight", "etcd", "control-plane"]


def keeping_its_ca(init: str) -> str:
    """Wrap the command `init` so that the host copies the CA that it makes, as soon as it has one.

    That tells our cluster from a later one, even if the controller or the host dies meanwhile.
    """
    return (
        f"{init} & init=$!\n"
        f"until [ -s {CA} ] || ! kill -0 $init 2>/dev/null; do sleep 0.2; done\n"
        f"if [ -s {CA} ]; then cp {CA} {OUR_CA} && sync {OUR_CA} || true; fi\n"
        "wait $init"
    )


def conflicts(cluster: ClusterFiles, wanted: Mapping[str, Object]) -> Iterator[Finding]:
    """Why the cluster on the host is not the one that the settings describe."""
    if cluster.present and not cluster.present & {CA_KEY, MANIFESTS[0]}:
        yield Finding(
            "cluster-different",
            f"the host has {', '.join(sorted(cluster.present))} but no control plane: "
            "it is a node of another cluster, or holds the remains of one",
            START_OVER,
        )
        return
    init, config = wanted["InitConfiguration"], wanted["ClusterConfiguration"]
    yield from version_conflicts(cluster.values.get("version"), config["kubernetesVersion"])
    for setting, flag, value in (
        ("pod_cidr", "cluster-cidr", dig(config, "networking", "podSubnet")),
        ("service_cidr", "service-cluster-ip-range", dig(config, "networking", "serviceSubnet")),
        ("node_name", "name", dig(init, "nodeRegistration", "name")),
        ("node_address", "advertise-address", dig(init, "localAPIEndpoint", "advertiseAddress")),
    ):
        found = cluster.values.get(flag)
        if value and found and found != value:
            yield Finding(
                "cluster-different",
                f"the cluster on this host has {setting} {found}, and the settings ask for {value}",
                f"Set {setting} to {found} to keep it. {START_OVER}",
            )
    if cluster.present and cluster.networks and not any("calico" in n for n in cluster.networks):
        yield Finding(
            "cluster-different",
            f"the cluster on this host has another pod network: {', '.join(cluster.networks)}",
            f"Leave out stage 02, which would add Calico, and run the later stages. {START_OVER}",
        )


def endpoint_conflicts(cluster: ClusterFiles, settings: Settings) -> Iterator[Finding]:
    wanted, found = settings.control_plane_endpoint, (cluster.endpoint or "").rpartition(":")[0]
    if wanted and found and found != wanted:
        yield Finding(
            "endpoint-differs",
            f"the cluster was made with the endpoint {found}, and control_plane_endpoint asks for "
            f"{wanted}; kubeadm cannot change it afterwards",
            f"Leave control_plane_endpoint as it was when the cluster was made. {START_OVER}",
            is_waivable=False,
        )


def endpoint_faults(
    name: str, found: Sequence[str], control_plane: Sequence[str], *, is_worker: bool
) -> Iterator[Finding]:
    """Yield a finding unless one of the addresses `found` for the name is the control plane's."""
    if not any(not is_worker if ip.startswith("127.") else ip in control_plane for ip in found):
        leads = f"resolves to {', '.join(found)}" if found else "does not resolve"
        yield Finding(
            "endpoint-elsewhere",
            f"on this host, the control_plane_endpoint {name} {leads}, and the control plane "
            f"has {', '.join(control_plane)}",
            "Point the name at the control plane, in DNS or in each host's /etc/hosts. If a load "
            "balancer is in between, add endpoint-elsewhere to waived_findings.",
        )


def name_conflicts(files: ClusterFiles, node: str) -> Iterator[Finding]:
    """Yield a finding if the cluster knows the host under another node name.

    Under a new name, the cluster would show none of the host's guests and disks.
    """
    if (known_as := files.kubelet_name) not in (None, node):
        yield Finding(
            "cluster-different",
            f"the cluster knows this host as {known_as}, and the settings say {node}",
            f"Set node_name to {known_as}: its disks are tied to that name.",
            is_waivable=False,
        )


def version_conflicts(
    running: str | None, wanted: str, who: str = "the cluster"
) -> Iterator[Finding]:
    if running and running != wanted:
        yield Finding(
            "kubernetes-version-differs",
            f"{who} runs Kubernetes {running}, and the settings ask for {wanted}",
            f"To upgrade, run deploys/upgrade.py. Otherwise set kubernetes_version to {running}, "
            "or leave it unset.",
            is_waivable=False,
        )
