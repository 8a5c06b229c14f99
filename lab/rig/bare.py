"""A rig host on which stages 00 and 02 can run.

apt, dpkg, curl, our initramfs hook, our GRUB drop-in and `kubeadm config validate` are real.
The scripts in bare_bin/ stand in for the rest, and `boot` for the kernel and udev.
"""

import re
import shutil
import tarfile
import threading
from collections.abc import Iterable
from pathlib import Path

from lab.programs import KUBERNETES_VERSION
from lab.rig import ubuntu
from lab.rig.control_plane import POD_CIDR, ApiServer
from lab.rig.host import Host
from lab.rig.sysfs import Card

INITRAMFS = f"/boot/initrd.img-{ubuntu.KERNEL}"
SYSCTLS = {
    "net.ipv4.ip_forward": 0,
    "net.bridge.bridge-nf-call-iptables": 1,
    "fs.inotify.max_user_instances": 128,
    "fs.inotify.max_user_watches": 2_000_000,
}
_FOLDERS = (
    "/etc/apt/apt.conf.d /etc/apt/preferences.d /etc/apt/sources.list.d /run/rig/proc "
    "/run/rig/units /var/cache/apt/archives/partial /var/lib/apt/lists/partial "
    "/var/lib/dpkg/info /var/lib/dpkg/updates /var/log/apt /boot/grub"
)


class BareHost(Host):
    """Its `kubeadm init` leads to the rig's own cluster, in which it is the node `node_name`."""

    def __init__(
        self, server: ApiServer, name: str, number: int, cards: Iterable[Card], node_name: str = ""
    ) -> None:
        super().__init__(server, name, number, cards)
        self.data["node_name"] = self.node_name = node_name or name
        self.reboots = 0
        self.boot_binds = True
        self._native: dict[str, str | None] = {}
        for folder in _FOLDERS.split():
            self.path(folder).mkdir(parents=True, exist_ok=True)
        for folder in (
            "/etc/kubernetes",
            "/etc/containerd",
            "/etc/driverctl.d",
            "/var/lib/kubelet",
        ):
            shutil.rmtree(self.path(folder))
        self._add_programs()
        self._add_proc()
        self._add_cluster_files()
        self.write("/var/lib/dpkg/status", "")
        self.write("/etc/apt/apt.conf.d/rig", 'APT::Sandbox::User "root";\n')
        self.write("/etc/fstab", "/dev/sda / ext4 defaults 0 1\n/swap.img none swap sw 0 0\n")
        self.write("/etc/default/grub", 'GRUB_CMDLINE_LINUX="intel_iommu=on iommu=pt"\n')
        self.add_kernel(ubuntu.KERNEL)
        self._ended = threading.Event()
        threading.Thread(target=self._obey, daemon=True).start()
        server.cleanup.callback(self.power_off)

    def power_off(self) -> None:
        self._ended.set()

    def _obey(self) -> None:
        """The stand-in programs leave orders for what a sandbox cannot do."""
        while not self._ended.wait(0.05):
            for order, carry_out in (("reboot", self.boot), ("join", self.register)):
                if (file := self.path(f"/run/rig/{order}")).exists():
                    carry_out()
                    file.unlink()

    def add_kernel(self, release: str) -> None:
        self.write(f"/boot/vmlinuz-{release}", "")
        self.prepare(f"update-initramfs -u -k {release} && grub-mkconfig -o /boot/grub/grub.cfg")

    def prepare(self, command: str) -> None:
        """Run a command as the host's owner would, leaving no trace in `calls`."""
        result = self.ssh(command)
        if result.returncode:
            raise RuntimeError(result.output)
        self.write("/run/rig/calls", "")

    def calls(self, program: str) -> list[str]:
        lines = self.path("/run/rig/calls").read_text().splitlines()
        return [line for line in lines if line.startswith(program)]

    def contents(self) -> dict[Path, tuple[int, bytes]]:
        """Every lasting file, with the time it was written."""
        return {
            path: (path.stat().st_mtime_ns, path.read_bytes())
            for folder in ("/boot", "/etc", "/home", "/opt", "/var")
            for path in self.path(folder).rglob("*")
            if path.is_file()
        }

    def bound_by(self, image: str = INITRAMFS) -> list[str]:
        """The addresses that the udev rules in an image name."""
        with tarfile.open(self.path(image)) as archive:
            files = [archive.extractfile(each) for each in archive if ".rules" in each.name]
            rules = "".join(file.read().decode() for file in files if file)
        return sorted(set(re.findall(r'KERNEL=="(.*?)"', rules)))

    def boot(self) -> None:
        bound = self.bound_by() if self.boot_binds else []
        for address in {*bound, *self._native} - self._native.keys():
            self._native[address] = self.driver(address)
        for address, native in self._native.items():
            self.rebind(address, "vfio-pci" if address in bound else native)
        self.reboots += 1
        self.reboot()

    def _add_programs(self) -> None:
        programs = self.path("/usr/local/sbin")
        shutil.copytree(Path(__file__).with_name("bare_bin"), programs, dirs_exist_ok=True)
        for name in ("mkinitramfs", "modprobe", "swapon", "udevadm"):
            (programs / name).symlink_to("/bin/true")
        # The kubeadm package links to it.
        (programs / "kubeadm").rename(self.path("/run/rig/kubeadm-stand-in"))
        self.path("/run/rig/kubectl").symlink_to(self.server.bin / "kubectl")
        self.path("/run/rig/kubeadm").symlink_to(self.server.bin / "kubeadm")

    def _add_proc(self) -> None:
        files = {key: f"/proc/sys/{key.replace('.', '/')}" for key in SYSCTLS}
        for key, path in files.items():
            self.write(path, f"{SYSCTLS[key]}\n")
        self.write("/proc/swaps", "Filename\n/swap.img file 1024 0 -2\n")
        self.write("/proc/stat", "btime 1000\n")
        self.path("/sys/module/overlay").mkdir(exist_ok=True)
        for name, path in {**files, "swaps": "/proc/swaps"}.items():
            self.path(f"/run/rig/proc/{name}").hardlink_to(self.path(path))

    def _add_cluster_files(self) -> None:
        files = {
            "admin.conf": self.server.kubeconfig.read_text(),
            "pki/ca.crt": self.server.authority.certificate.read_text(),
            "pki/ca.key": "",
            "manifests/etcd.yaml": f"    - --name={self.node_name}\n",
            "manifests/kube-scheduler.yaml": "",
            "manifests/kube-controller-manager.yaml": f"    - --cluster-cidr={POD_CIDR}\n",
            "manifests/kube-apiserver.yaml": f"    - --advertise-address={self.address}\n"
            f"    - --service-cluster-ip-range={self.server.service_cidr}\n"
            f"    image: registry.k8s.io/kube-apiserver:v{KUBERNETES_VERSION}\n",
        }
        for name, text in files.items():
            self.write(f"/run/rig/kubernetes/{name}", text)
