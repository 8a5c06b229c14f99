"""Every fixed path that we write on a host."""

STATE = "/var/lib/pyinfra-kubevirt"
RECORD = f"{STATE}/record.json"
ORIGINALS = f"{STATE}/originals"
LAST_OUTPUT = f"{STATE}/last-command.log"
KUBEADM_CONFIG = f"{STATE}/kubeadm.yaml"
# A copy of the CA's certificate, which the host makes as soon as our `kubeadm init` has one.
OUR_CA = f"{STATE}/cluster-ca.crt"
KEPT_DISKS = f"{STATE}/kept-disks.json"
KNOWN_REPOSITORIES = f"{STATE}/backup-repositories"
RESTORE_RECORD = f"{STATE}/restore.json"

UDEV_RULE = "/etc/udev/rules.d/10-pyinfra-kubevirt-vfio.rules"
# Read in order of name, so this comes after NVIDIA's 71-nvidia.rules.
NVIDIA_GUARD = "/etc/udev/rules.d/99-pyinfra-kubevirt-nvidia.rules"
INITRAMFS_HOOK = "/etc/initramfs-tools/hooks/pyinfra-kubevirt"
# dracut has no folder for modules under /etc.
DRACUT_MODULE = "/usr/lib/dracut/modules.d/90pyinfra-kubevirt/module-setup.sh"
BINDING = (UDEV_RULE, INITRAMFS_HOOK, DRACUT_MODULE)
# Inside the initramfs: holds one empty file, named by the digest of the rule and the hook.
INITRAMFS_WITNESS = "conf/pyinfra-kubevirt"
# Read in order of name, so this comes after a cloud image's 50-cloudimg-settings.cfg.
GRUB_DROP_IN = "/etc/default/grub.d/zz-pyinfra-kubevirt.cfg"
GRUB_CONFIG = "/boot/grub/grub.cfg"

FSTAB = "/etc/fstab"
SWAP_DROP_IN = "/etc/systemd/system/swap.d/pyinfra-kubevirt.conf"
KUBELET_DROP_IN = "/etc/systemd/system/kubelet.service.d/20-pyinfra-kubevirt.conf"
MODULES = "/etc/modules-load.d/pyinfra-kubevirt.conf"
SYSCTLS = "/etc/sysctl.d/zz-pyinfra-kubevirt.conf"
# The names in Kubernetes' own instructions: apt rejects a repository listed twice with two keys.
APT_SOURCE = "/etc/apt/sources.list.d/kubernetes.list"
APT_KEYRING = "/etc/apt/keyrings/kubernetes-apt-keyring.gpg"
CONTAINERD_CONFIG = "/etc/containerd/config.toml"
REGISTRY_HOSTS = "/etc/containerd/certs.d"
REGISTRY_MIRROR = f"{REGISTRY_HOSTS}/_default/hosts.toml"
CONTAINERD_PROXY = "/etc/systemd/system/containerd.service.d/pyinfra-kubevirt.conf"
PRIVATE_CA = "/usr/local/share/ca-certificates/pyinfra-kubevirt.crt"
TRUSTED_CAS = "/etc/ssl/certs/ca-certificates.crt"
READ_BY_CONTAINERD = (CONTAINERD_CONFIG, CONTAINERD_PROXY, PRIVATE_CA)
VIRTCTL = "/usr/local/bin/virtctl"
LOCAL_PATH = "/opt/local-path-provisioner"

KUBELET_POLICY_FOLDER = "/etc/pyinfra-kubevirt/kubelet.d"
KUBELET_POLICY = f"{KUBELET_POLICY_FOLDER}/dedicated-cpus.conf"
KUBELET_POLICY_DROP_IN = "/etc/systemd/system/kubelet.service.d/30-pyinfra-kubevirt-cpus.conf"
CPUS_AND_PAGES = "/etc/tmpfiles.d/pyinfra-kubevirt.conf"

SHUTDOWN_UNIT = "pyinfra-kubevirt-shutdown"
SHUTDOWN_SERVICE = f"/etc/systemd/system/{SHUTDOWN_UNIT}.service"
SHUTDOWN_SCRIPT = f"/usr/local/sbin/{SHUTDOWN_UNIT}"
# systemd applies this folder to every scope whose name begins so, which is every container's.
SHUTDOWN_ORDER = "/etc/systemd/system/cri-containerd-.scope.d/pyinfra-kubevirt.conf"

BRIDGE_RECORD = f"{STATE}/bridge.json"
# Read in order of name, so this comes after the file that defines the bridge's port.
NETPLAN_BRIDGE = "/etc/netplan/zz-pyinfra-kubevirt.yaml"
CLOUD_INIT_NETWORK = "/etc/cloud/cloud.cfg.d/zz-pyinfra-kubevirt-network.cfg"
# These exist only from the start of a change to the network until it is confirmed or undone.
NETWORK_CHANGE = f"{STATE}/network-change"
NETWORK_APPLY, NETWORK_UNDO = f"{NETWORK_CHANGE}/apply.sh", f"{NETWORK_CHANGE}/undo.sh"
NETWORK_APPLIED = f"{NETWORK_CHANGE}/applied"
NETWORK_APPLY_UNIT = "pyinfra-kubevirt-network-apply"
NETWORK_UNDO_UNIT = "pyinfra-kubevirt-network-undo"
NETWORK_LOCK = "/run/pyinfra-kubevirt.network.lock"

# Read together, in one command.
MANAGED = (
    RECORD,
    KUBEADM_CONFIG,
    UDEV_RULE,
    NVIDIA_GUARD,
    INITRAMFS_HOOK,
    DRACUT_MODULE,
    GRUB_DROP_IN,
    FSTAB,
    SWAP_DROP_IN,
    KUBELET_DROP_IN,
    MODULES,
    SYSCTLS,
    APT_SOURCE,
    APT_KEYRING,
    CONTAINERD_CONFIG,
    REGISTRY_MIRROR,
    CONTAINERD_PROXY,
    PRIVATE_CA,
    KEPT_DISKS,
    RESTORE_RECORD,
    KUBELET_POLICY,
    KUBELET_POLICY_DROP_IN,
    CPUS_AND_PAGES,
    SHUTDOWN_SERVICE,
    SHUTDOWN_SCRIPT,
    SHUTDOWN_ORDER,
    BRIDGE_RECORD,
    NETWORK_UNDO,
)


def bridge_drop_in(bridge: str) -> str:
    return f"/etc/systemd/network/10-netplan-{bridge}.network.d/pyinfra-kubevirt.conf"
