"""A run over an awkward or failing path to the host and the API server."""

import pytest

from lab.rig import wait_until
from lab.rig.relay import Relay
from lab.rig.running import finish
from tests.rig.expect import succeeded
from tests.rig.known_hosts import also_at

KEYS = "/etc/ssh/authorized_keys"
GATE = """
from pyinfra_kubevirt.operations import manifest

metadata = {"name": %r, "namespace": "default"}
spec = {"type": "LoadBalancer", "ports": [{"port": 80}]}
service = {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}
manifest.apply(name="Wait for an address", objects=[service])
config_map = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}
manifest.apply(name="Go on", objects=[config_map])
"""


@pytest.fixture
def in_the_middle_of_a_wait(rig, tmp_path):
    """Start a run, do something while it watches a Service, then let the Service become ready."""

    def run(name, disturb, **data):
        (tmp_path / "deploy.py").write_text(GATE % name)
        process = rig.start("pyinfra", "-y", rig.inventory(**data), tmp_path / "deploy.py")
        wait_until(
            lambda: (
                process.poll() is not None or f"watch services default/{name}" in rig.requests()
            ),
            "the watch",
        )
        assert process.poll() is None, finish(process).output
        disturb()
        ready = {"status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}}}
        rig.api.patch("Service", name, "default", ready, "status")
        succeeded(finish(process))
        assert rig.api.get("ConfigMap", name, "default")

    return run


def test_ssh_drops(rig, in_the_middle_of_a_wait, tmp_path):
    host = rig.hosts[0]
    before = len(host.commands())
    with Relay((host.address, host.port)) as relay:
        known = also_at(host, relay.port, tmp_path)
        data = {"ssh_port": relay.port, "ssh_known_hosts_file": known}
        in_the_middle_of_a_wait("dropped", relay.cut, **data)
    assert len([command for command in host.commands()[before:] if "holder=" in command]) == 2


def test_the_host_is_behind_a_jump_host(rig, in_the_middle_of_a_wait, tmp_path):
    host, config = rig.hosts[0], tmp_path / "ssh_config"
    with Relay((host.address, host.port)) as jump:
        known = also_at(host, jump.port, tmp_path)
        config.write_text(
            f"Host jump\n HostName {jump.address}\n Port {jump.port}\n User ubuntu\n"
            f" IdentityFile {host.data['ssh_key']}\n UserKnownHostsFile {known}\n"
            f"Host {host.address}\n ProxyJump jump\n"
        )
        data = {"ssh_config_file": str(config), "ssh_known_hosts_file": known}
        in_the_middle_of_a_wait("jumped", lambda: None, **data)
        assert jump.connections == 1


def test_sshd_forbids_forwarding(rig, in_the_middle_of_a_wait, tmp_path):
    host = rig.hosts[0]
    key = host.path(KEYS).read_text()
    host.write(KEYS, f"no-port-forwarding {key}")
    try:
        in_the_middle_of_a_wait("relayed", lambda: None)
        # More requests at once than sshd allows sessions.
        succeeded(
            rig.pyinfra("deploys/s03_storage.py", "deploys/s04_kubevirt.py", "deploys/s06_gpu.py")
        )
    finally:
        host.write(KEYS, key)
    assert any("/dev/tcp" in command for command in host.commands())


def test_the_api_server_restarts(rig, in_the_middle_of_a_wait):
    in_the_middle_of_a_wait("restarted", rig.server.restart)
