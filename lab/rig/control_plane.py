"""Real etcd, kube-apiserver, kube-controller-manager and kube-scheduler, on loopback."""

import base64
import json
import random
import secrets
import socket
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import yaml

from lab import programs
from lab.rig.running import wait_until
from lab.standin.api import Api
from lab.standin.pki import Authority
from lab.standin.processes import end, free_port, spawn

ADMIN = "kubernetes-admin"
POD_CIDR = "10.244.0.0/16"
WRITES = ("create", "update", "patch", "delete", "deletecollection")
# No node lifecycle controller: the stand-in kubelet sends no heartbeats, so an idle rig is idle.
CONTROLLERS = (
    "clusterrole-aggregation,daemonset,deployment,endpointslice,garbagecollector,namespace,"
    "persistentvolume-binder,podgc,pv-protection,pvc-protection,replicaset,"
    "resourceclaim-controller,serviceaccount,job,ttl-after-finished"
)
AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [{"level": "Metadata", "users": [ADMIN]}, {"level": "None"}],
}


def claim_block() -> tuple[str, socket.socket]:
    """A loopback /16, as "127.N", that no other rig uses while the socket is open."""
    for number in random.SystemRandom().sample(range(16, 250), 200):
        with suppress(OSError):
            return f"127.{number}", socket.create_server((f"127.{number}.255.254", 26443))
    raise OSError("no free block of loopback addresses")


