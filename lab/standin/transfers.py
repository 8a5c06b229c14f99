"""Getting an image into a volume's folder, as CDI's importer does."""

import base64
import hashlib
import hmac
import http.client
import ipaddress
import json
import subprocess
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import urljoin, urlsplit

Credentials = tuple[str, str] | None


class TransferError(Exception):
    """CDI would try again, for ever."""


class FatalTransferError(TransferError):
    """CDI gives up."""


def run(*command: object) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode:
        raise TransferError(f"Unable to process data: {done.stderr.strip()}")
    return done.stdout


def store(chunks: Iterable[bytes], disk: Path, room: int, checksum: str = "") -> None:
    """Write the image to scratch space, check it, and convert it to raw."""
    scratch = disk.with_name("scratch")
    algorithm, _, expected = checksum.partition(":")
    digest = hashlib.new(algorithm or "md5")
    try:
        with scratch.open("wb") as file:
            for chunk in chunks:
                digest.update(chunk)
                file.write(chunk)
        if expected and digest.hexdigest() != expected.lower():
            raise FatalTransferError(
                f"checksum mismatch: expected {expected}, calculated {digest.hexdigest()}"
            )
        info = json.loads(run("qemu-img", "info", "--output=json", scratch))
        if "backing-filename" in info:
            raise TransferError(
                f"Image is invalid because it has backing file {info['backing-filename']}"
            )
        if info["virtual-size"] > room:
            raise TransferError(
                f"Virtual image size {info['virtual-size']} is larger than the reported "
                f"available storage {room}. A larger PVC is required"
            )
        run("qemu-img", "convert", "-O", "raw", scratch, disk)
        if room > info["virtual-size"]:  # CDI grows an imported disk to fill its claim
            run("qemu-img", "resize", "-f", "raw", disk, room)
    finally:
        scratch.unlink(missing_ok=True)


def _signed(url: str, key_id: str, secret: str) -> dict[str, str]:
    """AWS Signature Version 4. Like CDI, take the host's first label for the region."""
    parts, stamp = urlsplit(url), time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    scope = [stamp[:8], parts.netloc.split(".")[0], "s3", "aws4_request"]
    empty = hashlib.sha256().hexdigest()
    headers = {"host": parts.netloc, "x-amz-content-sha256": empty, "x-amz-date": stamp}
    lines = [f"{name}:{value}" for name, value in headers.items()]
    request = "\n".join(["GET", parts.path, "", *lines, "", ";".join(headers), empty])
    digest = hashlib.sha256(request.encode()).hexdigest()
    key = f"AWS4{secret}".encode()
    for step in (*scope, "\n".join(["AWS4-HMAC-SHA256", stamp, "/".join(scope), digest])):
        key = hmac.digest(key, step.encode(), "sha256")
    fields = f"Credential={'/'.join([key_id, *scope])}, SignedHeaders={';'.join(headers)}"
    return {**headers, "Authorization": f"AWS4-HMAC-SHA256 {fields}, Signature={key.hex()}"}


def download(
    url: str, credentials: Credentials, s3: bool, reachable: ipaddress.IPv4Network
) -> Iterator[bytes]:
    """There is no DNS here, and nothing outside `reachable` is ever contacted."""
    parts, headers = urlsplit(url), {}
    host = "127.0.0.1" if parts.hostname == "localhost" else str(parts.hostname)
    if not host.replace(".", "").isdigit() or ipaddress.ip_address(host) not in reachable:
        raise TransferError(f"Unable to connect to data source: lookup {host}: no such host")
    if credentials and s3:
        headers = _signed(url, *credentials)
    elif credentials:
        headers = {
            "Authorization": f"Basic {base64.b64encode(':'.join(credentials).encode()).decode()}"
        }
    secure = parts.scheme == "https"
    connect = http.client.HTTPSConnection if secure else http.client.HTTPConnection
    connection = connect(host, parts.port, timeout=30)
    try:
        connection.request("GET", f"{parts.path}?{parts.query}".rstrip("?"), headers=headers)
        response = connection.getresponse()
        if location := response.getheader("Location"):
            yield from download(urljoin(url, location), None, False, reachable)
        elif response.status != 200:
            problem = f"expected status code 200, got {response.status} {response.reason}"
            raise TransferError(f"Unable to connect to data source: {problem}")
        else:
            yield from iter(lambda: response.read(2**20), b"")
    except (OSError, http.client.HTTPException) as error:
        raise TransferError(f"Unable to connect to data source: {error}") from error
    finally:
        connection.close()
