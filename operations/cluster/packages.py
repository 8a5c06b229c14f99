"""Installs a node's packages, and adds the apt repository of the Kubernetes packages."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from shlex import join

from pyinfra_kubevirt.cluster import packages
from pyinfra_kubevirt.findings import Finding
from pyinfra_kubevirt.host import paths
from pyinfra_kubevirt.host.files import File, masked
from pyinfra_kubevirt.operations.cluster import apt, apt_key
from pyinfra_kubevirt.operations.cluster.installed_version import kubelet_is_not_behind
from pyinfra_kubevirt.operations.cluster.node import node_state
from pyinfra_kubevirt.operations.common import files
from pyinfra_kubevirt.runtime import Change, Session, Steps, step
from pyinfra_kubevirt.templates import render


def conflicting_sources(session: Session) -> Iterator[Finding]:
    url = masked(packages.repository_url(session.settings))
    if others := [path for path in node_state(session).apt_sources if path != paths.APT_SOURCE]:
        yield Finding(
            "apt-source-conflict",
            f"{', '.join(others)} already lists {url}, and apt rejects a second entry",
            f"Remove that entry. This library keeps its own entry in {paths.APT_SOURCE}.",
        )


@step
def prerequisites(session: Session) -> Steps:
    state = node_state(session)
    names = list(packages.PREREQUISITES)
    # Docker's containerd.io, or one unpacked by hand, serves as well.
    if "containerd" in state.packages or not state.containerd.is_installed:
        names.append("containerd")
    sound = {name for name, package in state.packages.items() if package.is_configured}
    if missing := [name for name in names if name not in sound]:
        yield Change(f"install {', '.join(missing)}")
        apt.refresh_lists(session)
        apt.install(session, missing)


@step
def repository(session: Session) -> Steps:
    yield from trust_repository(session)


def trust_repository(session: Session) -> Steps:
    url = packages.repository_url(session.settings)
    fingerprint = session.settings.kubernetes_apt_key_fingerprint
    key, findings = apt_key.examine(session, node_state(session).served_key)
    session.judge(findings)
    wanted = {paths.APT_SOURCE: render("kubernetes.list", url=url)}
    is_sound = key is not None and key.is_usable(datetime.now(UTC))
    if not (is_sound or apt_key.installs(session)):
        # Nothing needs the repository, and listing it would break the user's `apt update`.
        if not (key and files.current(session, paths.APT_KEYRING)):
            return
        wanted = {}
    if key:
        wanted = {paths.APT_KEYRING: File(key.keyring), **wanted}
        if not files.differing(session, wanted):
            return
    yield Change(f"trust key {fingerprint} for {masked(url)}", files.diffs(session, wanted))
    if key is None:
        key, findings = apt_key.examine(session, apt_key.fetch(session))
        session.judge(findings)
        assert key is not None  # otherwise `judge` has refused, with an unwaivable error
    files.write(session, {paths.APT_KEYRING: File(key.keyring), **wanted})


def source_diff(session: Session) -> str:
    source = render("kubernetes.list", url=packages.repository_url(session.settings))
    return files.diffs(session, {paths.APT_SOURCE: source})


@step
def kubernetes(session: Session) -> Steps:
    release = session.settings.kubernetes_version
    right = packages.at_release(node_state(session).packages, release)
    missing = [name for name in packages.KUBERNETES if name not in right]
    unheld = [name for name, package in right.items() if not package.is_held]
    actions = [f"install and hold {', '.join(missing)} {release}"] if missing else []
    actions += [f"hold {', '.join(unheld)}"] if unheld else []
    if not actions:
        return
    session.judge(kubelet_is_not_behind(session))
    session.plan("kubeadm-absent")
    yield Change(", ".join(actions))
    install_held(session, packages.KUBERNETES)


def install_held(session: Session, names: Sequence[str]) -> None:
    """Bring these packages of Kubernetes to the settings' version, and hold all three."""
    right = packages.at_release(node_state(session).packages, session.settings.kubernetes_version)
    apt.note_packages(session, {name: package.version for name, package in right.items()})
    _install(session, names)
    apt.run(session, f"apt-mark hold {join(packages.KUBERNETES)}", "holding the packages")


def download(session: Session, names: Sequence[str]) -> None:
    """Fetch the packages into apt's cache, so that a later install does not depend on that."""
    _install(session, names, "--download-only")


def _install(session: Session, names: Sequence[str], *options: str) -> None:
    release = session.settings.kubernetes_version
    right = packages.at_release(node_state(session).packages, release)
    if missing := [name for name in names if name not in right]:
        apt.refresh_lists(session)
        apt.refresh_kubernetes_list(session)
        offered = apt.run(session, f"apt-cache madison {join(packages.KUBERNETES)}", "asking apt")
        versions = packages.resolve(offered, release)
        pinned = [f"{name}={versions[name]}" for name in missing]
        apt.install(session, pinned, "--allow-downgrades", "--allow-change-held-packages", *options)