class ApiServer:
    """etcd and kube-apiserver. `kubeconfig` is the product's; `api` is another user's."""

    def __enter__(self) -> Self:
        with ExitStack() as self.cleanup:
            self.bin = programs.ensure()
            self.folder = Path(
                self.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rig-"))
            )
            self.block, claim = claim_block()
            self.cleanup.enter_context(claim)
            self.address, self.service_cidr = f"{self.block}.0.1", f"{self.block}.1.0/24"
            self._events: dict[str, Any] = {}
            self._audit_bytes = 0
            self._start()
            self.cleanup = self.cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.cleanup.close()

    def launch(self, name: str, *command: object, **options: Any) -> "subprocess.Popen[bytes]":
        """Start a process that ends with this server and logs to `name`.log in its folder."""
        with (self.folder / f"{name}.log").open("ab") as log:
            process = spawn(*command, stdout=log, **options)
        self.cleanup.callback(end, process)
        return process

    def start_controllers(self) -> None:
        common = {"kubeconfig": self.rig_kubeconfig, "leader-elect": "false", "secure-port": 0}
        common |= {"kube-api-qps": 500, "kube-api-burst": 500}
        self._run("kube-scheduler", common)
        self._run("kube-controller-manager", {**common, "controllers": CONTROLLERS})

    def restart(self) -> None:
        """Kill the API server and start it again on the same data and port."""
        end(self._process)
        self._serve()

    def requests(self) -> list[str]:
        """Every request of the product's user so far, as "verb resource namespace/name"."""
        return [_describe(event) for event in self._audit()]

    def writes(self) -> list[str]:
        """The requests that asked for a change, dry runs left out."""
        changes = [event for event in self._audit() if event["verb"] in WRITES]
        return [_describe(event) for event in changes if "dryRun=" not in event["requestURI"]]

    def _audit(self) -> list[Any]:
        with (self.folder / "audit.log").open("rb") as log:
            log.seek(self._audit_bytes)
            lines = [line for line in log if line.endswith(b"\n")]
        self._audit_bytes += sum(map(len, lines))
        self._events |= {event["auditID"]: event for event in map(json.loads, lines)}
        return list(self._events.values())

    def _run(self, program: str, flags: Mapping[str, object]) -> "subprocess.Popen[bytes]":
        words = [f"--{flag}={value}" for flag, value in flags.items()]
        # An environment of their own keeps any proxy out. Several rigs share the processors, so
        # each program gets one thread and collects garbage less often.
        env = {"GOGC": "200", "GOMAXPROCS": "1"}
        return self.launch(program, self.bin / program, *words, env=env)

    def _start(self) -> None:
        self.authority = Authority(self.folder / "pki")
        self._port = free_port(self.address)
        self.url = f"https://{self.address}:{self._port}"
        self.kubeconfig = self._write_kubeconfig(ADMIN)
        self.rig_kubeconfig = self._write_kubeconfig("rig")
        self.api = Api(self.rig_kubeconfig)
        self._etcd, peer = (
            f"http://{a}:{free_port(a)}" for a in (f"{self.block}.2.1", f"{self.block}.2.2")
        )
        etcd = {
            "data-dir": self.folder / "etcd",
            "listen-client-urls": self._etcd,
            "advertise-client-urls": self._etcd,
            "listen-peer-urls": peer,
            "unsafe-no-fsync": "true",
        }
        self._run("etcd", etcd)
        (self.folder / "audit.yaml").write_text(json.dumps(AUDIT_POLICY))
        self.token = secrets.token_hex(16)
        (self.folder / "tokens.csv").write_text(f"{self.token},{ADMIN},1,system:masters\n")
        self._pair = self.authority.issue("apiserver", self.address, "kubernetes")
        self._serve()

    def _serve(self) -> None:
        certificate, key = self._pair
        flags = {
            "etcd-servers": self._etcd,
            "bind-address": self.address,
            "advertise-address": self.address,
            "secure-port": self._port,
            "tls-cert-file": certificate,
            "tls-private-key-file": key,
            "client-ca-file": self.authority.certificate,
            "authorization-mode": "RBAC",
            "enable-bootstrap-token-auth": "true",
            "token-auth-file": self.folder / "tokens.csv",
            "service-account-issuer": "https://kubernetes.default.svc",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-cluster-ip-range": self.service_cidr,
            "endpoint-reconciler-type": "none",  # it refuses a loopback address
            "disable-admission-plugins": "TaintNodesByCondition",
            "kubelet-preferred-address-types": "InternalIP",
            # The stand-in kubelet speaks websockets, not the SPDY that this would turn them into.
            "feature-gates": "TranslateStreamCloseWebsocketRequests=false",
            "allow-privileged": "true",
            "enable-priority-and-fairness": "false",
            "audit-policy-file": self.folder / "audit.yaml",
            "audit-log-path": self.folder / "audit.log",
        }
        self._process = self._run("kube-apiserver", flags)
        wait_until(self._is_ready, "the API server")

    def _is_ready(self) -> bool:
        if self._process.poll() is not None:
            log = (self.folder / "kube-apiserver.log").read_text()
            raise RuntimeError(f"kube-apiserver stopped:\n{log[-2000:]}")
        return bool(self.api.request("GET", "/readyz") and self.api.get("Namespace", "default"))

    def _write_kubeconfig(self, user: str) -> Path:
        def embed(path: Path) -> str:
            return base64.b64encode(path.read_bytes()).decode()

        certificate, key = self.authority.issue(user, group="system:masters")
        cluster = {
            "server": self.url,
            "certificate-authority-data": embed(self.authority.certificate),
        }
        identity = {"client-certificate-data": embed(certificate), "client-key-data": embed(key)}
        context = f"{user}@kubernetes"
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "kubernetes", "cluster": cluster}],
            "users": [{"name": user, "user": identity}],
            "contexts": [{"name": context, "context": {"cluster": "kubernetes", "user": user}}],
            "current-context": context,
        }
        path = self.folder / f"{user}.conf"
        path.write_text(yaml.safe_dump(config))
        return path


def _describe(event: Any) -> str:
    if not (target := event.get("objectRef")):
        return f"{event['verb']} {event['requestURI']}"
    resource = "/".join(filter(None, [target["resource"], target.get("subresource")]))
    name = "/".join(filter(None, [target.get("namespace"), target.get("name")]))
    return f"{event['verb']} {resource} {name}".strip()
