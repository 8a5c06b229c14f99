"""A deploy that waits until we let it go on: its Service lacks a load balancer address."""

import subprocess
from pathlib import Path

from lab.rig.rig import Rig
from lab.rig.running import finish, wait_until

_DEPLOY = """
from pyinfra_kubevirt.operations import manifest

metadata = {"name": %r, "namespace": "default"}
spec = {"type": "LoadBalancer", "ports": [{"port": 80}]}
service = {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}
manifest.apply(name="Wait for an address", objects=[service])
config_map = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}
manifest.apply(name="Go on", objects=[config_map])
"""


def gate(folder: Path, name: str) -> Path:
    """Write the deploy. Once through, it makes a ConfigMap of the same name."""
    path = folder / f"{name}.py"
    path.write_text(_DEPLOY % name)
    return path


def wait_for_watch(rig: Rig, run: "subprocess.Popen[str]", name: str) -> None:
    watch = f"watch services default/{name}"
    wait_until(lambda: run.poll() is not None or watch in rig.requests(), "the watch")
    if run.poll() is not None:
        raise RuntimeError(f"the run did not wait:\n{finish(run).output}")


def give_address(rig: Rig, name: str) -> None:
    ready = {"status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}}}
    rig.api.patch("Service", name, "default", ready, "status")
