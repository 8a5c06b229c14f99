"""A small HTTPS server with routes."""

import json
import logging
import re
import ssl
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import parse_qs, urlsplit

from lab.standin.api import ApiError, Object

log = logging.getLogger("standin")

# "METHOD /path" as a regular expression, and a function of the request and the groups matched.
Routes = dict[str, Callable[..., None]]


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "Server"

    @property
    def query(self) -> dict[str, list[str]]:
        return parse_qs(urlsplit(self.path).query)

    def json(self) -> Any:
        return json.loads(b"".join(self.body) or "{}")

    def answer(self, status: int, content: Object | str = "") -> None:
        for _ in self.body:  # what is left would be taken for the next request
            pass
        is_text = isinstance(content, str)
        data = (str(content) if is_text else json.dumps(content)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/plain" if is_text else "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self) -> None:
        self.body = self._read_body()
        try:
            for pattern, handle in self.server.routes.items():
                if match := re.fullmatch(pattern, f"{self.command} {urlsplit(self.path).path}"):
                    handle(self, *match.groups())
                    return
            raise ApiError(404, "the server could not find the requested resource")
        except ApiError as error:
            reason = {404: "NotFound", 409: "Conflict"}.get(error.status, "BadRequest")
            status = {"apiVersion": "v1", "kind": "Status", "status": "Failure", "reason": reason}
            self.answer(error.status, {**status, "code": error.status, "message": str(error)})

    do_PATCH = do_POST = do_PUT = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _read_body(self) -> Iterator[bytes]:
        if self.headers.get("Transfer-Encoding") != "chunked":
            yield from self._read(int(self.headers.get("Content-Length", 0)))
            return
        while size := int(self.rfile.readline(), 16):
            yield from self._read(size)
            self.rfile.readline()
        self.rfile.readline()

    def _read(self, size: int) -> Iterator[bytes]:
        while size:
            if not (data := self.rfile.read(min(size, 2**20))):
                raise ConnectionError("unexpected EOF")
            size -= len(data)
            yield data


class Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, address: tuple[str, int], pair: tuple[Path, Path], routes: Routes) -> None:
        super().__init__(address, Request)
        self.routes = routes
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(*pair)
        self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, args=(3600,), daemon=True).start()

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.info("serving %s", client_address, exc_info=True)


def discovery(group_version: str, resources: dict[str, str], namespaced: bool = True) -> Routes:
    """The route by which the API server learns that an aggregated API is up."""
    listed = [
        {"name": name, "singularName": "", "namespaced": namespaced, "kind": kind, "verbs": ["get"]}
        for name, kind in resources.items()
    ]
    document = {"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": group_version}
    document_with_list: Object = {**document, "resources": listed}
    return {f"GET /apis/{group_version}/?": lambda request: request.answer(200, document_with_list)}
