"""The guest's own mirror, on its loopback: apt repositories and a read-only image registry.

An image that the lab did not build is answered with the stand-in image.
"""

import hashlib
import re
import socket
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

ROOT = Path("/srv/lab")
REGISTRY = re.compile(r"/v2/(?:.*/)?(?P<name>[^/]+)/(?P<kind>manifests|blobs)/(?P<reference>[^/]+)")
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
SYSTEMD_SOCKET = 3


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_HEAD(self) -> None:
        self._send_head()

    def do_GET(self) -> None:
        if path := self._send_head():
            with path.open("rb") as content:
                self.connection.sendfile(content)

    def _send_head(self) -> Path | None:
        wanted = unquote(urlsplit(self.path).path)
        image = REGISTRY.fullmatch(wanted)
        path = (_registry_file(image) if image else ROOT / wanted.lstrip("/")).resolve()
        found = path.is_relative_to(ROOT) and path.is_file()
        self.send_response(HTTPStatus.OK if found else HTTPStatus.NOT_FOUND)
        self.send_header("Content-Length", str(path.stat().st_size if found else 0))
        if found and image and image["kind"] == "manifests":
            digest = hashlib.sha256(path.read_bytes()).hexdigest()
            self.send_header("Content-Type", MANIFEST)
            self.send_header("Docker-Content-Digest", f"sha256:{digest}")
        self.end_headers()
        return path if found else None


def _registry_file(image: re.Match[str]) -> Path:
    if image["reference"].startswith("sha256:"):
        return ROOT / "registry/blobs" / image["reference"]
    names = (f"{image['name']}:{image['reference']}", image["name"], "stand-in")
    found = [ROOT / "registry/manifests" / name for name in names]
    return next(filter(Path.exists, found), found[-1])


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
    server.socket = socket.socket(fileno=SYSTEMD_SOCKET)
    server.serve_forever()
