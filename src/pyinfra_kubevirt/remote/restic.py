"""Runs restic on a host. Its secrets travel in the script, and reach it as its environment."""

import re
import time
from collections.abc import Callable
from shlex import quote

from pyinfra_kubevirt.cluster import proxy
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.guests.copies import restic_output
from pyinfra_kubevirt.guests.copies.backups import (
    OUR_TAG,
    Backup,
    ClusterBackup,
    parse_backups,
    parse_cluster_backups,
)
from pyinfra_kubevirt.redaction import without_url_secrets
from pyinfra_kubevirt.remote.shell import Result, Shell
from pyinfra_kubevirt.settings import Settings

READ_ONLY = "--no-lock --no-cache"
_LOCK_RETRY_SECONDS = 5


class Repository:
    def __init__(
        self,
        shell: Shell,
        settings: Settings,
        patience: float,
        progress: Callable[[str], None] = lambda _: None,
    ) -> None:
        """`patience` is how many seconds a listing, or the wait for a lock, may take."""
        if not (settings.backup_repository and settings.backup_password):
            raise Refusal.of(
                "backup-not-configured",
                "backups need both backup_repository and backup_password",
                "Set them in the inventory; see docs/backups.md.",
            )
        self.location = settings.backup_repository
        self._shell, self._patience, self._progress = shell, patience, progress
        given = {"RESTIC_PASSWORD": settings.backup_password, **settings.backup_environment}
        self._secrets = {name: value.get_secret_value() for name, value in given.items()}
        self._environment = proxy.environment(settings) | {
            "RESTIC_REPOSITORY": self.location,
            "RESTIC_PROGRESS_FPS": "0.5",
            **self._secrets,
        }

    def __str__(self) -> str:
        return without_url_secrets(self.location)

    def version(self) -> tuple[int, int] | None:
        """Return the host's restic version, or None if it has no restic."""
        output = self._shell.read("restic version 2>/dev/null || true", doing="asking restic")
        found = re.search(r"restic (\d+)\.(\d+)", output)
        return (int(found[1]), int(found[2])) if found else None

    def backups(self) -> list[Backup] | None:
        """Return the guests' backups, oldest first, or None if there is no repository."""
        listing = self._listing()
        return None if listing is None else parse_backups(listing)

    def existing_backups(self) -> list[Backup]:
        return self.contents()[0]

    def contents(self) -> tuple[list[Backup], list[ClusterBackup]]:
        """Return the guests' backups and the clusters', each oldest first."""
        if (listing := self._listing()) is None:
            raise Refusal.of(
                "backup-repository-absent",
                f"there is no restic repository at {self}",
                "Mount it, or correct backup_repository. The first backup creates a new one.",
            )
        return parse_backups(listing), parse_cluster_backups(listing)

    def run(self, script: str, *, doing: str) -> str:
        """Run a script that calls `restic`, and again while another restic holds the lock."""
        deadline = time.monotonic() + self._patience
        is_first = True
        while not (result := self._attempt(script)).ok:
            is_late = time.monotonic() > deadline and not is_first
            if is_late or not restic_output.is_locked(result.stderr):
                raise self._failure(doing, result)
            self._progress(f"{doing}: another restic holds the repository's lock")
            time.sleep(0 if is_first else _LOCK_RETRY_SECONDS)
            is_first = False
            # This removes only the locks of processes that are gone.
            self._attempt("restic unlock")
        return result.stdout

    def _listing(self) -> str | None:
        result = self._attempt(
            f"limit={self._patience:.0f}; restic snapshots {READ_ONLY} --json --tag {OUR_TAG}"
        )
        if result.ok:
            return result.stdout
        if re.search(r"restic\W*(not found|No such file)", result.stderr):
            raise Refusal.of(
                "restic-absent",
                f"{self._shell.host.name} has no restic, so it cannot read the backups",
                "Install restic there. A backup or a restore installs it with apt.",
            )
        if restic_output.is_absent(result.stderr):
            return None
        raise self._failure(f"reading the repository {self}", result)

    def _attempt(self, script: str) -> Result:
        exports = " ".join(f"{name}={quote(value)}" for name, value in self._environment.items())
        function = f'restic() (export {exports}; exec timeout "$limit" restic "$@")'
        return self._shell.attempt(f"set -e; limit=0\n{function}\n{script}", secret=True)

    def _failure(self, doing: str, result: Result) -> Refusal:
        if result.stderr.lstrip().startswith("sudo"):
            return self._shell.failure(doing, result.stderr)
        return Refusal(restic_output.failure(doing, result.stderr, self._secrets.values()))
