"""The guest's two apt repositories: Debian's packages, and Kubernetes wrapped as packages."""

import hashlib
import shutil
import tempfile
from email.utils import formatdate
from pathlib import Path

from lab.guest.tools import run
from lab.programs import KUBERNETES_VERSION

CNI_VERSION = "1.7.1"
CNI_PLUGINS = ["loopback", "ptp", "host-local", "bridge"]

KUBELET_UNIT = """\
[Unit]
Description=Kubernetes node agent
After=network.target

[Service]
ExecStart=/usr/bin/kubelet
Restart=always
RestartSec=10

[Install]
WantedBy=multi-user.target
"""

KUBEADM_DROP_IN = """\
[Service]
Environment=KUBELET_CONFIG_ARGS=--config=/var/lib/kubelet/config.yaml
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
Environment=KUBELET_EXTRA_ARGS=--housekeeping-interval=30s
EnvironmentFile=-/etc/default/kubelet
ExecStart=
ExecStart=/usr/bin/kubelet $KUBELET_CONFIG_ARGS \\
    --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf \\
    --kubeconfig=/etc/kubernetes/kubelet.conf $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS
"""


def debian_repository(folder: Path, packages: Path) -> None:
    shutil.copytree(packages, folder, dirs_exist_ok=True)
    for package in folder.glob("*%*"):  # apt escapes an epoch's colon; a URL would unescape it
        package.rename(package.with_name(package.name.replace("%", "_")))
    _index(folder)


def kubernetes_repository(
    folder: Path, binaries: Path, cni: Path, keys: Path, version: str = KUBERNETES_VERSION
) -> None:
    """A flat repository with Release.key beside it, laid out like the Kubernetes project's."""
    folder.mkdir()
    units = "usr/lib/systemd/system"
    extras: dict[str, dict[str, str | Path]] = {
        "kubeadm": {f"{units}/kubelet.service.d/10-kubeadm.conf": KUBEADM_DROP_IN},
        "kubelet": {f"{units}/kubelet.service": KUBELET_UNIT},
        "kubectl": {},
    }
    for name, files in extras.items():
        depends = "iptables, kubernetes-cni, mount, util-linux" if name == "kubelet" else "libc6"
        files[f"usr/bin/{name}"] = binaries / name
        _package(folder, name, version, depends, files)
    plugins: dict[str, str | Path] = {f"opt/cni/bin/{name}": cni / name for name in CNI_PLUGINS}
    _package(folder, "kubernetes-cni", CNI_VERSION, "libc6", plugins)
    _index(folder)
    shutil.copy(keys / "Release.key", folder)
    with tempfile.TemporaryDirectory() as home:
        _gpg(home, "--import", keys / "secret.key")
        _gpg(home, "--clearsign", "--output", folder / "InRelease", folder / "Release")


def signing_key(folder: Path) -> None:
    """Write secret.key, Release.key and fingerprint: a key that only this lab trusts."""
    with tempfile.TemporaryDirectory() as home:
        _gpg(home, "--passphrase=", "--quick-generate-key", "Lab packages", "rsa2048", "sign", "0")
        (folder / "secret.key").write_text(_gpg(home, "--armor", "--export-secret-keys"))
        (folder / "Release.key").write_text(_gpg(home, "--armor", "--export"))
        listing = _gpg(home, "--with-colons", "--list-keys").splitlines()
    fingerprint = next(line.split(":")[9] for line in listing if line.startswith("fpr:"))
    (folder / "fingerprint").write_text(fingerprint)


def _gpg(home: str, *arguments: str | Path) -> str:
    # Its agent ends by itself once the home folder is gone.
    return run("gpg", "--batch", "--homedir", home, "--digest-algo=SHA256", *arguments)


def _package(
    folder: Path, name: str, version: str, depends: str, files: dict[str, str | Path]
) -> None:
    control = (
        f"Package: {name}\nVersion: {version}-1.1\nArchitecture: amd64\nDepends: {depends}\n"
        f"Maintainer: pyinfra-kubevirt lab\nDescription: {name}, packaged for the lab\n"
    )
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        for relative, content in {**files, "DEBIAN/control": control}.items():
            (root / relative).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, Path):
                shutil.copy(content, root / relative)
            else:
                (root / relative).write_text(content)
        run("chmod", "-R", "u=rwX,go=rX", root)
        run("dpkg-deb", "--root-owner-group", "-Zzstd", "-z1", "--build", root, folder)


def _index(folder: Path) -> None:
    # One digest only: the guest computes every digest that the index lists.
    index = run("dpkg-scanpackages", "--hash", "sha256", ".", cwd=folder).encode()
    (folder / "Packages").write_bytes(index)
    (folder / "Release").write_text(
        f"Origin: lab\nDate: {formatdate(0, usegmt=True)}\nArchitectures: amd64\n"
        f"SHA256:\n {hashlib.sha256(index).hexdigest()} {len(index)} Packages\n"
    )
