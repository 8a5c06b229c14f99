"""Settings for Kubernetes and its add-ons."""

from ipaddress import IPv4Address, IPv4Network
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from pyinfra_kubevirt.settings.values import (
    DnsName,
    Image,
    IpAddress,
    Many,
    Network,
    ProxyUrl,
    Section,
    Sha256,
    Text,
    Url,
    Version,
    Word,
    matching,
    text,
)

KubeadmKind = Literal[
    "InitConfiguration",
    "JoinConfiguration",
    "ClusterConfiguration",
    "KubeletConfiguration",
    "KubeProxyConfiguration",
    "UpgradeConfiguration",
]


def _fingerprint(value: object) -> str:
    parse = matching(r"[0-9a-f]{40}", "a key fingerprint of 40 hex digits", lower=True)
    return parse(text(value).replace(" ", "")).upper()


def address_span(pool: str) -> tuple[IPv4Address, IPv4Address]:
    """The first and last address of `a.b.c.d`, `a.b.c.d/n` or `a.b.c.d-e.f.g.h`."""
    if "-" in pool:
        first, last = pool.split("-")
        return IPv4Address(first), IPv4Address(last)
    network = IPv4Network(pool)
    return network[0], network[-1]


def _pool(value: object) -> str:
    pool = text(value).replace(" ", "")
    try:
        first, last = address_span(pool)
    except ValueError:
        raise ValueError("expected 192.0.2.10-192.0.2.20, 192.0.2.0/28 or one address") from None
    if first > last:
        raise ValueError("expected the lower address first")
    return f"{first}/32" if first == last else pool


_direct_host = matching(r"[\w.*:/\[\]-]+", "a host name, a domain, an address or a range")


def _plain_proxy(url: str) -> str:
    if not url.startswith("http://"):
        raise ValueError("expected an http:// URL: it carries HTTPS as well")
    return url


def _certificates(value: object) -> str:
    from cryptography.hazmat.primitives.serialization import Encoding
    from cryptography.x509 import load_pem_x509_certificates

    try:
        found = load_pem_x509_certificates(text(value).encode())
    except ValueError:
        raise ValueError('expected PEM text, such as open("ca.pem").read()') from None
    # Keep only the certificates, so that a private key in the same file is not passed on.
    return "".join(each.public_bytes(Encoding.PEM).decode() for each in found)


class KubernetesSettings(Section):
    """Kubernetes."""

    kubernetes_version: Version = Field(
        "v1.35.10",
        description="The Kubernetes version to install, or to upgrade to. If unset, the one that "
        "is installed, and the default on a new cluster. The same goes for each add-on's version.",
    )
    kubernetes_apt_url: Url | None = Field(
        None,
        description="The URL of a flat apt repository with the Kubernetes packages. If unset, "
        "pkgs.k8s.io for the minor version of `kubernetes_version`.",
    )
    kubernetes_apt_key_fingerprint: Annotated[str, BeforeValidator(_fingerprint)] = Field(
        "DE15B14486CD377B9E876E1A234654DA9A296436",
        description="The fingerprint of the only key that is trusted for the Kubernetes apt "
        "repository.",
    )
    kubernetes_apt_key: Annotated[str, BeforeValidator(text)] | None = Field(
        None,
        description="The Kubernetes apt repository's key as armoured text, for when the copy that "
        "the repository serves is out of date.",
    )
    kubernetes_image_repository: Image = Field(
        "registry.k8s.io",
        description="The registry from which kubeadm pulls the Kubernetes images.",
    )
    pod_cidr: Network = Field(
        IPv4Network("10.244.0.0/16"), description="The range from which pods get their addresses."
    )
    service_cidr: Network = Field(
        IPv4Network("10.96.0.0/12"),
        description="The range from which Services get their cluster addresses.",
        validate_default=True,
    )
    node_name: DnsName | None = Field(
        None,
        description="The host's node name in Kubernetes. If unset, the host name in lower case.",
    )
    node_address: IpAddress | None = Field(
        None,
        description="The node's IP address. If unset, the host's address on its default route.",
    )
    kubeadm_overrides: dict[KubeadmKind, dict[str, Any]] = Field(
        {},
        description="Fields to merge into kubeadm's configuration, by kind, such as "
        "`KubeletConfiguration`.",
    )
    kubeadm_skip_phases: Many[Word] = Field((), description="Phases of `kubeadm init` to skip.")
    allow_containerd_reconfigure: bool = Field(
        False,
        description="Let stage 02 reconfigure and restart containerd even if other software uses "
        "it.",
    )

    @field_validator("kubernetes_apt_key")
    @classmethod
    def _holds_the_pinned_key(cls, armoured: str | None, info: ValidationInfo) -> str | None:
        pinned = info.data.get("kubernetes_apt_key_fingerprint")
        if armoured is None or pinned is None:
            return armoured
        from pyinfra_kubevirt.pgp_keys import read_keys

        if not (found := read_keys(armoured.encode())):
            raise ValueError('expected an armoured key, such as open("Release.key").read()')
        if not (copies := [cert for cert in found if cert.fingerprint.upper() == pinned]):
            raise ValueError(f"expected the key {pinned}, as kubernetes_apt_key_fingerprint says")
        # Keep only the public key, so that a secret key in the same file is not passed on.
        return "".join(map(str, copies))

    @field_validator("service_cidr")
    @classmethod
    def _apart_from_pods(cls, services: IPv4Network, info: ValidationInfo) -> IPv4Network:
        pods = info.data.get("pod_cidr")
        if pods and pods.overlaps(services):
            raise ValueError(f"expected a range outside pod_cidr ({pods})")
        return services


