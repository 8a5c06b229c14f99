"""The files that we take from other projects, and the digests we know for them."""

from dataclasses import dataclass

from pyinfra_kubevirt.settings import Settings
from pyinfra_kubevirt.settings.cluster import SourceSettings

_RAW = "https://raw.githubusercontent.com"
_KUBEVIRT = "https://github.com/kubevirt/kubevirt/releases/download/{version}/"

_MANIFEST_URLS = {
    "calico": f"{_RAW}/projectcalico/calico/{{version}}/manifests/calico.yaml",
    "local-path": f"{_RAW}/rancher/local-path-provisioner/{{version}}/"
    "deploy/local-path-storage.yaml",
    "kubevirt": f"{_KUBEVIRT}kubevirt-operator.yaml",
    "cdi": "https://github.com/kubevirt/containerized-data-importer/releases/download/"
    "{version}/cdi-operator.yaml",
    "hostpath-provisioner": f"{_RAW}/kubevirt/hostpath-provisioner-operator/{{version}}/"
    "deploy/operator.yaml",
    "metallb": f"{_RAW}/metallb/metallb/{{version}}/config/manifests/metallb-native.yaml",
    "metrics-server": "https://github.com/kubernetes-sigs/metrics-server/releases/download/"
    "{version}/components.yaml",
    "multus": f"{_RAW}/k8snetworkplumbingwg/multus-cni/{{version}}/"
    "deployments/multus-daemonset-thick.yml",
}

# fmt: off
DIGESTS = {
    "calico/v3.32.1/calico.yaml":
        "a1df919d9721cf667accdc3e72848911b0cb25cfab7d2478ad0c996302c95744",
    "cdi/v1.65.0/cdi-operator.yaml":
        "e96d59abdf358c5161cb96adcfdcc6107efc3fb608ec93ade11578c94a222015",
    "cdi/v1.66.1/cdi-operator.yaml":
        "c7d92bd1b2ee1a3952a5990000437c08d58109f31c0bd48ab6188ec27a13e224",
    "hostpath-provisioner/v0.25.2/operator.yaml":
        "0bb2b4b2e985f5de24c0499271c06328716ece0b442a4e18ee53a8e72354dbe8",
    "kubevirt/v1.8.4/kubevirt-operator.yaml":
        "d1d8264eec5b802c122bec6c54d8c3b11e119ee2a5c75602aaa8b53ea3857eda",
    "local-path/v0.0.37/local-path-storage.yaml":
        "9781b39c24f3f651bd6d6e41b561e04e4904bbdb6d4f8c7a6009df3a702dcd65",
    "metallb/v0.15.3/metallb-native.yaml":
        "84b4e102f2b65f5d69085f5816c29362b74641873d8ac3de996e5f86a8219176",
    "metallb/v0.16.1/metallb-native.yaml":
        "bf25feebb7582ca7df845efd52ffbc2960d6cbf4cfc972f47fded9f788b67f0b",
    "metrics-server/v0.8.1/components.yaml":
        "4a672c4891902573a3ff753cece5de1bf1f55dd053403dfec39df9d1636b7ff1",
    "metrics-server/v0.9.0/components.yaml":
        "1cec29a5267809306a2c6ec74a3e449abbb705b4a8beed0c8a1963910f72c79b",
    "multus/v4.3.0/multus-daemonset-thick.yml":
        "2d622f697809644a12704497bbf5c3256adc1e7f5b5504655e4993743651b585",
}
# fmt: on


@dataclass(frozen=True)
class Download:
    path: str
    """`<component>/<version>/<file>`: its place in a mirror, and its key in `download_digests`."""
    source: str
    """A URL, or a file on the controller."""
    sha256: str | None
    network: SourceSettings
    """The proxy and the CA to fetch it with."""


def components(settings: Settings) -> list[str]:
    """Return the components that site installs, unless the cluster already has its own."""
    storage = settings.storage_provisioner
    is_unsaid = not (storage or settings.storage_class or settings.platform == "openshift")
    wanted = {
        "calico": settings.builds_cluster,
        "local-path": is_unsaid or storage == "local-path",
        "hostpath-provisioner": storage == "hostpath",
        "kubevirt": True,
        "cdi": True,
        "metrics-server": settings.metrics_server,
        "metallb": bool(settings.metallb_addresses),
        "multus": settings.builds_cluster and settings.uses_lan,
    }
    return [component for component, is_wanted in wanted.items() if is_wanted]


def version_of(settings: Settings, component: str) -> str:
    return str(getattr(settings, f"{component.replace('-', '_')}_version"))


def manifest(settings: Settings, component: str) -> Download:
    version = version_of(settings, component)
    return _download(settings, component, version, _MANIFEST_URLS[component])


def virtctl(settings: Settings, machine: str) -> Download:
    architecture = {"x86_64": "amd64", "aarch64": "arm64"}.get(machine, machine)
    url = f"{_KUBEVIRT}virtctl-{{version}}-linux-{architecture}"
    return _download(settings, "kubevirt", settings.kubevirt_version, url)


def _download(settings: Settings, component: str, version: str, url_pattern: str) -> Download:
    url = url_pattern.format(version=version)
    path = f"{component}/{version}/{url.rpartition('/')[2]}"
    mirror = settings.download_mirror
    source = f"{mirror.rstrip('/')}/{path}" if mirror else url
    digest = settings.download_digests.get(path) or DIGESTS.get(path)
    return Download(path, source, digest, settings)
