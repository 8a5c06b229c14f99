"""Reads all the host state that stage 02 compares with the settings, in one command."""

import re
from base64 import b64decode
from collections.abc import Iterable
from hashlib import sha256
from shlex import join, quote
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from pyinfra.api.facts import FactBase

from pyinfra_kubevirt.cluster import kubeadm, node, packages
from pyinfra_kubevirt.cluster.certificates import KUBELET_CERTIFICATE as _ROTATED
from pyinfra_kubevirt.cluster.kubeadm import ClusterFiles
from pyinfra_kubevirt.cluster.node import Containerd, NodeState, Package, Service
from pyinfra_kubevirt.facts import _certificates as certificate_times
from pyinfra_kubevirt.facts._script import sections
from pyinfra_kubevirt.host import paths

SOCKET = "/run/containerd/containerd.sock"
KUBECONFIGS = (".kube/config", ".kube/pyinfra-kubevirt.conf")
_FLAGS = "cluster-cidr|service-cluster-ip-range|name|advertise-address"

_SCRIPT = f"""
echo '# swaps'; sed '1d; s/[ \t].*//' /proc/swaps
echo '# modules'
for module in {join(node.MODULES)}; do [ ! -d /sys/module/$module ] || echo $module; done
[ ! -d /proc/sys/net/bridge ] || echo br_netfilter
echo '# sysctls'; (cd /proc/sys && grep -s . {join(key.replace(".", "/") for key in node.SYSCTLS)})
echo '# packages'
dpkg-query -W -f '${{Package}} ${{Version}} ${{Status}}\\n' containerd containerd.io \\
    {join(packages.PREREQUISITES + packages.KUBERNETES)}
echo '# dpkg-journal'; ls /var/lib/dpkg/updates
echo '# services'
systemctl show -p Id,UnitFileState,ActiveState containerd kubelet {paths.SHUTDOWN_UNIT}
echo '# programs'; for program in containerd dockerd kubeadm; do command -v $program; done
echo '# times'; stat -L -c '%n %.9Y' {SOCKET} {join(paths.READ_BY_CONTAINERD)}
echo '# untrusted'
[ ! -e {paths.PRIVATE_CA} ] ||
    grep -qF -e "$(sed -n 3p {paths.PRIVATE_CA})" {paths.TRUSTED_CAS} || echo yes
echo '# namespaces'
for root in /run /var/lib; do ls $root/containerd/io.containerd.runtime.v2.task; done
echo '# traces'; ls -d {join(kubeadm.TRACES)}
echo '# flags'
grep -hE -e '- --({_FLAGS})=' -e 'image: .*kube-apiserver' {join(kubeadm.MANIFESTS)}
echo '# authorities'; cat {kubeadm.CA}
echo '# our-ca'; cat {paths.OUR_CA}; echo
echo '# endpoint'; sed -n 's|^ *server: https://||p' {kubeadm.ADMIN_CONF}
echo '# kubelet'; sed '/END CERTIFICATE/q' {_ROTATED} | sed '/PRIVATE KEY/,$d'
echo '# networks'; ls /etc/cni/net.d
echo '# finalised'
if [ -e {_ROTATED} ]; then
    grep -l {_ROTATED} {kubeadm.KUBELET_CONF}
elif [ -e {kubeadm.ADMIN_CONF} ]; then
    # Without rotation that phase leaves no trace, so look for the work of the one before.
    kubectl --kubeconfig {kubeadm.ADMIN_CONF} --cache-dir= --request-timeout 10s \\
        get --raw /api/v1/namespaces/kube-public/configmaps/cluster-info >/dev/null && echo yes
fi
echo '# sources'
grep -rlE --include '*.list' --include '*.sources' -e "$listed" /etc/apt/sources.list*
home=$(getent passwd "$user" | cut -d: -f6)
echo '# home'; printf '%s\\n' "$home"
echo '# digests'
sha256sum {kubeadm.ADMIN_CONF} {" ".join(f'"$home"/{k}' for k in KUBECONFIGS)}
{certificate_times.SCRIPT}
echo '# key'
"""


def fetch_key(repository: str, seconds: int) -> str:
    """A command that prints the repository's key. A password in the URL stays out of `ps`."""
    option = quote(f'url = "{repository}Release.key"')
    return f"printf '%s\\n' {option} | curl -fsSLg -m {seconds} --max-filesize 1M -K -"


