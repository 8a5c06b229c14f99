"""A host of the rig: a real sshd in a sandbox that looks like a built node."""

import shutil
import subprocess
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives import serialization as keys
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from lab.programs import KUBERNETES_VERSION
from lab.rig import ubuntu
from lab.rig.control_plane import ApiServer
from lab.rig.running import Result, accepts, finish, wait_until
from lab.rig.sysfs import Card, Sysfs
from lab.standin import sandbox
from lab.standin.metallb import EXCLUDED
from lab.standin.objects import CONTROL_PLANE, condition, new
from lab.standin.processes import free_port, spawn


def write_key(path: Path) -> str:
    """Write a new private key and return its public half."""
    key = Ed25519PrivateKey.generate()
    path.touch(0o600)
    path.write_bytes(
        key.private_bytes(keys.Encoding.PEM, keys.PrivateFormat.OpenSSH, keys.NoEncryption())
    )
    return key.public_key().public_bytes(keys.Encoding.OpenSSH, keys.PublicFormat.OpenSSH).decode()


class Host:
    def __init__(self, server: ApiServer, name: str, number: int, cards: Iterable[Card]) -> None:
        self.server, self.name, self.is_control_plane = server, name, number == 1
        self.address = f"{server.block}.0.{number}"
        self.root, self.port = server.folder / "hosts" / name, free_port(self.address)
        self._key, self._known_hosts = (
            server.folder / f"{name}.key",
            server.folder / f"{name}.known",
        )
        self.data: dict[str, Any] = {
            "ssh_hostname": self.address,
            "ssh_port": self.port,
            "ssh_user": ubuntu.USER,
            "ssh_key": str(self._key),
            "ssh_known_hosts_file": str(self._known_hosts),
            "ssh_strict_host_key_checking": "yes",
            "ssh_allow_agent": False,
            "ssh_look_for_keys": False,
        }
        self._lay_out()
        self._sysfs = Sysfs(self.root)
        for card in cards:
            self._sysfs.add_card(card)
        self._start_sshd()
        # Below the ports that the kernel hands out, on an address that only this host has.
        self.kubelet_port = 20250

    def path(self, path: str) -> Path:
        """Where the host's file is on this machine."""
        return self.root / path.lstrip("/")

    def write(self, path: str, text: str) -> None:
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.path(path).write_text(text)

    def ssh(self, command: str) -> Result:
        client = self.server.bin / "ssh", "-F", "none", "-i", self._key, "-p", self.port
        options = (
            "-oBatchMode=yes",
            "-oIdentitiesOnly=yes",
            f"-oUserKnownHostsFile={self._known_hosts}",
        )
        target = f"{ubuntu.USER}@{self.address}"
        return finish(spawn(*client, *options, target, command, stdout=subprocess.PIPE, text=True))

    def commands(self) -> list[str]:
        """Every command run over SSH so far."""
        return self.path("/run/rig/commands").read_text().split("\0")[:-1]

    def require_sudo_password(self, password: str) -> None:
        self.write("/run/rig/sudo-password", password)

    def add_card(self, card: Card) -> None:
        self._sysfs.add_card(card)
        self._tell_kubelet()

    def add_drive(self, address: str, pci_id: str, driver: str | None = "vfio-pci") -> None:
        self._sysfs.add_drive(address, pci_id, driver)

    def plug_usb(self, port: int, usb_id: str | None, name: str = "") -> None:
        self._sysfs.plug_usb(port, usb_id, name)
        self._tell_kubelet()

    def add_bridge(self, name: str, port: str | None = "eno1") -> None:
        self._sysfs.add_bridge(name, port)

    def remove_card(self, address: str) -> None:
        self._sysfs.remove_card(address)
        self._tell_kubelet()

    def rebind(self, address: str, driver: str | None) -> None:
        self._sysfs.rebind(address, driver)
        self._tell_kubelet()

    def offer_vgpus(self, address: str, types: Mapping[str, tuple[str, int]]) -> None:
        """As the vGPU manager does: each type's id, with its name and how many fit on the card."""
        for type_id, (name, count) in types.items():
            folder = self._sysfs.device(address) / "mdev_supported_types" / type_id
            (folder / "devices").mkdir(parents=True)
            (folder / "name").write_text(f"{name}\n")
            (folder / "available_instances").write_text(f"{count}\n")

    def driver(self, address: str) -> str | None:
        link = self._sysfs.device(address) / "driver"
        return link.resolve().name if link.exists() else None

    def unassign_bar(self, address: str) -> None:
        self._sysfs.unassign_bar(address)

    def reboot(self) -> None:
        """Give the host a new boot id, which ends its guests. SSH stays up."""
        boot_id = str(uuid.uuid4())
        self.write(ubuntu.BOOT_ID, f"{boot_id}\n")
        patch = {"status": {"nodeInfo": {"bootID": boot_id}}}
        self._patch_node(patch, "status")

    def _tell_kubelet(self) -> None:
        """The stand-ins look at the host's files only when something changes in the cluster."""
        patch = {"metadata": {"annotations": {"lab/changed": uuid.uuid4().hex}}}
        self._patch_node(patch)

    def _patch_node(self, patch: Any, subresource: str = "") -> None:
        if self.server.api.get("Node", self.name):
            self.server.api.patch("Node", self.name, None, patch, subresource)

    def _lay_out(self) -> None:
        for folder in ubuntu.FOLDERS.split():
            self.path(folder).mkdir(parents=True, exist_ok=True)
        for path, text in ubuntu.files(self.name).items():
            self.write(path, text)
        for path, target in ubuntu.LINKS.items():
            self.path(path).symlink_to(target)
        shutil.copytree(Path(__file__).with_name("bin"), self.path("/usr/local/sbin"))
        self.path("/usr/local/sbin/kubectl").symlink_to(self.server.bin / "kubectl")
        network = [
            "link add eno1 type veth peer name switch",
            "link set switch up",
            "link set eno1 up",
            f"address add {self.address}/24 dev eno1 scope global",
            f"route add default via {self.server.block}.0.254 dev eno1 src {self.address}",
        ]
        self.write("/run/rig/network", "\n".join(network) + "\n")
        self.write("/etc/kubernetes/kubelet.conf", self.server.rig_kubeconfig.read_text())
        self.write("/etc/kubernetes/pki/ca.crt", self.server.authority.certificate.read_text())
        if self.is_control_plane:
            self.write("/etc/kubernetes/admin.conf", self.server.kubeconfig.read_text())
            command = f"    - kube-apiserver\n    - --advertise-address={self.address}\n"
            manifest = f"spec:\n  containers:\n  - command:\n{command}"
            self.write("/etc/kubernetes/manifests/kube-apiserver.yaml", manifest)

    def _start_sshd(self) -> None:
        self.write("/etc/ssh/authorized_keys", write_key(self._key))
        public = write_key(self.path("/etc/ssh/host_key"))
        self._known_hosts.write_text(f"[{self.address}]:{self.port} {public}\n")
        config = [
            f"ListenAddress {self.address}:{self.port}",
            "HostKey /etc/ssh/host_key",
            "AuthorizedKeysFile /etc/ssh/authorized_keys",
            "AuthenticationMethods publickey",
            "StrictModes no",
            "PerSourcePenalties no",
            "PidFile none",
        ]
        self.write("/etc/ssh/sshd_config", "\n".join(config) + "\n")
        programs = self.server.bin.parent
        sshd = self.server.launch(
            f"sshd-{self.name}",
            *(self.server.bin / "bwrap", *sandbox.ISOLATED, "--hostname", self.name),
            *("--uid", "1000", "--gid", "1000", "--bind", self.root, "/"),
            *(*sandbox.system_programs(), "--bind", self.path("/usr/local"), "/usr/local"),
            *("--ro-bind", programs, programs, "--dev", "/.dev", "--proc", "/.proc"),
            *("--ro-bind", self.path("/sys"), "/sys", "--ro-bind", self.path("/proc"), "/proc"),
            *("--clearenv", self.server.bin / "sshd", "-D", "-e", "-f", "/etc/ssh/sshd_config"),
        )
        wait_until(lambda: sshd.poll() is not None or accepts(self.address, self.port), "sshd")
        if sshd.poll() is not None:
            log = (self.server.folder / f"sshd-{self.name}.log").read_text()
            raise RuntimeError(f"The sandbox did not start. Are user namespaces allowed?\n{log}")

    def register(self) -> None:
        """Make it a node, as its kubelet would."""
        labels = {"kubernetes.io/hostname": self.name, "kubernetes.io/os": "linux"}
        labels |= {"kubernetes.io/arch": "amd64"}
        labels |= {CONTROL_PLANE: "", EXCLUDED: ""} if self.is_control_plane else {}
        size = {"cpu": ubuntu.CPUS, "memory": f"{ubuntu.MEMORY_KIB}Ki", "pods": 110}
        size |= {"ephemeral-storage": "500Gi"}
        status = {
            "addresses": [
                {"type": "InternalIP", "address": self.address},
                {"type": "Hostname", "address": self.name},
            ],
            "capacity": size,
            "allocatable": size,
            "conditions": [condition("Ready", True, "KubeletReady")],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self.kubelet_port}},
            "nodeInfo": {
                "architecture": "amd64",
                "bootID": self.path(ubuntu.BOOT_ID).read_text().strip(),
                "containerRuntimeVersion": "containerd://2.2.1",
                "kernelVersion": ubuntu.KERNEL,
                "kubeletVersion": f"v{KUBERNETES_VERSION}",
                "operatingSystem": "linux",
            },
        }
        self.server.api.create(new("Node", self.name, meta={"labels": labels}, status=status))
