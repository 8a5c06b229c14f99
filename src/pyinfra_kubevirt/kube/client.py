"""A Kubernetes client for plain dicts, on the official client's transport.

Only a 404 is taken to mean that an object is absent.
"""

import builtins
import json
import re
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import gevent.pool
import urllib3
from gevent.lock import BoundedSemaphore, RLock
from kubernetes.client import Configuration
from kubernetes.client.exceptions import ApiException
from kubernetes.client.rest import RESTClientObject
from websocket import WebSocketBadStatusException, WebSocketException

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.kube.connection import (
    CONNECTIONS,
    ByteStream,
    Dial,
    ForwardedPort,
    exec_streams,
    pool_manager,
)
from pyinfra_kubevirt.kube.credentials import Credentials, authorization
from pyinfra_kubevirt.kube.errors import UNREACHABLE, ApiError
from pyinfra_kubevirt.kube.ownership import FIELD_MANAGER
from pyinfra_kubevirt.kube.read_cache import ReadCache
from pyinfra_kubevirt.kube.restarts import Restarts
from pyinfra_kubevirt.objects import Object, Ref

T = TypeVar("T")
R = TypeVar("R")

_BROKEN = (OSError, urllib3.exceptions.HTTPError, ApiException, WebSocketException)
_LONGEST_PAUSE = 2
_ESCAPED = re.compile(r"[\x7f-\uffff]")


