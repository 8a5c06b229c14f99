"""The part of `NodeSetup` that reads when certificates end. It prints no private key."""

from collections.abc import Iterable
from datetime import UTC, datetime
from shlex import join

from cryptography import x509

from pyinfra_kubevirt.cluster import certificates as names
from pyinfra_kubevirt.cluster.certificates import Certificates, Container
from pyinfra_kubevirt.facts._script import Sections, pairs

# containerd keeps a folder here for each running container, and writes its file at the start.
TASKS = "/run/containerd/io.containerd.runtime.v2.task/k8s.io"
_FILES = [name for name in (*names.AUTHORITIES, *names.LEAVES) if name.endswith(".crt")]
_KUBECONFIGS = [name for name in names.LEAVES if name.endswith(".conf")]

SCRIPT = f"""
echo '# pki'
(cd {names.FOLDER} && grep -aH . {join(_FILES)}
for file in {join(_KUBECONFIGS)}; do
    sed -n 's/^ *client-certificate-data: //p' $file | base64 -d | grep -aH --label=$file .
done) | tr -c '\\n -~' '?'
echo '# pki-written'
(cd {names.FOLDER} && stat -L -c '%n %Y' {join([*names.READERS.values(), *names.AUTHORITY_KEYS])})
echo '# control-plane'
for file in $(grep -lF '"io.kubernetes.cri.sandbox-namespace":"kube-system"' {TASKS}/*/config.json)
do
    name=$(grep -oE '"io.kubernetes.cri.container-name":"({"|".join(names.READERS)})"' $file) &&
        stat -c "%n %Y ${{name#*:}}" $file
done
echo '# now'; date +%s
"""


def parse(seen: Sections) -> Certificates:
    pems: dict[str, list[str]] = {}
    for name, line in pairs(seen["pki"], ":"):
        pems.setdefault(name, []).append(line)
    return Certificates(
        now=next(map(_time, seen["now"]), None),
        ends={name: end for name, lines in pems.items() if (end := _end(lines))},
        written={name: _time(seconds) for name, seconds in pairs(seen["pki-written"], " ")},
        kubelet_ends=_end(seen["kubelet"]),
        containers=tuple(
            Container(path.split("/")[-2], name.strip('"'), _time(seconds))
            for path, seconds, name in map(str.split, seen["control-plane"])
        ),
    )


def _time(seconds: str) -> datetime:
    return datetime.fromtimestamp(int(seconds), UTC)


def _end(lines: Iterable[str]) -> datetime | None:
    try:
        return x509.load_pem_x509_certificate("\n".join(lines).encode()).not_valid_after_utc
    except ValueError:
        return None