class AddonSettings(Section):
    """Add-ons."""

    calico_version: Version = Field(
        "v3.32.1", description="The version of Calico, the pod network."
    )
    local_path_version: Version = Field(
        "v0.0.37", description="The version of the local-path storage provisioner."
    )
    kubevirt_version: Version = Field("v1.8.4", description="The version of KubeVirt and virtctl.")
    kubevirt_feature_gates: Many[Word] = Field(
        (), description="KubeVirt feature gates to turn on in addition to `HostDevices`."
    )
    cdi_version: Version = Field(
        "v1.65.0", description="The version of CDI, which imports disk images."
    )
    metrics_server: bool = Field(
        False, description="Install metrics-server (stage 09) as part of the `site` deploy."
    )
    metrics_server_version: Version = Field(
        "v0.9.0", description="The version of metrics-server, which serves the metrics API."
    )
    metrics_server_verify_kubelet: bool = Field(
        False,
        description="Make metrics-server verify the kubelets' certificates, which the cluster's "
        "CA must then have signed.",
    )
    multus_version: Version = Field(
        "v4.3.0", description="The version of Multus, which is installed if a guest has `lan`."
    )
    metallb_version: Version = Field(
        "v0.16.1", description="The version of MetalLB, the load balancer."
    )
    metallb_addresses: Many[Annotated[str, BeforeValidator(_pool)]] = Field(
        (),
        description="Free LAN addresses for MetalLB to hand out. If set, the `site` deploy "
        "installs MetalLB (stage 13).",
    )


class SourceSettings(Section):
    """Where files and images come from."""

    download_mirror: Text | None = Field(
        None,
        description="A URL, or a folder on the controller, to download from instead of upstream. "
        "It holds each file as `<component>/<version>/<file>`.",
    )
    download_digests: dict[str, Sha256] = Field(
        {},
        description="The sha256 that each download must have, by `<component>/<version>/<file>`.",
    )
    registry_mirror: Url | None = Field(
        None, description="The URL of a registry mirror, which is tried first for every image pull."
    )
    http_proxy: Annotated[ProxyUrl, AfterValidator(_plain_proxy)] | None = Field(
        None,
        description="The proxy for downloads, apt, image pulls and disk imports, over both HTTP "
        "and HTTPS.",
    )
    no_proxy: Many[Annotated[str, BeforeValidator(_direct_host)]] = Field(
        (),
        description="Extra host names, domains and address ranges to reach without `http_proxy`.",
    )
    private_ca: Annotated[str, BeforeValidator(_certificates)] | None = Field(
        None,
        description="The PEM text of a CA to trust, which signed your mirrors' or your proxy's "
        "certificates.",
    )