def concurrently(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`map`, with requests in flight together. The first refusal is raised once all have ended."""

    def attempt(item: T) -> R | Refusal:
        try:
            return function(item)
        except Refusal as refusal:
            return refusal

    pool = gevent.pool.Pool(CONNECTIONS)
    try:
        outcomes = [task.get() for task in [pool.spawn(attempt, item) for item in items]]
    finally:
        pool.kill(block=False)
    results = []
    for outcome in outcomes:
        if isinstance(outcome, Refusal):
            raise outcome
        results.append(outcome)
    return results


class Client:
    def __init__(
        self,
        credentials: Credentials,
        dial: Dial,
        *,
        progress: Callable[[str], None] = lambda _: None,
        patience: float = 0,
    ) -> None:
        self.progress = progress
        self.patience = patience
        """Seconds for which a temporary fault is retried."""
        self.credentials = credentials
        self.read_cache = ReadCache()
        self._restarts = Restarts()
        self._dial = dial
        self._origin = credentials.url
        self._rest = RESTClientObject(Configuration())
        self.limit_connections(CONNECTIONS)
        self._resources: dict[str, dict[str, Object]] = {}
        self._discovering: dict[str, RLock] = {}

    def limit_connections(self, count: int) -> None:
        self._connections = count
        self.spare_watches = BoundedSemaphore(count // 2)
        """Limits the watches that only save polling, to leave connections for requests."""
        self._new_pool()

    def _new_pool(self) -> None:
        self._rest.pool_manager.clear()
        self._rest.pool_manager = pool_manager(
            self.credentials, self._dial, self._connections, self._restarts.note_break
        )

    def wait_until_serving(self) -> None:
        """Wait until the API server is ready. Before that it gives wrong answers, such as 403."""
        self._retrying(lambda: self._send("GET", "/readyz").data)
        self._restarts.note_ready()

    def probe_readiness(self) -> None:
        """Ask once whether the server is ready. If it is, later 404s need no second request."""
        self._restarts.unreadiness(self._ask, 404)

    def serves(self, api_version: str, kind: str) -> bool:
        return self._resource(api_version, kind) is not None

    def definition(self, ref: Ref) -> Object | None:
        """Return the CRD of this object's kind, or None for a built-in kind."""
        plural = self._path(ref.api_version, ref.kind, None).rpartition("/")[2]
        name = f"{plural}.{ref.api_version.partition('/')[0]}"
        return self.get(Ref("apiextensions.k8s.io/v1", "CustomResourceDefinition", name))

    def get(self, ref: Ref) -> Object | None:
        if self._has_listed(ref.api_version, ref.kind):
            listed = self.list(ref.api_version, ref.kind, ref.namespace or "default")
            return next((each for each in listed if each["metadata"]["name"] == ref.name), None)
        try:
            return self.request("GET", self._path_of(ref), subject=str(ref))
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def list(
        self,
        api_version: str,
        kind: str,
        namespace: str | None = None,
        labels: str = "",
        fields: str = "",
    ) -> builtins.list[Object]:
        query = {"labelSelector": labels, "fieldSelector": fields}
        place = namespace if labels or fields or not self._has_listed(api_version, kind) else None
        try:
            items = self.field(self._path(api_version, kind, place), "items", query)
        except ApiError as error:
            if error.status == 404:
                return []
            raise
        return [
            {"apiVersion": api_version, "kind": kind, **item}
            for item in items or []
            if namespace is None or item["metadata"].get("namespace", namespace) == namespace
        ]

    def field(self, path: str, key: str, query: dict[str, str] | None = None) -> Any:
        """Read a field that every API server includes in its answer at `path`."""
        answer = self.request("GET", path, query=query)
        if key not in answer:
            raise ApiError(200, f"it has no `{key}`", f"GET {path}")
        return answer[key]

    def _has_listed(self, api_version: str, kind: str) -> bool:
        is_known = kind in self._resources.get(api_version, {})
        return is_known and self.read_cache.has(self._path(api_version, kind, None))

    def apply(self, obj: Object, *, dry_run: bool = False, manager: str = FIELD_MANAGER) -> Object:
        ref = Ref.of(obj)
        query = {"fieldManager": manager, "force": "true", "dryRun": "All" * dry_run}
        return self.request(
            "PATCH",
            self._path_of(ref),
            _as_yaml(obj),
            query=query,
            content_type="application/apply-patch+yaml",
            subject=str(ref),
        )

    def create(self, obj: Object) -> Object:
        ref = Ref.of(obj)
        path = self._path(ref.api_version, ref.kind, ref.namespace or "default")
        query = {"fieldManager": FIELD_MANAGER, "fieldValidation": "Strict"}
        return self.request("POST", path, obj, query=query, subject=str(ref))

    def patch(
        self, ref: Ref, merge_patch: Object, *, dry_run: bool = False, subresource: str = ""
    ) -> Object:
        return self.request(
            "PATCH",
            self._path_of(ref) + (subresource and f"/{subresource}"),
            merge_patch,
            query={"fieldManager": f"{FIELD_MANAGER}-patch", "dryRun": "All" * dry_run},
            content_type="application/merge-patch+json",
            subject=str(ref),
        )

    def delete(self, ref: Ref) -> None:
        try:
            options = {"propagationPolicy": "Background"}
            self.request("DELETE", self._path_of(ref), options, subject=str(ref))
        except ApiError as error:
            if error.status != 404:
                raise

    def logs(self, namespace: str, pod: str, container: str, tail: int | None = None) -> str:
        """Return a container's log. A container that has not started has none; ask again later."""
        path = f"{self._path('v1', 'Pod', namespace)}/{pod}/log"
        query = {"container": container, "tailLines": str(tail or "")}
        log = self._retrying(lambda: self._send("GET", path, query=query).data, via_kubelet=True)
        return log.decode(errors="replace")

    def download(self, path: str) -> bytes:
        return self._retrying(lambda: self._send("GET", path).data, via_kubelet=True)

    def follow_log(self, pod: Ref, container: str, tail: int) -> Generator[bytes, None, None]:
        """Connect at once, and give a log's last lines and then each new one, until a break."""
        query = {"container": container, "tailLines": str(tail), "follow": "true"}
        return _lines(self._send("GET", f"{self._path_of(pod)}/log", query=query, stream=300))

    def exec(self, namespace: str, pod: str, container: str, command: builtins.list[str]) -> str:
        """Run a command in a pod and return its output.

        It is retried, so must be safe to repeat.
        """
        query = {"container": container, "command": command, "stdout": "true", "stderr": "true"}
        path = f"{self._path('v1', 'Pod', namespace)}/{pod}/exec?{urlencode(query, doseq=True)}"
        subject = f"running `{command[0]}` in pod {namespace}/{pod}"
        output, errors, status = self._over_websocket(exec_streams, path, subject)
        if json.loads(status or b"{}").get("status") != "Success":
            raise ApiError.from_body(500, errors or status, subject)
        return output.decode(errors="replace")

    def forward(self, pod: Ref, port: int) -> ForwardedPort:
        path = f"{self._path_of(pod)}/portforward?ports={port}"
        return self._over_websocket(ForwardedPort, path, f"forwarding a port of {pod}")

    def stream(self, path: str, subject: str) -> ByteStream:
        return self._over_websocket(ByteStream, path, subject)

    def _over_websocket(
        self, use: Callable[[Credentials, Dial, str], T], path: str, subject: str
    ) -> T:
        def attempt() -> T:
            try:
                return use(self.credentials, self._dial, self._origin + path)
            except WebSocketBadStatusException as error:
                body = error.resp_body or str(error).encode()
                raise ApiError.from_body(error.status_code, body, subject) from None
            except _BROKEN as error:
                raise ApiError(502, str(error), subject) from None

        return self._retrying(attempt, via_kubelet=True)

    def watch(
        self,
        api_version: str,
        kind: str,
        namespace: str | None = None,
        *,
        fields: str = "",
        labels: str = "",
        seconds: int = 300,
    ) -> Iterator[tuple[str, Object]]:
        """Yield the present objects as ADDED, then changes. Ends quietly on a break or expiry."""
        query = {"fieldSelector": fields, "labelSelector": labels, "timeoutSeconds": str(seconds)}
        # Without this the server first waits for its cache to catch up with etcd. With an older
        # etcd and a kind that has not changed lately, it gives up after three seconds.
        query["resourceVersion"] = "0"
        try:
            path = self._path(api_version, kind, namespace)
            response = self._send("GET", path, query={"watch": "true", **query}, stream=seconds)
        except ApiError:
            return
        with closing(_lines(response)) as lines, suppress(ValueError, LookupError, TypeError):
            for event in map(json.loads, lines):
                if event["type"] == "ERROR":
                    return
                yield event["type"], event["object"]

    def request(
        self,
        method: str,
        path: str,
        body: Object | bytes | None = None,
        *,
        query: dict[str, str] | None = None,
        content_type: str = "application/json",
        subject: str = "",
    ) -> Object:
        def read() -> Object:
            data = self._retrying(
                lambda: self._send(method, path, body, query, content_type, subject).data
            )
            # A start or a stop is answered with no body.
            if method == "PUT" and not data.strip():
                return {}
            with suppress(ValueError, RecursionError):
                if isinstance(answer := json.loads(data), dict):
                    return answer
            kind = "an HTML page" if data.lstrip().startswith(b"<") else "not a JSON object"
            raise ApiError(200, f"it is {kind}", subject or f"{method} {path}")

        if method == "GET":
            return self.read_cache.answer(_with_query(path, query), read)
        if not (query or {}).get("dryRun"):
            self.read_cache.end()
        return read()

    def _retrying(self, attempt: Callable[[], T], *, via_kubelet: bool = False) -> T:
        """Call `attempt`, and retry through faults and restarts for as long as `patience` allows.

        An answer that a starting server might give is final only when it is given again after the
        server has said that it is ready. So is any failure to reach a pod through its kubelet,
        since that node may be down for good.
        """
        wait = self._waiter()
        is_confirmed = False
        while True:
            sent_at = time.monotonic()
            try:
                return attempt()
            except ApiError as error:
                if error.is_transient:
                    self._restarts.note_break()
                if error.is_transient and not via_kubelet:
                    is_confirmed = False
                    wait(error)
                    continue
                if is_confirmed or not (
                    error.is_transient or self._restarts.doubts(error, sent_at)
                ):
                    raise
                status = 500 if error.is_transient else error.status
            while reason := self._restarts.unreadiness(self._ask, status):
                wait(reason)
            is_confirmed = True

    def _waiter(self) -> Callable[[ApiError], None]:
        """A function that pauses ever longer, and raises its argument once patience is spent."""
        deadline = time.monotonic() + self.patience
        pause = 0.1

        def wait(error: ApiError) -> None:
            nonlocal pause
            if time.monotonic() > deadline:
                raise error
            self.progress(f"waiting for the API server: {error.message[:200]}")
            time.sleep(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)

        return wait

    def _ask(self, path: str) -> None:
        # A credential plugin may open a browser, so polling must not run it again and again.
        self._send("GET", path, may_renew=False)

    def _send(
        self,
        method: str,
        path: str,
        body: Object | bytes | None = None,
        query: dict[str, str] | None = None,
        content_type: str = "application/json",
        subject: str = "",
        stream: int = 0,
        may_renew: bool = True,
    ) -> urllib3.BaseHTTPResponse:
        identity = self.credentials.current()
        if self._rest.pool_manager.connection_pool_kw["ssl_context"] is not self.credentials.tls:
            # Open connections would go on presenting the certificate that they began with.
            self._new_pool()
        headers = {
            "Accept": "application/json, */*",
            "Content-Type": content_type,
            "User-Agent": FIELD_MANAGER,
            **authorization(identity),
        }
        try:
            response: urllib3.BaseHTTPResponse = self._rest.request(
                method,
                self._origin + _with_query(path, query),
                headers=headers,
                body=body,
                _request_timeout=(60, stream + 90),
            ).response
            if not stream or response.status >= 300:
                data = response.data
        except _BROKEN as error:
            cause = error.args[-1] if isinstance(error, urllib3.exceptions.ProtocolError) else error
            raise ApiError(UNREACHABLE, " ".join(str(cause).split()), subject) from None
        if response.status == 401 and may_renew and self.credentials.renew(identity):
            return self._send(method, path, body, query, content_type, subject, stream, False)
        if response.status >= 300:
            raise ApiError.from_body(response.status, data, subject or f"{method} {path}")
        return response

    def _path_of(self, ref: Ref) -> str:
        collection = self._path(ref.api_version, ref.kind, ref.namespace or "default")
        return f"{collection}/{quote(ref.name, safe=':')}"

    def _path(self, api_version: str, kind: str, namespace: str | None) -> str:
        resource = self._resource(api_version, kind)
        if resource is None:
            raise ApiError(404, "it has no such kind", f"{kind} in {api_version}")
        place = f"/namespaces/{namespace}" if namespace and resource["namespaced"] else ""
        return f"{_root(api_version)}{place}/{resource['name']}"

    def _resource(self, api_version: str, kind: str) -> Object | None:
        # A miss is never remembered: an operator may add the kind at any moment.
        with self._discovering.setdefault(api_version, RLock()):
            if kind not in self._resources.get(api_version, {}):
                try:
                    listed = self.field(_root(api_version), "resources")
                except ApiError as error:
                    if error.status != 404:
                        raise
                    return None
                self._resources[api_version] = {
                    each["kind"]: each for each in listed or [] if "/" not in each["name"]
                }
        return self._resources[api_version].get(kind)


def _lines(response: urllib3.BaseHTTPResponse) -> Generator[bytes, None, None]:
    """Yield each whole line as it arrives. Ends quietly on a break."""
    try:
        pending = b""
        for chunk in response.stream(None):
            *lines, pending = (pending + chunk).split(b"\n")
            yield from lines
    except _BROKEN:
        return
    finally:
        response.close()
        response.release_conn()


def _as_yaml(obj: Object) -> bytes:
    """Encode an object as JSON that the server's YAML parser can read.

    That parser rejects the surrogate pairs with which JSON normally escapes an emoji.
    """
    text = json.dumps(obj, ensure_ascii=False)
    return _ESCAPED.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode()


def _with_query(path: str, query: dict[str, str] | None) -> str:
    given = urlencode({key: value for key, value in (query or {}).items() if value})
    return f"{path}?{given}" if given else path


def _root(api_version: str) -> str:
    return f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"
