"""Streams an image from the host's disk into the cluster. It never leaves the host."""

import re
from collections.abc import Iterator
from contextlib import closing
from shlex import join, quote

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.kube.wait import wait_until
from pyinfra_kubevirt.manifests import minio
from pyinfra_kubevirt.manifests.cdi import UPLOAD_PROXY, UPLOAD_PROXY_CA
from pyinfra_kubevirt.manifests.secrets import revealed
from pyinfra_kubevirt.objects import Object, Ref, dig
from pyinfra_kubevirt.operations._volumes import volume_status
from pyinfra_kubevirt.runtime import Session
from pyinfra_kubevirt.runtime.link import DROPPED
from pyinfra_kubevirt.runtime.shell import ConnectionLost
from pyinfra_kubevirt.settings.guest_values import size_shown
from pyinfra_kubevirt.status import Status, progressing, ready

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


def verify_digest(session: Session, path: str, expected: str) -> None:
    command = f"dd if={quote(path)} bs=4M status=progress | sha256sum"
    found = ""
    for line in _run(session, command):
        # The two programs write at once, so the digest can land inside a line of dd's.
        if digest := re.search(r"([0-9a-f]{64})  -", line):
            found = digest[1]
        elif done := re.match(r"(\d+) bytes", line):
            session.progress(f"hashing {path}: {size_shown(int(done[1]))} read")
    if found != expected:
        raise Refusal.of(
            "image-checksum",
            f"{path} has the sha256 {found or '(unreadable)'}, not {expected}",
            "Copy the image again, or correct the setting. Nothing was imported.",
        )


def upload(session: Session, path: str, volume: Ref) -> None:
    """Send a file to a DataVolume through CDI's upload proxy. CDI converts it afterwards."""
    client = session.cluster

    def accepts_uploads() -> Status:
        if dig(client.get(volume), "status", "phase") != "UploadReady":
            return volume_status(session, volume)
        is_served = client.get(UPLOAD_PROXY) and client.get(UPLOAD_PROXY_CA)
        return ready() if is_served else progressing("CDI has no upload proxy yet")

    wait_until(
        client,
        accepts_uploads,
        what=f"{volume} to accept an upload",
        timeout=session.settings.wait_timeout,
        wake_on=[volume],
        code="import-failed",
    )
    proxy = dig(client.get(UPLOAD_PROXY), "spec")
    authority = dig(client.get(UPLOAD_PROXY_CA), "data", "ca-bundle.crt", default="")
    request = Ref(
        "upload.cdi.kubevirt.io/v1beta1", "UploadTokenRequest", volume.name, volume.namespace
    )
    token = client.create(request.stub(spec={"pvcName": volume.name}))["status"]["token"]
    origin = f"{UPLOAD_PROXY.name}.{UPLOAD_PROXY.namespace}.svc:{proxy['ports'][0]['port']}"
    arguments = ["--resolve", f"{origin}:{proxy['clusterIP']}", "-X", "POST", "-T", path]
    _curl(
        session,
        f"uploading {path} to CDI",
        [*arguments, f"https://{origin}/v1beta1/upload-async"],
        secret=("header", f"Authorization: Bearer {token}"),
        authority=authority,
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
    session.shell.ensure_connected()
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
