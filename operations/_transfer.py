"""Streams an image from the host's disk into the cluster. It never leaves the host."""

import re
from collections.abc import Iterator
from contextlib import closing
from shlex import join, quote

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.manifests import minio
from pyinfra_kubevirt.manifests.secrets import revealed
from pyinfra_kubevirt.objects import Object, Ref, dig
from pyinfra_kubevirt.operations._upload_proxy import ENDPOINT, await_proxy, new_token
from pyinfra_kubevirt.runtime import Session
from pyinfra_kubevirt.runtime.link import DROPPED
from pyinfra_kubevirt.runtime.shell import ConnectionLost
from pyinfra_kubevirt.settings.guest_values import size_shown

_END = "end of script"
_BAR = re.compile(r"^(?:[-#= ]|(?<=[#=])O)*(\d+\.\d%)?")
# The script arrives on standard input, which stays open: its closing ends an abandoned transfer.
_SUPERVISED = """{{
exec 3<&0 2>&1
{prepare}
{command} &
work=$!
{{ read -r _ <&3; kill $work; }} >/dev/null 2>&1 &
watcher=$!
wait $work
echo; echo "{end} $?"
kill $watcher
exit
}}
"""


def sha256(session: Session, path: str) -> str:
    """Empty if the file cannot be read."""
    command = f"dd if={quote(path)} bs=4M status=progress | sha256sum"
    found = ""
    for line in _run(session, command):
        # The two programs write at once, so the digest can land inside a line of dd's.
        if digest := re.search(r"([0-9a-f]{64})  -", line):
            found = digest[1]
        elif done := re.match(r"(\d+) bytes", line):
            session.progress(f"hashing {path}: {size_shown(int(done[1]))} read")
    return found


def upload(session: Session, path: str, volume: Ref) -> None:
    """Send a file to a DataVolume through CDI's upload proxy. CDI converts it afterwards."""
    proxy = await_proxy(session, volume)
    service = proxy.service["spec"]
    origin = f"{proxy.host}:{service['ports'][0]['port']}"
    arguments = ["--resolve", f"{origin}:{service['clusterIP']}", "-X", "POST", "-T", path]
    _curl(
        session,
        f"uploading {path} to CDI",
        [*arguments, f"https://{origin}{ENDPOINT}"],
        secret=("header", f"Authorization: Bearer {new_token(session, volume)}"),
        authority=proxy.authority,
    )


def store(session: Session, path: str, key: str) -> Object:
    """Put a file into the object store, and return the DataVolume source that reads it."""
    address = dig(session.cluster.get(minio.SERVICE), "spec", "clusterIP")
    root = session.cluster.get(minio.ROOT_SECRET)
    if not (address and root):
        raise Refusal.of(
            "minio-absent", "there is no object store", "Run deploys/s05_minio_cdi.py."
        )
    login = ("user", f"{revealed(root, minio.USER_KEY)}:{revealed(root, minio.PASSWORD_KEY)}")
    # A signed payload would have to be read twice.
    signed = ["--aws-sigv4", "aws:amz:us-east-1:s3", "-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
    bucket = minio.bucket_url(address)
    # The Service's rules reach the node a moment after its pod is ready.
    patient = ["--retry", "5", "--retry-connrefused", "-X", "PUT"]
    _curl(session, "making the bucket", [*signed, *patient, bucket], secret=login, also_good="409")
    _curl(
        session, f"storing {path} in MinIO", [*signed, "-T", path, f"{bucket}/{key}"], secret=login
    )
    return minio.s3_source(address, key)


def _curl(
    session: Session,
    doing: str,
    arguments: list[str],
    *,
    secret: tuple[str, str],
    authority: str = "",
    also_good: str = "",
) -> None:
    """`secret` is a curl option. It goes in a here-document, where `ps` cannot see it."""
    options = ["-q", "--globoff", "--noproxy", "*", "--progress-bar", "--connect-timeout", "30"]
    options += ["--speed-limit", "1", "--speed-time", str(session.settings.wait_timeout)]
    options += ["--write-out", r"\nHTTP %{http_code}\n", "--config", "-"]
    escaped = secret[1].replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    prepare = f"exec 4<<'CONFIG'\n{secret[0]} = \"{escaped}\"\nCONFIG\n"
    command = f"curl {join([*options, *arguments])} <&4"
    if authority:
        prepare += "ca=$(mktemp); trap 'rm -f \"$ca\"' EXIT; trap '' PIPE\n"
        prepare += f'printf %s {quote(authority)} >"$ca"'
        command += ' --cacert "$ca"'
    said = []
    for line in _run(session, command, prepare):
        # The server's answer follows the progress bar on the same line.
        percent, words = _BAR.sub(r"\1\n", line).split("\n")
        if percent:
            session.progress(f"{doing}: {percent}")
        if words:
            said.append(words[:500])
    if said[-2:] not in (["HTTP 200", f"{_END} 0"], [f"HTTP {also_good}", f"{_END} 0"]):
        raise Refusal.of(
            "upload-failed",
            "\n".join([f"{doing} failed:", *(line for line in said[-7:-1] if line != "HTTP 000")]),
            "Mend the cause above and run again: the transfer starts afresh.",
        )


def _run(session: Session, command: str, prepare: str = "") -> Iterator[str]:
    """The lines that a long command prints, as they come. The last one holds its exit status."""
    script = _SUPERVISED.format(prepare=prepare, command=command, end=_END)
    pending = b""
    try:
        with closing(session.shell.open("exec sh -s")) as stream:
            stream.sendall(script.encode())
            while chunk := stream.recv(4096):
                *lines, pending = re.split(rb"[\r\n]", pending + chunk)
                for line in lines:
                    yield line.decode(errors="replace").strip()
                    if line.startswith(_END.encode()):
                        return
    except DROPPED:
        pass
    raise ConnectionLost.to(session.host)
