"""Streams an image from the controller to CDI, in constant memory."""

import hashlib
import socket
import ssl
from collections.abc import Iterator
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from urllib.parse import urlsplit

import gevent

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.objects import Object, Ref, dig, is_true
from pyinfra_kubevirt.operations._upload_proxy import ENDPOINT, Proxy, await_proxy, new_token
from pyinfra_kubevirt.runtime import Session
from pyinfra_kubevirt.runtime.tunnel import as_socket
from pyinfra_kubevirt.settings.guest_values import size_shown

_CHUNK = 1 << 20
_CONNECT_SECONDS = 30
_ROUTER_CA = Ref("v1", "ConfigMap", "default-ingress-cert", "openshift-config-managed")


def sha256(session: Session, path: Path) -> str:
    """Empty if the file cannot be read."""
    digest = hashlib.sha256()
    try:
        for chunk in _chunks(session, path, path.stat().st_size, "hashing"):
            digest.update(chunk)
    except OSError:
        return ""
    return digest.hexdigest()


def upload(session: Session, path: Path, volume: Ref) -> None:
    proxy = await_proxy(session, volume)
    try:
        host, sock = _by_route(session, proxy) or _by_api_server(session, proxy)
        with closing(HTTPConnection(host)) as connection:
            connection.sock = sock
            sock.settimeout(session.settings.wait_timeout)
            failure = _post(session, connection, path, new_token(session, volume))
    except (OSError, HTTPException) as error:
        failure = str(error)
    if failure:
        raise Refusal.of(
            "upload-failed",
            f"uploading {path} to CDI failed: {failure}",
            "Mend the cause above and run again: the transfer starts afresh.",
        )


def _post(session: Session, connection: HTTPConnection, path: Path, token: str) -> str:
    size = path.stat().st_size
    headers = {"Authorization": f"Bearer {token}", "Content-Length": str(size)}
    # A server that refuses says why and hangs up, without reading the rest.
    with suppress(ConnectionError, ssl.SSLError):
        connection.request("POST", ENDPOINT, _chunks(session, path, size, "uploading"), headers)
    answer = connection.getresponse()
    said = answer.read(500).decode(errors="replace").strip()
    return "" if answer.status == 200 else f"HTTP {answer.status} {said}"


def _chunks(session: Session, path: Path, size: int, doing: str) -> Iterator[bytes]:
    with path.open("rb") as file:
        while (done := file.tell()) < size:
            session.progress(f"{doing} {path}: {100 * done // size}% of {size_shown(size)}")
            if not (chunk := file.read(min(_CHUNK, size - done))):
                raise OSError("the file shrank while it was being read")
            # A fast disk and link never block, and the progress line needs a turn.
            gevent.sleep(0)
            yield chunk


def _by_route(session: Session, proxy: Proxy) -> tuple[str, socket.socket] | None:
    """On OpenShift, CDI's operator makes a Route. It spares the API server the traffic."""
    client, service = session.cluster, Ref.of(proxy.service)
    route = client.get(Ref("route.openshift.io/v1", "Route", service.name, service.namespace))
    admitted = [
        ingress["host"]
        for ingress in dig(route, "status", "ingress", default=[])
        if is_true({"status": ingress}, "Admitted")
    ]
    if not admitted:
        return None
    url, tls = urlsplit(f"https://{admitted[0]}"), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.load_default_certs()
    try:
        if router := dig(client.get(_ROUTER_CA), "data", "ca-bundle.crt"):
            tls.load_verify_locations(cadata=router)
        with socket.create_connection((url.hostname, url.port or 443), _CONNECT_SECONDS) as raw:
            sock = tls.wrap_socket(raw, server_hostname=url.hostname)
    except OSError as error:
        session.log(f"The Route {url.netloc} cannot be used from here: {error}")
        return None
    session.log(f"Uploading through the Route {url.netloc}")
    return url.netloc, sock


def _by_api_server(session: Session, proxy: Proxy) -> tuple[str, socket.socket]:
    """A forwarded port, since the API server's own service proxy drops the upload's token."""
    client, spec = session.cluster, proxy.service["spec"]
    labels = ",".join(f"{key}={value}" for key, value in spec["selector"].items())
    pods = client.list("v1", "Pod", Ref.of(proxy.service).namespace, labels)
    pod = next((each for each in pods if is_true(each, "Ready")), None)
    if pod is None:
        raise OSError("CDI's upload proxy has no ready pod")
    session.log("Uploading through the API server")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.load_verify_locations(cadata=proxy.authority)
    port = client.forward(Ref.of(pod), _pod_port(pod, spec["ports"][0]["targetPort"]))
    try:
        with as_socket(port) as raw:
            raw.settimeout(_CONNECT_SECONDS)
            return proxy.host, tls.wrap_socket(raw, server_hostname=proxy.host)
    except OSError as error:
        raise OSError(port.error or str(error)) from None


def _pod_port(pod: Object, target: int | str) -> int:
    ports = [port for each in pod["spec"]["containers"] for port in each.get("ports", [])]
    return int(next((p["containerPort"] for p in ports if p.get("name") == target), target))
