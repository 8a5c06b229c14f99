"""Gets a host ready to use its restic repository, and deletes backups from it."""

from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256
from posixpath import dirname
from shlex import join, quote

from pyinfra_kubevirt.findings import Finding, Refusal, Severity
from pyinfra_kubevirt.guests.copies.backups import Backup, with_id
from pyinfra_kubevirt.host import paths
from pyinfra_kubevirt.operations.cluster import apt
from pyinfra_kubevirt.remote.restic import Repository
from pyinfra_kubevirt.runtime import Change, Session, Steps

_OLDEST_RESTIC = (0, 14)


def repository_of(session: Session) -> Repository:
    settings = session.settings
    return Repository(session.shell, settings, settings.wait_timeout, session.progress)


def install_restic(session: Session, repository: Repository, purpose: str) -> Steps:
    """Install the distribution's restic if the host has none. A preview can see no further."""
    if (version := repository.version()) is None:
        if not session.shell.attempt("command -v apt-get").ok:
            raise _no_restic("has no restic, and no apt to install it with")
        yield Change(f"install restic, and then {purpose}")
        apt.refresh_lists(session)
        apt.install(session, ["restic"])
    elif version < _OLDEST_RESTIC:
        raise _no_restic("has a restic older than 0.14")


def _no_restic(problem: str) -> Refusal:
    return Refusal.of("restic-absent", f"the host {problem}", "Install restic 0.14 or newer there.")


def must_be_created(session: Session, repository: Repository) -> bool:
    """Tell whether the repository has yet to be made. Refuse if it is gone, not new.

    Otherwise a share that is not mounted would quietly get a new repository on the host's disk.
    """
    if repository.backups() is not None:
        return False
    shell, parent = session.shell, dirname(repository.location.rstrip("/"))
    if repository.location.startswith("/") and not shell.attempt(f"[ -d {quote(parent)} ]").ok:
        raise Refusal.of(
            "backup-repository-absent",
            f"there is no folder {parent} on the host to hold the repository {repository}",
            "Mount or make that folder, or correct backup_repository.",
        )
    if shell.attempt(_is_known(repository)).ok:
        gone = Finding(
            "backup-repository-gone",
            f"this host has made backups to {repository}, and there is no repository there now",
            "Mount it or bring it back. To begin a new one in its place, run once with "
            "backup-repository-gone in waived_findings.",
        )
        session.judge([gone])
    return True


def remember(session: Session, repository: Repository) -> None:
    script = f"mkdir -p {paths.STATE}; echo {_digest(repository)} >>{paths.KNOWN_REPOSITORIES}"
    session.shell.run(
        f"{_is_known(repository)} || {{ {script}; }}", doing=f"writing {paths.KNOWN_REPOSITORIES}"
    )


def _is_known(repository: Repository) -> str:
    return f"grep -qsx {_digest(repository)} {paths.KNOWN_REPOSITORIES}"


def _digest(repository: Repository) -> str:
    """Return a line that stands for the location, without any password that is in it."""
    return sha256(str(repository).rstrip("/").encode()).hexdigest()


def delete_backup(session: Session, name: str, backup_id: str) -> Steps:
    repository, guest = repository_of(session), f"{session.settings.vm_namespace}/{name}"
    backup = with_id((b for b in repository.existing_backups() if b.guest == guest), backup_id)
    yield Change(f"DELETE {backup} from {repository}")
    repository.run(
        f"restic forget --quiet --prune {quote(backup.id)} >/dev/null",
        doing=f"deleting backup {backup.short_id}",
    )


def apply_retention(
    session: Session, repository: Repository, tags: str, before: Sequence[Backup]
) -> None:
    """Delete those of this host's backups with these tags that `backup_keep` gives up."""
    if not (policy := session.settings.backup_keep):
        return
    keep = [f"--keep-{period}={count}" for period, count in ({"last": 1} | policy).items()]
    options = join(["--host", session.node_name, "--tag", tags, "--group-by", "", *keep])
    session.progress("deleting older backups")
    try:
        script = f"restic forget --quiet --prune {options} >/dev/null"
        repository.run(script, doing="deleting older backups")
        left = [backup for kind in repository.contents() for backup in kind]
    except Refusal as refusal:
        # Another host may be storing its own backup. The next run deletes what is due.
        is_busy = refusal.findings[0].code == "backup-repository-locked"
        severity = Severity.WARNING if is_busy else Severity.ERROR
        session.judge(replace(each, severity=severity) for each in refusal.findings)
        return
    for backup in (each for each in before if each not in left):
        session.log(f"Deleted {backup}")
