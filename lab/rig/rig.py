"""A whole cluster, and the real pyinfra command to run against it."""

import dataclasses
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import yaml

from lab.programs import KUBERNETES_VERSION
from lab.rig import preloaded
from lab.rig.bare import BareHost
from lab.rig.control_plane import POD_CIDR, ApiServer
from lab.rig.host import Host
from lab.rig.running import LONGEST_RUN, Result, accepts, wait_until
from lab.rig.sysfs import Card
from lab.standin import faults, mirror
from lab.standin.api import Api, Object
from lab.standin.local_path import node_of
from lab.standin.objects import new
from lab.standin.processes import end, spawn

REPOSITORY = Path(__file__).parents[2]


class FaultSwitches:
    """Sets the fields of `lab.standin.faults.Faults` in the running stand-ins."""

    def __init__(self, api: Api) -> None:
        self._api, self._faults = api, faults.Faults()

    def set(self, **values: Any) -> None:
        self._publish(dataclasses.replace(self._faults, **values))

    def clear(self) -> None:
        self._publish(faults.Faults())

    def _publish(self, wanted: faults.Faults) -> None:
        if wanted != self._faults:
            data = {"faults": json.dumps(dataclasses.asdict(wanted))}
            self._api.apply(new("ConfigMap", *faults.CONFIG_MAP, data=data))
            self._faults = wanted


