"""How much of a disk the kubelet keeps free by evicting pods, running guests among them."""

from collections.abc import Iterator
from contextlib import suppress

from pyinfra_kubevirt.host.state import HostState
from pyinfra_kubevirt.objects import Object, dig, merged, quantity
from pyinfra_kubevirt.settings import Settings

# Thresholds are sizes, since a percentage of a disk that holds guests is hundreds of gigabytes.
FOR_NEW_CLUSTERS: Object = {
    # A signal that is left out is switched off, so the kubelet's other defaults are repeated.
    "evictionHard": {
        "memory.available": "100Mi",
        "nodefs.available": "5Gi",
        "nodefs.inodesFree": "5%",
        "imagefs.available": "5Gi",
        "imagefs.inodesFree": "5%",
    },
    # Otherwise every idle image is deleted once guests fill 85% of the disk. The kubelet
    # still deletes such images before it evicts anything.
    "imageGCHighThresholdPercent": 100,
}
_KUBELET_DEFAULTS = {"nodefs.available": "10%", "imagefs.available": "15%"}
# The folder whose filesystem each signal measures. Both signals apply where that is the same one.
WATCHED = {"nodefs.available": "/var/lib/kubelet", "imagefs.available": "/var/lib/containerd"}


def kept_free(state: HostState, settings: Settings, folder: str) -> int:
    """The bytes that must stay free on a folder's filesystem: none if the kubelet ignores it."""
    filesystem = state.filesystems.get(folder)
    if filesystem is None:
        return 0
    sizes = [0]
    for signal, threshold in _thresholds(eviction_configuration(state, settings)):
        watched = state.filesystems.get(WATCHED.get(signal, ""))
        if watched and watched.device == filesystem.device:
            # The kubelet does not start with a threshold that is no quantity.
            with suppress(ValueError, OverflowError):
                sizes.append(_bytes(threshold, filesystem.total))
    return max(sizes)


def eviction_configuration(state: HostState, settings: Settings) -> Object:
    """Return the kubelet's eviction configuration, or the one that it is about to get."""
    if state.node.eviction is not None:
        return state.node.eviction
    if settings.builds_cluster and not state.node.has_kubelet:
        overrides = dig(settings.kubeadm_overrides, "KubeletConfiguration", default={})
        return merged(FOR_NEW_CLUSTERS, overrides)
    return {}


def _thresholds(configuration: Object) -> Iterator[tuple[str, str]]:
    hard = configuration.get("evictionHard")
    if not isinstance(hard, dict):
        hard = _KUBELET_DEFAULTS
    elif configuration.get("mergeDefaultEvictionSettings"):
        hard = _KUBELET_DEFAULTS | hard
    for thresholds in (hard, configuration.get("evictionSoft")):
        if isinstance(thresholds, dict):
            yield from ((signal, str(value)) for signal, value in thresholds.items())


def _bytes(threshold: str, total: int) -> int:
    if not threshold.endswith("%"):
        return quantity(threshold)
    # To the kubelet, 100% switches a signal off, as 0% does.
    return 0 if threshold == "100%" else int(total * float(threshold[:-1]) / 100)
