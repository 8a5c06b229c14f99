"""The packages of a node, and the repository that Kubernetes' own come from."""

from base64 import b64decode
from collections.abc import Iterator
from shlex import join

from pyinfra_kubevirt import proxy
from pyinfra_kubevirt.facts.kubeadm import fetch_key
from pyinfra_kubevirt.findings import Finding, Refusal
from pyinfra_kubevirt.hostplan import openpgp, packages, paths
from pyinfra_kubevirt.hostplan.files import File, masked
from pyinfra_kubevirt.operations import _apt, _files
from pyinfra_kubevirt.operations._node import node_state
from pyinfra_kubevirt.runtime import Change, Session, Steps, step
from pyinfra_kubevirt.templates import render


def conflicting_sources(session: Session) -> Iterator[Finding]:
    url = masked(packages.repository_url(session.settings))
    if others := [path for path in node_state(session).apt_sources if path != paths.APT_SOURCE]:
        yield Finding(
            "apt-source-conflict",
            f"{', '.join(others)} already lists {url}, and apt rejects a second entry",
            f"Remove that entry. We keep ours in {paths.APT_SOURCE}.",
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
        _apt.refresh_lists(session)
        _apt.install(session, missing)


@step
def repository(session: Session) -> Steps:
    url = packages.repository_url(session.settings)
    fingerprint = session.settings.kubernetes_apt_key_fingerprint
    state = node_state(session)
    wanted = {paths.APT_SOURCE: render("kubernetes.list", url=url)}
    key = _pinned(session, state.served_key) if state.served_key else _kept(session)
    if key:
        wanted = {paths.APT_KEYRING: key, **wanted}
    if key and not _files.differing(session, wanted):
        return
    yield Change(f"trust key {fingerprint} for {masked(url)}", _files.diffs(session, wanted))
    _files.write(session, {paths.APT_KEYRING: key or _pinned(session, _fetched(session)), **wanted})


@step
def kubernetes(session: Session) -> Steps:
    release = session.settings.kubernetes_version
    installed = node_state(session).packages
    right = {
        name: package
        for name in packages.KUBERNETES
        if (package := installed.get(name))
        and package.is_configured
        and packages.is_release(package.version, release)
    }
    missing = [name for name in packages.KUBERNETES if name not in right]
    unheld = [name for name, package in right.items() if not package.is_held]
    actions = [f"install and hold {', '.join(missing)} {release}"] if missing else []
    actions += [f"hold {', '.join(unheld)}"] if unheld else []
    if not actions:
        return
    session.plan("kubeadm-absent")
    yield Change(", ".join(actions))
    _apt.note_packages(session, {name: package.version for name, package in right.items()})
    if missing:
        _apt.refresh_lists(session)
        _apt.refresh_kubernetes_list(session)
        offered = _apt.run(session, f"apt-cache madison {join(packages.KUBERNETES)}", "asking apt")
        versions = packages.resolve(offered, release)
        pinned = [f"{name}={versions[name]}" for name in missing]
        _apt.install(session, pinned, "--allow-downgrades", "--allow-change-held-packages")
    _apt.run(session, f"apt-mark hold {join(packages.KUBERNETES)}", "holding the packages")


def _fetched(session: Session) -> bytes:
    url = packages.repository_url(session.settings)
    # A pipe would hide curl's status, so its complaint stands for it.
    script = f"{proxy.exports(session.settings)}{fetch_key(url, 60)} | base64 -w0"
    result = session.shell.attempt(script, secret=True)
    if result.stderr.strip() or not result.stdout:
        raise Refusal.of(
            "download-failed",
            masked(f"the host cannot fetch {url}Release.key: {result.stderr or 'it is empty'}"),
            "Check kubernetes_version, kubernetes_apt_url and the host's network.",
        )
    return b64decode(result.stdout)


def _pinned(session: Session, served: bytes) -> File:
    fingerprint = session.settings.kubernetes_apt_key_fingerprint
    try:
        keys = openpgp.keys(served)
    except ValueError as error:
        keys, found = {}, str(error)
    else:
        found = f"it holds {', '.join(keys) or 'no key'}"
    if fingerprint not in keys:
        url = masked(packages.repository_url(session.settings))
        raise Refusal.of(
            "apt-key-mismatch",
            f"{url}Release.key lacks the key {fingerprint}: {found}",
            "If the publisher has announced a new key, set kubernetes_apt_key_fingerprint to it.",
        )
    return File(keys[fingerprint])


def _kept(session: Session) -> File | None:
    """The key that we have. It serves while the repository is out of reach."""
    keyring = _files.current(session, paths.APT_KEYRING)
    try:
        return _pinned(session, keyring.content) if keyring else None
    except Refusal:
        return None
