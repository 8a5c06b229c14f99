"""Every URL and image that an install needs, for stocking a mirror."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from pyinfra_kubevirt.addons import hostpath, multus, patches, pins
from pyinfra_kubevirt.cluster.containerd import pause_image
from pyinfra_kubevirt.cluster.packages import repository_url
from pyinfra_kubevirt.gpu import proof_vm
from pyinfra_kubevirt.guests import vm
from pyinfra_kubevirt.host.files import without_tokens
from pyinfra_kubevirt.objects import Object
from pyinfra_kubevirt.settings import Settings

# virt-operator derives these from its own image, so no manifest names them.
_OF_KUBEVIRT = ("virt-api", "virt-controller", "virt-handler", "virt-launcher", "virt-exportproxy")
_OF_KUBEADM = ("kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy")


def urls(settings: Settings) -> Iterator[str]:
    """Yield each URL that an install needs, at its origin.

    A download's URL is followed by its path in `download_mirror`.
    """
    origin = settings.model_copy(update={"download_mirror": None})
    downloads = [pins.manifest(origin, each) for each in pins.components(origin)]
    if settings.builds_cluster:
        downloads.append(pins.virtctl(origin, "x86_64"))
        repository = without_tokens(repository_url(settings))
        yield from (repository, f"{repository}Release.key")
    yield from (f"{each.source} {each.path}" for each in downloads)
    yield from (each.image for each in settings.image_targets if each.image_url)


def images(settings: Settings, bundles: Mapping[str, list[Object]]) -> list[str]:
    """Return the images that an install needs. `bundles` are upstream's manifests, by component."""
    adjusted = dict(bundles)
    if local := bundles.get("local-path"):
        adjusted["local-path"] = patches.local_path(local, is_default=False)
    if operator := bundles.get("hostpath-provisioner"):
        version = settings.hostpath_provisioner_version
        adjusted["hostpath-provisioner"] = hostpath.operator(operator, version, None)
    if daemon := bundles.get("multus"):
        adjusted["multus"] = multus.patched(daemon, settings.multus_version)
    objects = [obj for each in adjusted.values() for obj in each]
    found = {*_named_in([o for o in objects if o["kind"] != "CustomResourceDefinition"])}
    for image in [each for each in found if "/virt-operator:" in each]:
        found |= {image.replace("virt-operator", name) for name in _OF_KUBEVIRT}
    found |= {*_our_own(settings)}
    return [*sorted(found), *_of_kubeadm(settings)]


def _named_in(value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _named_in(item)
    elif isinstance(value, dict):
        if isinstance(value.get("image"), str):
            yield value["image"]
        # Operators are told their parts' images through the environment.
        if str(value.get("name")).endswith("_IMAGE") and "/" in value.get("value", ""):
            yield value["value"]
        yield from re.findall(r"image: (\S+)", value.get("helperPod.yaml", ""))
        yield from _named_in(list(value.values()))


def _our_own(settings: Settings) -> Iterator[str]:
    yield proof_vm.image(settings)
    if any(
        g.unattended or (g.is_windows and g.is_installed_from_cd) for g in settings.declared_guests
    ):
        yield vm.drivers_image(settings)
    if settings.uses_minio:
        yield settings.minio_image
    if settings.storage_provisioner == "nfs":
        yield settings.storage_nfs_image


def _of_kubeadm(settings: Settings) -> Iterator[str]:
    if settings.builds_cluster:
        repository, version = settings.kubernetes_image_repository, settings.kubernetes_version
        yield from (f"{repository}/{name}:{version}" for name in _OF_KUBEADM)
        yield pause_image(settings)
        # Their tags change from patch to patch, and only kubeadm itself knows them.
        yield (
            f"# and CoreDNS and etcd, as kubeadm {version} names them: kubeadm config images list "
            f"--kubernetes-version {version} --image-repository {repository}"
        )
