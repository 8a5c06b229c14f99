"""Scripts that run etcd's own tools, from the image that the cluster's etcd runs."""

from shlex import join, quote

from pyinfra_kubevirt.cluster.kubeadm import MANIFESTS

STATIC_POD = MANIFESTS[-1]
_PKI = "/etc/kubernetes/pki/etcd"
_CONTAINER = "pyinfra-kubevirt-etcd-tool"
# A week of 1500 writes a second. Workers' kubelets may have seen revisions that the backup lacks.
_REVISION_BUMP = 1_000_000_000


def _tools(image: str, *folders: str) -> str:
    """Define `tool`, which runs a program of the image with these folders and the host's network.

    `image` is a command that prints the image's name.
    """
    mounts = (f"--mount=type=bind,src={each},dst={each},options=rbind:rw" for each in folders)
    return f"""
ctr() {{ command ctr --namespace k8s.io "$@"; }}
name=$({image})
image=$(ctr images list --quiet | grep -xF -m 1 -e "$name" -e "docker.io/$name") ||
    {{ echo "containerd does not have etcd's image $name" >&2; exit 1; }}
ctr tasks delete --force {_CONTAINER} >/dev/null 2>&1 || true
ctr containers delete {_CONTAINER} >/dev/null 2>&1 || true
tool() {{
    ctr run --rm --with-ns network:/proc/1/ns/net {join(mounts)} "$image" {_CONTAINER} "$@"
}}
"""


def save(folder: str, name: str) -> str:
    """Return a script that writes a snapshot of the running etcd. The snapshot ends in its hash."""
    image = f"sed -n 's/^[ -]*image: //p' {STATIC_POD} | head -n 1"
    command = [
        *("etcdctl", "--endpoints=https://127.0.0.1:2379", "--dial-timeout=60s"),
        f"--cacert={_PKI}/ca.crt",
        f"--cert={_PKI}/healthcheck-client.crt",
        f"--key={_PKI}/healthcheck-client.key",
        # With no limit, etcdctl waits for ever for an etcd that is down.
        *("--command-timeout=10m", "snapshot", "save", f"{folder}/{name}"),
    ]
    return f"{_tools(image, folder, _PKI)}tool {join(command)}"


def restore(folder: str, name: str, *, kubeadm_config: str, node: str, address: str) -> str:
    """Return a script that checks a snapshot's hash, and makes `folder`/data/member from it."""
    image = f"kubeadm config images list --config {quote(kubeadm_config)} | grep '/etcd:'"
    peer = f"https://{address}:2380"
    arguments = [
        *("snapshot", "restore", f"{folder}/{name}", f"--data-dir={folder}/data"),
        *(f"--name={node}", f"--initial-cluster={node}={peer}"),
        f"--initial-advertise-peer-urls={peer}",
        *(f"--bump-revision={_REVISION_BUMP}", "--mark-compacted"),
    ]
    # Kubernetes' images of etcd 3.5 may lack etcdutl, and in 3.6 etcdctl cannot restore.
    return (
        f"{_tools(image, folder)}"
        "program=etcdutl; tool etcdutl version >/dev/null 2>&1 || program=etcdctl\n"
        f"tool $program {join(arguments)}"
    )
