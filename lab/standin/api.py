"""A small Kubernetes client. The official one takes too long to import under emulation."""

from __future__ import annotations

import base64
import http.client
import json
import ssl
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import yaml

Object = dict[str, Any]

_KINDS = {
    "v1": "ConfigMap Event Namespace Node PersistentVolume PersistentVolumeClaim Pod Secret "
    "Service ServiceAccount",
    "admissionregistration.k8s.io/v1": "MutatingWebhookConfiguration "
    "ValidatingWebhookConfiguration",
    "apiextensions.k8s.io/v1": "CustomResourceDefinition",
    "apiregistration.k8s.io/v1": "APIService",
    "apps/v1": "DaemonSet Deployment",
    "cdi.kubevirt.io/v1beta1": "CDI DataVolume StorageProfile",
    "discovery.k8s.io/v1": "EndpointSlice",
    "hco.kubevirt.io/v1beta1": "HyperConverged",
    "hostpathprovisioner.kubevirt.io/v1beta1": "HostPathProvisioner",
    "machineconfiguration.openshift.io/v1": "MachineConfig MachineConfigPool",
    "resource.k8s.io/v1": "DeviceClass ResourceClaim ResourceClaimTemplate ResourceSlice",
    "route.openshift.io/v1": "Route",
    "k8s.cni.cncf.io/v1": "NetworkAttachmentDefinition",
    "kubevirt.io/v1": "KubeVirt VirtualMachine VirtualMachineInstance",
    "metallb.io/v1beta1": "IPAddressPool L2Advertisement",
    "networking.k8s.io/v1": "NetworkPolicy",
    "rbac.authorization.k8s.io/v1": "ClusterRole ClusterRoleBinding Role RoleBinding",
    "storage.k8s.io/v1": "StorageClass",
}
VERSIONS = {kind: version for version, kinds in _KINDS.items() for kind in kinds.split()}


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def plural(kind: str) -> str:
    if kind == "NetworkAttachmentDefinition":
        return "network-attachment-definitions"
    name = kind.lower()
    if name.endswith("y"):
        return name[:-1] + "ies"
    return name + ("es" if name.endswith("s") else "s")


def path_of(kind: str, name: str = "", namespace: str | None = None, version: str = "") -> str:
    version = version or VERSIONS[kind]
    parts = ["/api" if version == "v1" else "/apis", version]
    parts += ["namespaces", namespace] if namespace else []
    return "/".join([*parts, plural(kind), name]).rstrip("/")


class Api:
    """Talks to the server in a kubeconfig whose certificates are embedded."""

    def __init__(self, kubeconfig: Path) -> None:
        config = yaml.safe_load(kubeconfig.read_text())
        cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
        self._address = urlsplit(cluster["server"]).netloc
        authority = base64.b64decode(cluster["certificate-authority-data"]).decode()
        self._tls = ssl.create_default_context(cadata=authority)
        self._tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        with tempfile.NamedTemporaryFile(buffering=0) as pair:
            pair.write(base64.b64decode(user["client-certificate-data"]))
            pair.write(base64.b64decode(user["client-key-data"]))
            self._tls.load_cert_chain(pair.name)
        self._local = threading.local()

    def request(
        self, method: str, path: str, body: Any = None, content_type: str = "application/json"
    ) -> Any:
        """Return the answer, decoded if it is JSON."""
        data = None if body is None else json.dumps(body).encode()
        while True:
            kept = vars(self._local).pop("connection", None)
            connection = kept or self._connect(60)
            try:
                connection.request(method, path, data, {"Content-Type": content_type})
                response = connection.getresponse()
                text = response.read().decode()
                break
            except (OSError, http.client.HTTPException) as error:
                connection.close()
                if kept is None:  # otherwise the server had only closed an idle connection
                    raise ConnectionError(f"{method} {path}: {error!r}") from error
        self._local.connection = connection
        is_json = text and "json" in response.getheader("Content-Type", "")
        answer: Any = json.loads(text) if is_json else text
        if response.status >= 400:
            raise ApiError(response.status, answer.get("message", text) if is_json else text)
        return answer

    def watch(self, kind: str, version: str) -> Iterator[tuple[str, Object]]:
        connection = self._connect(None)
        try:
            connection.request("GET", f"{path_of(kind)}?watch=1&resourceVersion={version}")
            response = connection.getresponse()
            if response.status != 200:
                raise ApiError(response.status, response.read().decode())
            for line in response:
                event = json.loads(line)
                yield event["type"], event["object"]
        finally:
            connection.close()

    def get(self, kind: str, name: str, namespace: str | None = None) -> Any:
        """Return the object, or None if it is absent."""
        try:
            return self.request("GET", path_of(kind, name, namespace))
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def list(self, kind: str, namespace: str | None = None, labels: str = "") -> list[Object]:
        path = f"{path_of(kind, '', namespace)}?labelSelector={quote(labels)}"
        return [{"kind": kind, **item} for item in self.request("GET", path)["items"]]

    def create(self, obj: Object) -> Any:
        return self.request("POST", self._path(obj, ""), obj)

    def apply(self, obj: Object, manager: str = "standin") -> Any:
        path = f"{self._path(obj, obj['metadata']['name'])}?fieldManager={manager}&force=true"
        return self.request("PATCH", path, obj, "application/apply-patch+yaml")

    def patch(
        self, kind: str, name: str, namespace: str | None, patch: Any, subresource: str = ""
    ) -> Any:
        """Send a dict as a merge patch and a list as a JSON patch."""
        path = f"{path_of(kind, name, namespace)}/{subresource}".rstrip("/")
        style = "merge" if isinstance(patch, dict) else "json"
        return self.request("PATCH", path, patch, f"application/{style}-patch+json")

    def delete(self, kind: str, name: str, namespace: str | None = None, **options: Any) -> None:
        try:
            self.request("DELETE", path_of(kind, name, namespace), options)
        except ApiError as error:
            if error.status != 404:
                raise

    def _connect(self, timeout: float | None) -> http.client.HTTPSConnection:
        return http.client.HTTPSConnection(self._address, context=self._tls, timeout=timeout)

    @staticmethod
    def _path(obj: Object, name: str) -> str:
        return path_of(obj["kind"], name, obj["metadata"].get("namespace"), obj["apiVersion"])
