"""Checks of a machine that is a Kubernetes node. They find nothing before it becomes one."""

from collections.abc import Iterator
from datetime import timedelta

from pyinfra_kubevirt.findings import Finding, Severity
from pyinfra_kubevirt.host.state import ContainerdConfig, HostState
from pyinfra_kubevirt.settings import Settings

_NOTICE = timedelta(days=30)
_DEFAULT_INOTIFY_INSTANCES = 128
_RUN_KUBERNETES = "pyinfra inventory.py deploys/s02_kubernetes.py"
REPLACE_AUTHORITY = (
    "kubeadm does not renew a certificate authority. Replace it as in "
    "https://kubernetes.io/docs/tasks/tls/manual-rotation-of-ca-certificates/"
)


def certificates_are_valid(state: HostState, settings: Settings) -> Iterator[Finding]:
    if state.now is None:
        return
    remedy = "pyinfra inventory.py deploys/site.py\nGuests keep running meanwhile."
    ends = dict(state.node.certificates)
    # A kubelet that runs replaces its certificate by itself, so only a lapse is worth a word.
    for path in [path for path in ends if path.startswith("/var/lib/kubelet/")]:
        if (expiry := ends.pop(path)) <= state.now:
            problem = f"the kubelet's client certificate expired on {expiry:%Y-%m-%d}"
            yield Finding("kubelet-certificate-expired", problem, remedy)
    if not ends:
        return
    path, expiry = min(ends.items(), key=lambda item: item[1])
    if path.endswith("ca.crt"):
        remedy = REPLACE_AUTHORITY
    if expiry <= state.now:
        yield Finding("certificate-expired", f"{path} expired on {expiry:%Y-%m-%d}", remedy)
    elif expiry - state.now < _NOTICE:
        problem = f"{path} expires on {expiry:%Y-%m-%d}"
        yield Finding("certificate-expiring", problem, remedy, Severity.WARNING)


def swap_stays_off(state: HostState, settings: Settings) -> Iterator[Finding]:
    node = state.node
    # No cgroup driver means that the kubelet's configuration could not be read.
    if node.kubelet_cgroup_driver is None or node.kubelet_allows_swap:
        return
    remedy = f"{_RUN_KUBERNETES}\nOr take swap out of /etc/fstab, then: sudo swapoff -a"
    if node.active_swap:
        problem = f"swap is on ({', '.join(node.active_swap)}), so the kubelet refuses to start"
        yield Finding("swap-on", problem, remedy)
    elif node.fstab_swap:
        problem = f"/etc/fstab turns swap on at the next boot ({', '.join(node.fstab_swap)})"
        yield Finding("swap-returns", problem, remedy, Severity.WARNING)


def containerd_suits_the_cluster(state: HostState, settings: Settings) -> Iterator[Finding]:
    node = state.node
    if node.kubelet_cgroup_driver is None or node.containerd is None:
        return
    config = node.containerd
    if config.cgroup_driver is None:
        yield Finding(
            "cgroup-driver-unseen",
            f"containerd's default runtime {config.runtime} is not of runc's type, so its cgroup "
            "driver was not checked",
            f"See in that runtime's own configuration that it uses {node.kubelet_cgroup_driver} "
            "cgroups, as the kubelet does.",
            Severity.UNCHECKED,
        )
    elif config.cgroup_driver != node.kubelet_cgroup_driver:
        yield Finding(
            "cgroup-driver-mismatch",
            f"the kubelet is set to {node.kubelet_cgroup_driver} cgroups and containerd's default "
            f"runtime {config.runtime} to {config.cgroup_driver}, which makes pods restart again "
            "and again",
            _match_cgroup_drivers(config),
            Severity.WARNING,
        )
    if not config.sets_device_owner:
        yield Finding(
            "block-volumes-root-only",
            "containerd leaves block volumes owned by root, so CDI cannot import into one",
            f"{_RUN_KUBERNETES}\nOr set device_ownership_from_security_context = true in "
            "/etc/containerd/config.toml.",
            Severity.WARNING,
        )


def _match_cgroup_drivers(config: ContainerdConfig) -> str:
    if config.cgroup_driver == "systemd":
        return (
            "Set cgroupDriver: systemd in /var/lib/kubelet/config.yaml and in the ConfigMap "
            "kube-system/kubelet-config, then stop the guests and reboot."
        )
    edit = f"SystemdCgroup = true in the options of the runtime {config.runtime}"
    # Stage 02 edits no file but config.toml.
    if config.runtime_import:
        return f"Set {edit} in {config.runtime_import}, and restart containerd."
    return (
        f"{_RUN_KUBERNETES}\nOr set {edit} in /etc/containerd/config.toml, and restart containerd."
    )


def inotify_has_room(state: HostState, settings: Settings) -> Iterator[Finding]:
    instances = state.node.inotify_instances
    if state.node.has_kubelet and instances and instances <= _DEFAULT_INOTIFY_INSTANCES:
        yield Finding(
            "inotify-low",
            f"fs.inotify.max_user_instances is {instances}; virt-handler crashes when they run out",
            "echo fs.inotify.max_user_instances=8192 | sudo tee /etc/sysctl.d/90-inotify.conf "
            "&& sudo sysctl --system",
            Severity.WARNING,
        )
