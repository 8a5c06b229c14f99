"""Runs in the guest: hands each placeholder container to the server beside the guest."""

import json
import os
import select
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Client, Connection
from pathlib import Path
from threading import Thread
from typing import Any

MAC = "52:54:00:12:34:57"
LINK = "veth-beside"  # Named as a pod's link is, because the routes to pods lead there.
GATEWAY = "10.0.3.1"
SERVER = ("10.0.3.2", 7000)
ENDED = b"\0ended "

TASKS = Path("/run/containerd/io.containerd.runtime.v2.task/k8s.io")
AUDIT_LOG = Path("/var/log/lab-audit/writes.log")
# These share the node's address, so each gets an address of its own and its port is sent there.
CONTROL_PLANE = {
    "kube-apiserver": ("10.0.3.10", 6443),
    "kube-controller-manager": ("10.0.3.11", 10257),
    "kube-scheduler": ("10.0.3.12", 10259),
}
API_SERVER_FLAGS = [
    f"--advertise-address={CONTROL_PLANE['kube-apiserver'][0]}",
    "--audit-log-path=-",
]


def hand_over(task: Path, spec: dict[str, Any], root: str) -> None:
    pid = int((task / "init.pid").read_text())
    files = Path(f"/proc/{pid}/root")
    process, program = spec["process"], spec["process"]["args"][0]
    address, port = CONTROL_PLANE.get(program) or (_pod_address(files), None)
    # The guest's loopback is out of reach from there, and etcd listens on the node's address too.
    args = [word.replace("127.0.0.1:2379", "10.0.2.15:2379") for word in process["args"]]
    args += ["--bind-address=0.0.0.0"] if port else []
    mounts = [
        mount["destination"]
        for mount in spec["mounts"]
        if mount["type"] == "bind" and not mount["destination"].startswith("/dev/")
    ]
    container = {
        "root": root,
        "address": address,
        "mounts": mounts,
        "args": args + (API_SERVER_FLAGS if port == 6443 else []),
        "env": process["env"],
        "cwd": process["cwd"],
        "uid": process["user"]["uid"],
        "hostname": (files / "etc/hostname").read_text().strip(),
    }
    with open(os.pidfd_open(pid)) as ended, _routed(address, port), Client(SERVER) as server:
        server.send_bytes(json.dumps(container).encode())
        sent: dict[str, int] = {}
        _send_changed_volumes(server, files, mounts, sent)
        looked = time.monotonic()
        with open(f"/proc/{pid}/fd/1", "wb", buffering=0) as log:
            while ended not in (ready := select.select([ended, server], [], [], 5)[0]):
                if time.monotonic() > looked + 4:
                    _send_changed_volumes(server, files, mounts, sent)
                    looked = time.monotonic()
                line = server.recv_bytes() if ready else b""
                if line.startswith(ENDED):
                    print(program, line[1:].decode(), flush=True)
                    # Process 1 ignores a signal until it has set its handler.
                    while not select.select([ended], [], [], 1)[0]:
                        os.kill(pid, signal.SIGUSR1 if line == ENDED + b"0" else signal.SIGUSR2)
                elif line.startswith(b'{"kind":"Event"'):
                    with AUDIT_LOG.open("ab") as audit:
                        audit.write(line)
                else:
                    log.write(line)


def _pod_address(files: Path) -> str:
    """The kubelet ends a pod's hosts file with the pod's own address and name."""
    return (files / "etc/hosts").read_text().split()[-2]


def _send_changed_volumes(
    server: Connection, files: Path, mounts: list[str], sent: dict[str, int]
) -> None:
    """The kubelet replaces a link in a volume's top folder whenever its content changes."""
    times = {path: os.stat(f"{files}{path}").st_mtime_ns for path in mounts}
    if changed := [f".{path}" for path in mounts if sent.get(path) != times[path]]:
        archive = subprocess.run(["tar", "-c", "--sort=name", "-C", files, *changed], stdout=-1)
        server.send_bytes(archive.stdout)
        sent.update(times)


@contextmanager
def _routed(address: str, port: int | None) -> Iterator[None]:
    if not port:
        _shell(f"ip route replace {address}/32 dev {LINK}")
        yield  # The route stays: addresses are given in turn, so 250 pods pass before a reuse.
        return
    send = f"-p tcp --dport {port} -m addrtype --dst-type LOCAL -j DNAT --to {address}"
    rules = [
        f"PREROUTING {send}",
        f"OUTPUT {send}",
        f"POSTROUTING -s 127.0.0.0/8 -d {address} -j MASQUERADE",
    ]
    _shell("; ".join(f"iptables -t nat -I {rule}" for rule in rules))
    try:
        yield
    finally:
        _shell("; ".join(f"iptables -t nat -D {rule}" for rule in rules))


def _shell(script: str) -> None:
    subprocess.run(["sh", "-ec", script], check=True)


def main() -> None:
    cards = Path("/sys/class/net").iterdir()
    card = next((each for each in cards if (each / "address").read_text().strip() == MAC), None)
    if not card:
        return  # With KVM, everything runs in the guest.
    _shell(
        f"ip link set {card.name} down name {LINK}; ip link set {LINK} up; "
        f"ip address replace {GATEWAY}/24 dev {LINK}; sysctl -q net.ipv4.conf.all.send_redirects=0 "
        f"net.ipv4.conf.{LINK}.send_redirects=0 net.ipv4.conf.{LINK}.route_localnet=1"
    )
    seen: set[str] = set()
    had_tasks = True
    while True:
        time.sleep(1)
        tasks = set(os.listdir(TASKS) if TASKS.exists() else [])
        if had_tasks and not tasks:
            # After a reset, site would refuse a pod network that overlaps the old pods' routes.
            _shell(f"ip route flush dev {LINK} proto boot")
        had_tasks = bool(tasks)
        for name in tasks - seen:
            with suppress(OSError):  # It is still being made, or already gone.
                int((TASKS / name / "init.pid").read_text())
                spec = json.loads((TASKS / name / "config.json").read_text())
                seen.add(name)
                environment = dict(entry.split("=", 1) for entry in spec["process"]["env"])
                if root := environment.get("LAB_BESIDE"):
                    Thread(target=hand_over, args=(TASKS / name, spec, root)).start()


if __name__ == "__main__":
    main()
