"""An API server that is busy, forgetful, restarting or waiting for a webhook."""

import json
import socket
from base64 import b64encode
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from lab.rig import wait_until
from lab.rig.gate import give_address
from lab.rig.running import finish
from lab.standin import web
from lab.standin.objects import new, webhook
from pyinfra_kubevirt.kube.client import Client
from pyinfra_kubevirt.kube.credentials import Credentials
from pyinfra_kubevirt.kube.errors import ApiError
from pyinfra_kubevirt.objects import Ref
from tests.rig.expect import succeeded
from tests.rig.remote import inventory

DEPLOY = """
from pyinfra_kubevirt.operations import manifest

manifest.apply(name="Apply", objects=[%r])
"""


@pytest.fixture
def apply(rig, tmp_path):
    def start(obj, **data):
        (tmp_path / "deploy.py").write_text(DEPLOY % obj)
        return rig.start("pyinfra", "-y", inventory(rig, **data), tmp_path / "deploy.py")

    return start


def test_429_503_and_an_expired_watch_are_ridden_out(rig, apply, tmp_path):
    """A front for the real server refuses each request twice, and lets every watch expire."""
    seen = Counter()

    def answer(request):
        body = request.json()
        if "watch" in request.query:
            seen["watch"] += 1
            expired = {"type": "ERROR", "object": {"kind": "Status", "code": 410}}
            return request.answer(200, json.dumps(expired) + "\n")
        seen[request.command, request.path] += 1
        if status := {1: 429, 2: 503}.get(seen[request.command, request.path]):
            return request.answer(status, "try again later")
        kind = request.headers["Content-Type"]
        return request.answer(
            200, rig.api.request(request.command, request.path, body or None, kind)
        )

    address = rig.server.address
    front = web.Server((address, 0), rig.server.authority.issue("front", address), {".*": answer})
    config = yaml.safe_load(rig.server.kubeconfig.read_text())
    config["clusters"][0]["cluster"]["server"] = f"https://{address}:{front.server_address[1]}"
    (tmp_path / "config").write_text(yaml.safe_dump(config))

    spec = {"type": "LoadBalancer", "ports": [{"port": 80}]}
    run = apply(new("Service", "busy", "default", spec=spec), kubeconfig=str(tmp_path / "config"))
    wait_until(lambda: seen["watch"] >= 2 or run.poll() is not None, "a second watch")
    assert run.poll() is None, finish(run).output
    give_address(rig, "busy")
    succeeded(finish(run))


def test_a_webhook_that_is_not_up_yet_is_waited_for(rig, apply):
    hook = webhook("early", "absent", "default", {"Deployment": "CREATE"})
    hook["webhooks"][0] |= {"name": "early.example.com"}
    hook["webhooks"][0]["rules"] = [
        {
            "apiGroups": [""],
            "apiVersions": ["v1"],
            "operations": ["CREATE"],
            "resources": ["secrets"],
        }
    ]
    rig.api.create(hook)
    run = apply(new("Secret", "patient", "default"))
    wait_until(lambda: rig.writes().count("patch secrets default/patient") >= 2, "a retry")
    assert rig.api.get("Secret", "patient", "default") is None
    rig.api.delete("ValidatingWebhookConfiguration", "early")
    succeeded(finish(run))
    assert rig.api.get("Secret", "patient", "default")


def test_a_real_restart_neither_denies_an_administrator_nor_hides_an_object(rig):
    """kubeadm's administrator has its rights from a role, which a new server has yet to load."""
    rbac = "rbac.authorization.k8s.io"
    rig.api.create(
        {
            "apiVersion": f"{rbac}/v1",
            "kind": "ClusterRoleBinding",
            "metadata": {"name": "admins"},
            "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": "cluster-admin"},
            "subjects": [{"apiGroup": rbac, "kind": "Group", "name": "admins"}],
        }
    )

    def client_in(group):
        certificate, key = rig.server.authority.issue(group, group=group)
        config = yaml.safe_load(rig.server.kubeconfig.read_text())
        config["users"][0]["user"] = {
            "client-certificate-data": b64encode(certificate.read_bytes()).decode(),
            "client-key-data": b64encode(key.read_bytes()).decode(),
        }
        credentials = Credentials.from_kubeconfig(yaml.safe_dump(config), origin="the rig")
        return Client(credentials, lambda *address: socket.create_connection(address), patience=90)

    client, gadget = client_in("admins"), Ref("example.com/v1", "Gadget", "one")
    schema = {"openAPIV3Schema": {"type": "object"}}
    spec = {
        "group": "example.com",
        "scope": "Cluster",
        "names": {"kind": "Gadget", "plural": "gadgets"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }
    definition = Ref("apiextensions.k8s.io/v1", "CustomResourceDefinition", "gadgets.example.com")
    client.apply(definition.stub(spec=spec))
    wait_until(lambda: client.serves("example.com/v1", "Gadget"), "the new kind")
    client.apply(gadget.stub())
    with ThreadPoolExecutor(1) as background:
        restart = background.submit(rig.server.restart)
        while not restart.done():
            assert client.get(gadget)
        restart.result()
    with pytest.raises(ApiError, match="api-denied"):
        client_in("strangers").get(gadget)


def test_a_watch_gives_the_objects_of_a_kind_that_has_not_changed_lately(rig):
    rig.api.create(new("ConfigMap", "a-later-write", "default"))
    credentials = Credentials.from_kubeconfig(rig.server.kubeconfig.read_text(), origin="the rig")
    client = Client(credentials, lambda *address: socket.create_connection(address))
    change, node = next(client.watch("v1", "Node"))
    assert (change, node["metadata"]["name"]) == ("ADDED", "gpu1")
