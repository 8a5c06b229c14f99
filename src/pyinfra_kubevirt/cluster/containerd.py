"""containerd's configuration: the user's own, with what Kubernetes and KubeVirt need on top."""

import tomllib
from copy import deepcopy

import tomli_w

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.host import paths
from pyinfra_kubevirt.host.files import File
from pyinfra_kubevirt.objects import Object, dig, merged
from pyinfra_kubevirt.settings import Settings

CNI_PLUGINS = "/opt/cni/bin"
RUNC = "runc"
_CRI = "io.containerd.grpc.v1.cri"
_RUNTIME = "io.containerd.cri.v1.runtime"
_IMAGES = "io.containerd.cri.v1.images"
_HEADER = (
    f"# pyinfra-kubevirt maintains some keys here. Any earlier file is in {paths.ORIGINALS}.\n"
)


def configuration(existing: File | None, settings: Settings) -> File:
    """Return containerd's configuration file, with our keys merged into the existing file.

    An existing file keeps its format version. A new file gets version 2, which both containerd 1.7
    and 2.x read.
    """
    try:
        theirs = tomllib.loads(existing.content.decode()) if existing else {}
    except ValueError as error:
        raise _unusable(f"it is not TOML: {error}", "Correct it") from None
    for key, kind in (("version", int), ("plugins", dict), ("disabled_plugins", list)):
        if not isinstance(theirs.get(key, kind()), kind):
            raise _unusable(f"its {key} has the wrong type", "Correct it")
    ours = _at_least_version_2(deepcopy(theirs))
    if disabled := ours.get("disabled_plugins"):
        ours["disabled_plugins"] = [n for n in disabled if n not in (_CRI, _RUNTIME, _IMAGES)]
    ours = merged(ours, {"plugins": _plugins(ours, settings)})
    if existing and ours == theirs:
        return existing
    return File.of(_HEADER + tomli_w.dumps(ours), existing.mode if existing else 0o644)


def pause_image(settings: Settings) -> str:
    minor = int(settings.kubernetes_version.split(".")[1])
    tag = "3.10" if minor < 34 else "3.10.1" if minor < 36 else "3.10.2"
    return f"{settings.kubernetes_image_repository}/pause:{tag}"


def uses_systemd_cgroups(dump: str) -> bool:
    """Return whether the default runtime uses systemd cgroups, or is of a type that need not.

    `dump` is the output of `containerd config dump`, which has the imported files merged in.
    """
    plugins = tomllib.loads(dump).get("plugins", {})
    _, runtime = _default_runtime(plugins.get(_RUNTIME) or plugins.get(_CRI))
    if not is_runc_type(dig(runtime, "runtime_type", default="")):
        return True
    return dig(runtime, "options", "SystemdCgroup") is True


def is_runc_type(runtime_type: object) -> bool:
    """Whether a runtime takes runc's options, as NVIDIA's and crun do. Kata and gVisor do not."""
    return not runtime_type or "runc" in str(runtime_type)


def _default_runtime(plugin: Object | None) -> tuple[str, Object | None]:
    """The name and the table of the runtime that a pod gets unless it asks for another."""
    name = str(dig(plugin, "containerd", "default_runtime_name") or RUNC)
    return name, dig(plugin, "containerd", "runtimes", name)


def _at_least_version_2(config: Object) -> Object:
    if config.get("version", 1) != 1:
        return config
    # Docker's package ships such a file, and all that it does is to disable "cri".
    disabled = [name for name in config.get("disabled_plugins", []) if name != "cri"]
    if short := [name for name in [*disabled, *config.get("plugins", {})] if "." not in name]:
        raise _unusable(f"it is in format 1 and names {', '.join(short)}", "Convert it to format 2")
    return {**config, "version": 2, "disabled_plugins": disabled} if config else {"version": 2}


def _plugins(config: Object, settings: Settings) -> Object:
    is_split = config["version"] >= 3
    runtime_name, images_name = (_RUNTIME, _IMAGES) if is_split else (_CRI, _CRI)
    # Debian points at /usr/lib/cni, but Calico installs its plugins in /opt/cni/bin.
    cni: Object = {"bin_dir": CNI_PLUGINS}
    if folders := dig(config, "plugins", runtime_name, "cni", "bin_dirs"):
        cni = {"bin_dirs": folders if CNI_PLUGINS in folders else [CNI_PLUGINS, *folders]}
        # With both set, containerd either fails or ignores bin_dirs.
        if folder := dig(config, "plugins", runtime_name, "cni", "bin_dir"):
            cni = {"bin_dir": "", "bin_dirs": list(dict.fromkeys([*cni["bin_dirs"], folder]))}
    systemd = {"options": {"SystemdCgroup": True}}
    runtimes: Object = {RUNC: {"runtime_type": "io.containerd.runc.v2", **systemd}}
    name, default = _default_runtime(dig(config, "plugins", runtime_name))
    if default is not None and is_runc_type(dig(default, "runtime_type")):
        runtimes.setdefault(name, systemd)
    runtime = {
        # CDI's importer is not root, and cannot open a block volume without this.
        "device_ownership_from_security_context": True,
        "cni": cni,
        "containerd": {"runtimes": runtimes},
    }
    pause = pause_image(settings)
    images: Object = {"pinned_images": {"sandbox": pause}} if is_split else {"sandbox_image": pause}
    if settings.registry_mirror:
        images["registry"] = _registry(dig(config, "plugins", images_name, "registry", default={}))
        # From 2.1 pulls go through the transfer service, which reads a list as one folder's name.
        if is_split and ":" in images["registry"]["config_path"]:
            images["use_local_image_pull"] = True
    return merged({runtime_name: runtime}, {images_name: images})


def _registry(theirs: Object) -> Object:
    folders = theirs.get("config_path") or paths.REGISTRY_HOSTS
    if theirs.get("mirrors") or paths.REGISTRY_HOSTS not in folders.split(":"):
        raise _unusable(
            "it has registry mirrors or a config_path of its own, which rule out registry_mirror",
            "Unset registry_mirror, or remove those",
        )
    return {"config_path": folders}


def _unusable(reason: str, remedy: str) -> Refusal:
    return Refusal.of(
        "containerd-config-unusable",
        f"{paths.CONTAINERD_CONFIG} cannot be extended: {reason}",
        f"{remedy}; or move the file away, and the next run writes a new one.",
    )
