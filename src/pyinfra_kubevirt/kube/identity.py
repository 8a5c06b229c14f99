"""Who we are to the API server: a certificate or a token, fixed or from an exec plugin."""

import base64
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass, field
from datetime import datetime
from math import inf
from pathlib import Path

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.kube.kubeconfig import Context, Unusable, material, read
from pyinfra_kubevirt.objects import Object, dig

_TOKEN_FILE_SECONDS = 60
# Long enough for a person to finish a login in the browser.
_PLUGIN_SECONDS = 300
_UNSUPPORTED = {
    "auth-provider": "auth-provider, which exec plugins have replaced",
    "username": "a user name and password, which Kubernetes no longer accepts",
    "as": "impersonation",
}


@dataclass(frozen=True)
class Identity:
    token: str = field(default="", repr=False)
    certificate: bytes = b""
    key: bytes = field(default=b"", repr=False)
    expires: float = inf

    def __post_init__(self) -> None:
        # http.client would quote a token that it cannot send.
        if not (self.token.isascii() and self.token.isprintable()):
            raise Unusable("its token holds a line break or a character outside ASCII")
        if bool(self.certificate) != bool(self.key):
            raise Unusable("a client certificate and its key must be given together")


def is_renewable(context: Context) -> bool:
    return bool(context.user.get("exec") or context.user.get("tokenFile"))


def identify(context: Context) -> Identity:
    user = context.user
    for key, what in _UNSUPPORTED.items():
        if user.get(key):
            raise Unusable(f"its user relies on {what}")
    certificate = material(user, "client-certificate") or b""
    private_key = material(user, "client-key") or b""
    if user.get("tokenFile"):
        token = read(Path(user["tokenFile"])).decode(errors="replace").strip()
        return Identity(token, certificate, private_key, time.time() + _TOKEN_FILE_SECONDS)
    if user.get("exec") and not (certificate or user.get("token")):
        return _from_plugin(user["exec"], context.cluster)
    return Identity(str(user.get("token") or "").strip(), certificate, private_key)


def _from_plugin(plugin: Object, cluster: Object) -> Identity:
    output = _run(plugin, cluster)
    try:
        answer = json.loads(output)
        if answer["apiVersion"] != plugin.get("apiVersion"):
            raise _failed(plugin, f"answers in another version than {plugin.get('apiVersion')}")
        status = answer["status"]
        expiry = status.get("expirationTimestamp")
        identity = Identity(
            status.get("token") or "",
            (status.get("clientCertificateData") or "").encode(),
            (status.get("clientKeyData") or "").encode(),
            datetime.fromisoformat(expiry).timestamp() if expiry else inf,
        )
    except (AttributeError, LookupError, TypeError, ValueError):
        raise _failed(plugin, "printed something that is not an ExecCredential") from None
    if not (identity.token or identity.certificate):
        raise _failed(plugin, "gave neither a token nor a certificate")
    return identity


def _run(plugin: Object, cluster: Object) -> bytes:
    is_interactive = plugin.get("interactiveMode") != "Never" and os.isatty(0)
    if plugin.get("interactiveMode") == "Always" and not is_interactive:
        raise _failed(plugin, "needs a terminal")
    spec: Object = {"interactive": is_interactive}
    if plugin.get("provideClusterInfo"):
        spec["cluster"] = _cluster_info(cluster)
    request = {"apiVersion": plugin.get("apiVersion"), "kind": "ExecCredential", "spec": spec}
    given = {str(dig(each, "name")): str(dig(each, "value")) for each in plugin.get("env") or []}
    try:
        done = subprocess.run(
            [plugin["command"], *map(str, plugin.get("args") or [])],
            env={**os.environ, **given, "KUBERNETES_EXEC_INFO": json.dumps(request)},
            stdin=None if is_interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            # As with kubectl: this is where a plugin asks its user to log in.
            stderr=sys.__stderr__,
            timeout=_PLUGIN_SECONDS,
        )
    except OSError as error:
        hint = plugin.get("installHint") or ""
        raise _failed(plugin, f"cannot be run: {error.strerror}\n{hint}".strip()) from None
    except subprocess.TimeoutExpired:
        raise _failed(plugin, f"gave no answer in {_PLUGIN_SECONDS} seconds") from None
    if done.returncode:
        raise _failed(plugin, f"exited with status {done.returncode}")
    return done.stdout


def _cluster_info(cluster: Object) -> Object:
    keys = ("server", "tls-server-name", "insecure-skip-tls-verify", "proxy-url")
    info = {key: cluster[key] for key in keys if key in cluster}
    if authority := material(cluster, "certificate-authority"):
        info["certificate-authority-data"] = base64.b64encode(authority).decode()
    for each in cluster.get("extensions") or []:
        if dig(each, "name") == "client.authentication.k8s.io/exec":
            info["config"] = dig(each, "extension")
    return info


def _failed(plugin: Object, problem: str) -> Refusal:
    return Refusal.of(
        "credential-plugin-failed",
        f"the kubeconfig's plugin `{plugin['command']}` {problem}",
        "Log in until `kubectl get nodes` works with the same kubeconfig and context.",
    )