class Rig:
    """Takes each host's cards by host name. The first host is the control plane.

    `bare` hosts have yet to go through stages 00 and 02, and workers among them to join.
    With `qemu`, guests really boot from their disks.
    """

    def __init__(
        self,
        hosts: Mapping[str, Iterable[Card]] | None = None,
        *,
        bare: bool = False,
        qemu: bool = False,
    ) -> None:
        self._cards, self._bare, self._qemu = hosts or {"gpu1": [Card()]}, bare, qemu
        self._numbers = itertools.count(len(self._cards) + 1)

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            self.server = server = cleanup.enter_context(ApiServer())
            self.api, self.folder, self.home = server.api, server.folder, server.folder / "home"
            self.writes, self.requests = server.writes, server.requests
            self.faults = FaultSwitches(self.api)
            self.pool = f"{server.block}.0.200-{server.block}.0.220"
            self.home.mkdir()
            server.start_controllers()
            numbered = enumerate(self._cards.items(), 1)
            kind = BareHost if self._bare else Host
            self.hosts = [kind(server, name, number, cards) for number, (name, cards) in numbered]
            for host in self.hosts[:1] if self._bare else self.hosts:
                host.register()
            self.data: dict[str, Any] = {
                "download_mirror": str(self.folder / "mirror"),
                "download_digests": mirror.build(self.folder / "mirror"),
                "kubernetes_version": KUBERNETES_VERSION,
                "pod_cidr": POD_CIDR,
                "service_cidr": server.service_cidr,
                "wait_timeout": 60,
            }
            self._add_kubeadm_config()
            self._start_standins()
            wait_until(lambda: self.api.get("ServiceAccount", "default", "default"), "controllers")
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def inventory(self, **data: Any) -> Path:
        """Write an inventory of all hosts. A value of None drops that key."""
        merged = {host.name: self.data | host.data | data for host in self.hosts}
        hosts = [
            (name, {key: value for key, value in values.items() if value is not None})
            for name, values in merged.items()
        ]
        path = Path(tempfile.mkdtemp(prefix="inventory-", dir=self.folder)) / "inventory.py"
        groups = (
            {"control_plane": hosts[:1], "workers": hosts[1:]} if hosts[1:] else {"hosts": hosts}
        )
        path.write_text("".join(f"{name} = {members!r}\n" for name, members in groups.items()))
        return path

    @contextmanager
    def bare_host(self, *cards: Card) -> Iterator[BareHost]:
        """A new host that is the whole inventory for a while, in the first node's place."""
        number, others = next(self._numbers), self.hosts
        host = BareHost(self.server, f"bare{number}", number, cards, others[0].name)
        self.hosts = [host]
        try:
            yield host
        finally:
            host.power_off()
            self.hosts = others

    def start(self, program: str, *arguments: object, **options: Any) -> "subprocess.Popen[str]":
        """Start a command of this Python environment, with a home folder of its own."""
        options = {
            "stdout": subprocess.PIPE,
            "text": True,
            "cwd": REPOSITORY,
            "env": self._environment(),
            **options,
        }
        process = spawn(Path(sys.executable).with_name(program), *arguments, **options)
        self.server.cleanup.callback(end, process)
        return process

    def run(self, program: str, *arguments: object) -> Result:
        done = self.complete(program, *arguments, merged=True)
        return Result(done.returncode, done.stdout)

    def complete(
        self, program: str, *arguments: object, merged: bool = False, cwd: Path = REPOSITORY
    ) -> "subprocess.CompletedProcess[str]":
        """Run a command to its end. With `merged`, `stdout` has both of its outputs."""
        words = [str(Path(sys.executable).with_name(program)), *map(str, arguments)]
        if preloaded.can_run(program):
            env = self._environment()
            return preloaded.run(words, env, cwd, merged=merged, timeout=LONGEST_RUN)
        errors = subprocess.STDOUT if merged else subprocess.PIPE
        process = self.start(program, *arguments, stderr=errors, cwd=cwd)
        try:
            stdout, stderr = process.communicate(timeout=LONGEST_RUN)
        finally:
            end(process)
        return subprocess.CompletedProcess(words, process.returncode, stdout, stderr)

    def pyinfra(self, stage: str | Path, *flags: object, **data: Any) -> Result:
        """Run a deploy file. `flags` may name further deploy files, which run after it."""
        consent = [] if "--dry" in flags else ["-y"]
        return self.run("pyinfra", *consent, self.inventory(**data), stage, *flags)

    def install(self, *objects: Object) -> None:
        """As someone else would, under a field manager of their own."""
        for obj in objects:
            wait_until(partial(self.api.apply, obj, "someone-else"), obj["kind"])

    def volume(self, claim: str, namespace: str = "default") -> Path:
        """The disk image in a bound claim."""
        name = self.api.get("PersistentVolumeClaim", claim, namespace)["spec"]["volumeName"]
        volume = self.api.get("PersistentVolume", name)
        host = next(host for host in self.hosts if host.name == node_of(volume))
        return host.path(volume["spec"]["hostPath"]["path"]) / "disk.img"

    def _environment(self) -> dict[str, str]:
        inherited = {
            k: v for k, v in os.environ.items() if not k.startswith(("XDG_", "KUBE", "SSH_"))
        }
        env = {k: v for k, v in inherited.items() if not k.lower().endswith("_proxy")}
        return env | {"HOME": str(self.home), "TMPDIR": str(self.home)}

    def _add_kubeadm_config(self) -> None:
        networking = {"podSubnet": POD_CIDR, "serviceSubnet": self.server.service_cidr}
        config = {
            "apiVersion": "kubeadm.k8s.io/v1beta4",
            "kind": "ClusterConfiguration",
            "clusterName": "kubernetes",
            "kubernetesVersion": f"v{KUBERNETES_VERSION}",
            "networking": {"dnsDomain": "cluster.local", **networking},
        }
        data = {"ClusterConfiguration": yaml.safe_dump(config)}
        self.api.create(new("ConfigMap", "kubeadm-config", "kube-system", data=data))
        calico = yaml.safe_load_all((self.folder / "mirror" / mirror.CALICO).read_text())
        for document in () if self._bare else calico:
            self.api.create(document)

    def _start_standins(self) -> None:
        kubelets = {host.name: [host.address, host.kubelet_port] for host in self.hosts}
        (self.folder / "hosts/kubelets.json").write_text(json.dumps(kubelets))
        process = self.server.launch(
            "standin",
            *(sys.executable, "-m", "lab.standin", "--kubeconfig", self.server.rig_kubeconfig),
            *("--state", self.folder / "standin", "--hosts", self.folder / "hosts"),
            *["--qemu"] * self._qemu,
            cwd=REPOSITORY,
            env=os.environ | {"PATH": f"{os.environ['PATH']}:{self.server.bin}"},
        )
        last = self.hosts[-1].address, self.hosts[-1].kubelet_port
        wait_until(lambda: process.poll() is not None or accepts(*last), "stand-ins")
        if process.poll() is not None:
            raise RuntimeError((self.folder / "standin.log").read_text())