class NodeSetup(FactBase[NodeState]):
    """Swap, sysctls, packages, containerd, kubeadm's files, and the repository's key."""

    default = NodeState
    secret = True

    def command(self, repository: str, user: str, exports: str = "") -> str:
        url = urlsplit(repository)
        place = url.netloc.rpartition("@")[2] + url.path.rstrip("/")
        pattern = re.sub(r"[][.*+?(){}|^$]", r"\\\g<0>", place)
        return (
            f"user={quote(user)} listed={quote(f'^[^#]*[/@]{pattern}/?([[:space:]]|$)')}\n"
            f"{{{_SCRIPT}{exports}{fetch_key(repository, 5)} | base64 -w0; echo; }} 2>/dev/null"
        )

    def process(self, output: Iterable[str]) -> NodeState:
        seen = sections(output)
        programs = {path.rpartition("/")[2] for path in seen["programs"]}
        times = {path: float(time) for path, time in map(str.split, seen["times"])}
        others = {f"namespace {name}" for name in seen["namespaces"] if name != "k8s.io"}
        return NodeState(
            swaps=tuple(seen["swaps"]),
            modules=frozenset(seen["modules"]),
            sysctls={
                path.replace("/", "."): int(value)
                for path, value in (line.split(":") for line in seen["sysctls"])
            },
            packages=_packages(seen["packages"]),
            dpkg_was_interrupted=any(name.isdigit() for name in seen["dpkg-journal"]),
            apt_sources=tuple(seen["sources"]),
            served_key=b64decode("".join(seen["key"])) or None,
            services=_services(seen["services"]),
            containerd=Containerd(
                is_installed="containerd" in programs,
                started_at=times.get(SOCKET),
                configured_at=max(times.get(path, 0) for path in paths.READ_BY_CONTAINERD),
                other_users=tuple(sorted(others | programs & {"dockerd"})),
            ),
            lacks_private_ca=bool(seen["untrusted"]),
            has_kubeadm="kubeadm" in programs,
            cluster=ClusterFiles(
                present=frozenset(seen["traces"]),
                values=_identity("\n".join(seen["flags"])),
                is_finalised=bool(seen["finalised"]),
                authorities=tuple(map(_key_hash, _certificates(seen["authorities"]))),
                made_by_our_init=tuple(map(_key_hash, _certificates(seen["our-ca"]))),
                endpoint=next(iter(seen["endpoint"]), None),
                kubelet_name=next(map(_node_name, _certificates(seen["kubelet"])), None),
                networks=tuple(
                    name for name in seen["networks"] if name.endswith((".conf", ".conflist"))
                ),
            ),
            certificates=certificate_times.parse(seen),
            home=next(iter(seen["home"]), None),
            digests={line[66:]: line[:64] for line in seen["digests"]},
        )


class Resolved(FactBase[tuple[str, ...]]):
    """The IPv4 addresses that a name has on the host."""

    default = tuple

    def command(self, dns_name: str) -> str:
        return f"getent ahostsv4 {quote(dns_name)} || true"

    def process(self, output: Iterable[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(line.split()[0] for line in output if line.strip()))


def _packages(lines: list[str]) -> dict[str, Package]:
    found = {}
    for name, *version, selection, _, state in map(str.split, lines):
        if version and state not in ("not-installed", "config-files"):
            found[name] = Package(version[0], selection == "hold", state == "installed")
    return found


def _services(lines: list[str]) -> dict[str, Service]:
    columns = (
        [line.partition("=")[2] for line in lines if line.startswith(f"{key}=")]
        for key in ("Id", "UnitFileState", "ActiveState")
    )
    return {
        name.removesuffix(".service"): Service(enabled == "enabled", active == "active")
        for name, enabled, active in zip(*columns, strict=False)
    }


def _identity(text: str) -> dict[str, str]:
    values = dict(re.findall(r"- --([\w-]+)=(\S+)", text))
    if image := re.search(r"kube-apiserver[\w-]*:(v[\w.-]+)", text):
        values["version"] = image[1]
    return values


def _certificates(lines: list[str]) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates("\n".join(lines).encode())
    except ValueError:
        return []


def _key_hash(certificate: x509.Certificate) -> str:
    key = certificate.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    return f"sha256:{sha256(key).hexdigest()}"


def _node_name(certificate: x509.Certificate) -> str:
    [name] = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    return str(name.value).removeprefix("system:node:")
