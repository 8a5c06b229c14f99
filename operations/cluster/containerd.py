"""containerd, configured for Kubernetes and running that configuration."""

from collections.abc import Iterator
from shlex import quote

from pyinfra_kubevirt.cluster import containerd, proxy
from pyinfra_kubevirt.findings import Finding, Refusal
from pyinfra_kubevirt.host import paths
from pyinfra_kubevirt.host.files import File, masked
from pyinfra_kubevirt.operations.cluster.node import node_state, note_service
from pyinfra_kubevirt.operations.common import files
from pyinfra_kubevirt.runtime import Change, Session, Steps, step
from pyinfra_kubevirt.templates import render

# Touch the files first: one dated in the future would make a restart look needed for ever.
_RESTART = f"""touch -c {" ".join(paths.READ_BY_CONTAINERD)}
systemctl daemon-reload
systemctl restart containerd || {{ journalctl -u containerd -n 10 -o cat >&2; exit 1; }}"""


def missing_consent(session: Session) -> Iterator[Finding]:
    users = node_state(session).containerd.other_users
    given = session.settings.private_ca
    # containerd reads the trusted CAs only when it starts.
    wanted = {**_wanted(session), **({paths.PRIVATE_CA: File.of(given)} if given else {})}
    is_owed = files.differing(session, wanted) or _needs_restart(session)
    if users and is_owed and not session.settings.allow_containerd_reconfigure:
        yield Finding(
            "containerd-shared",
            f"containerd must be reconfigured and restarted, but others use it: {', '.join(users)}",
            "Set allow_containerd_reconfigure=True. Your own keys in its configuration are kept, "
            "and running containers survive the restart.",
        )


@step
def configured(session: Session) -> Steps:
    yield from configure(session)


def configure(session: Session) -> Steps:
    session.judge(missing_consent(session))
    wanted = _wanted(session)
    changes = files.differing(session, wanted)
    # A change to the mirror's file needs no restart: containerd reads it at each pull.
    restart = bool(changes.keys() - {paths.REGISTRY_MIRROR}) or _needs_restart(session)
    actions = [f"write {path}" if file else f"remove {path}" for path, file in changes.items()]
    actions += ["restart containerd"] * restart
    actions += ["start it at boot"] * (not node_state(session).service("containerd").is_enabled)
    if not restart:
        _require_systemd_cgroups(session)
    if not actions:
        return
    session.plan("cgroup-driver-mismatch", "block-volumes-root-only")
    yield Change(", ".join(actions), files.diffs(session, wanted))
    if restart and (config := wanted[paths.CONTAINERD_CONFIG]):
        _try_out(session, config)
    note_service(session, "containerd")
    before = files.current(session, paths.CONTAINERD_CONFIG)
    files.write(session, wanted)
    session.shell.run("systemctl enable --quiet containerd", doing="enabling containerd")
    if restart and not (result := session.shell.attempt(_RESTART)).ok:
        # Put the old configuration back, because other software may depend on containerd.
        files.write(session, {paths.CONTAINERD_CONFIG: before})
        session.shell.attempt("systemctl reset-failed containerd; systemctl restart containerd")
        doing = "starting containerd (its earlier configuration is back in place)"
        raise session.shell.failure(doing, masked(result.tail))


def pending_diffs(session: Session) -> str:
    return files.diffs(session, _wanted(session))


def _wanted(session: Session) -> files.Wanted:
    existing = files.current(session, paths.CONTAINERD_CONFIG)
    wanted: dict[str, File | None] = {
        paths.CONTAINERD_CONFIG: containerd.configuration(existing, session.settings)
    }
    if mirror := (session.settings.registry_mirror or "").rstrip("/"):
        wanted[paths.REGISTRY_MIRROR] = render(
            "hosts.toml",
            0o600 if "@" in mirror else 0o644,
            url=mirror,
            names_the_api="/v2/" in mirror,
        )
    else:
        wanted |= files.withdrawn(session, paths.REGISTRY_MIRROR)
    if variables := proxy.environment(session.settings):
        wanted[paths.CONTAINERD_PROXY] = render("containerd-proxy.conf", 0o600, variables=variables)
    else:
        wanted |= files.withdrawn(session, paths.CONTAINERD_PROXY)
    return wanted


def _needs_restart(session: Session) -> bool:
    state = node_state(session)
    return not (state.service("containerd").is_active and state.containerd.runs_its_configuration)


def _require_systemd_cgroups(session: Session) -> None:
    """Refuse if containerd's default runtime does not use systemd cgroups.

    Even if config.toml is right, a file that it imports may have changed the default runtime.
    """
    seen = session.host_state.node.containerd
    if seen is None or seen.cgroup_driver != "cgroupfs":
        return
    # Ask containerd, since only it knows which of the imported files it reads.
    dump = session.shell.read(
        "containerd config dump", doing="reading containerd's configuration", secret=True
    )
    if not containerd.uses_systemd_cgroups(dump):
        raise Refusal.of(
            "containerd-config-unusable",
            f"containerd's default runtime {seen.runtime} lacks SystemdCgroup, which makes pods "
            "restart again and again",
            "Set SystemdCgroup = true in that runtime's options in "
            f"{seen.runtime_import or 'the file that defines it'}, and restart containerd.",
        )


def _try_out(session: Session, config: File) -> None:
    """Have containerd read the new configuration, and refuse if it is unusable.

    The trial file is put beside the real one, so that its imports resolve.
    """
    result = session.shell.attempt(
        f"""mkdir -p /etc/containerd; trial=/etc/containerd/.trial~; trap 'rm -f $trial' EXIT
(umask 077; printf %s {quote(config.text)} >$trial) && containerd --config $trial config dump""",
        secret=True,
    )
    if not result.ok:
        problem = f"containerd rejects it: {masked(result.stderr)}"
    elif not containerd.uses_systemd_cgroups(result.stdout):
        # containerd 2.1 drops a version 2 file's CRI keys once it imports one of version 3.
        problem = (
            "a file that it imports leaves the default runtime without SystemdCgroup, or the "
            "files mix the formats of version 2 and version 3"
        )
    else:
        return
    raise Refusal.of(
        "containerd-config-unusable",
        f"{paths.CONTAINERD_CONFIG} was left as it is, because with this library's keys "
        f"added {problem}",
        "Correct the file and those that it imports; or move it away, and the next run "
        "writes a new file.",
    )
