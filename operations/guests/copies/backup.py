"""Backs guests up: a consistent copy on the host, which restic then stores."""

from collections.abc import Sequence
from contextlib import suppress
from shlex import join, quote

from pyinfra_kubevirt.findings import Finding, Refusal
from pyinfra_kubevirt.guests.copies import restic_output
from pyinfra_kubevirt.guests.copies.backups import Backup, tags_of, with_id
from pyinfra_kubevirt.guests.copies.manifest import DISKS, Manifest
from pyinfra_kubevirt.objects import Ref
from pyinfra_kubevirt.objects.labels import KUBEVIRT_API, is_ours
from pyinfra_kubevirt.operations.guests.copies import downtime
from pyinfra_kubevirt.operations.guests.copies.capture import (
    STAMP,
    Capture,
    capture,
    changed_meanwhile,
    plan_capture,
)
from pyinfra_kubevirt.operations.guests.copies.lookup import acts_on, read_storage
from pyinfra_kubevirt.operations.guests.copies.repository import (
    apply_retention,
    install_restic,
    must_be_created,
    remember,
    repository_of,
)
from pyinfra_kubevirt.operations.guests.copies.store import watching
from pyinfra_kubevirt.remote.restic import Repository
from pyinfra_kubevirt.runtime import Change, Session, Steps
from pyinfra_kubevirt.settings.guest_values import size_shown

# restic stores a backup even if a file could not be read (exit 3), or changed as it was read.
# The same command forgets such a backup, so that this happens even if the run dies.
_STORE = r"""
cd {copy}
before=$(find {disks} {stamp})
status=0
# Open for reading too, since Ctrl-C deletes the folder while restic goes on.
: >../log; exec 3<../log
restic backup --json --force {options} . >>../log 2>../errors || status=$?
[ "$before" = "$(find {disks} {stamp})" ] || status=changed
cat ../errors >&2 || true
summary=$(grep '"message_type":"summary"' <&3 || true)
if [ $status = 0 ]; then echo "$summary"; exit; fi
id=$(echo "$summary" | sed -n 's/.*"snapshot_id":"\([0-9a-f]*\)".*/\1/p')
if [ "$id" ] && ! restic forget --quiet "$id" >/dev/null 2>&1; then
    echo "Backup $id is not a consistent copy, and could not be deleted. Delete it." >&2
    exit 1
fi
[ $status = changed ] && echo changed
"""


def guests_on_host(session: Session) -> list[str]:
    """Return our guests whose disks are on this host, declared or not."""
    machines = session.cluster.list(KUBEVIRT_API, "VirtualMachine", session.settings.vm_namespace)
    names = [Ref.of(vm).name for vm in filter(is_ours, machines)]
    return [
        name
        for name in names
        if acts_on(session, name) and read_storage(session, name).node in (None, session.node_name)
    ]


def back_up(session: Session, names: Sequence[str], *, verify: bool) -> Steps:
    """Back up each guest. One that fails does not keep the others from their backups."""
    repository = repository_of(session)
    failures: list[Finding] = []
    planned = {}
    for name in names:
        try:
            planned[name] = str(plan_capture(session, read_storage(session, name), may_link=True))
        except Refusal as refusal:
            failures += refusal.findings
    work = [f"back up guest {name} to {repository}: {plan}" for name, plan in planned.items()]
    if failures and session.previewing and work:
        session.log("Would " + "\n    and ".join(work))
    elif work:
        yield from install_restic(session, repository, "\n    and ".join(work))
        is_new = must_be_created(session, repository)
        work = [f"create the repository {repository}"] * is_new + work
        work += ["read each backup back and compare it"] * verify
        if policy := session.settings.backup_keep:
            work.append(f"DELETE their older backups from this host, beyond {policy}")
        yield Change("\n    and ".join(work))
        if is_new:
            repository.run("restic init --quiet", doing=f"creating the repository {repository}")
        remember(session, repository)
        for name in planned:
            try:
                if failures:
                    # No further guest is to be shut down for a repository that has gone away.
                    repository.existing_backups()
                _back_up_one(session, repository, name, verify=verify)
            except Refusal as refusal:
                failures += refusal.findings
    if failures:
        raise Refusal(*dict.fromkeys(failures))


def _back_up_one(session: Session, repository: Repository, name: str, *, verify: bool) -> None:
    # Planned again, since the guests before it may have taken hours.
    storage = read_storage(session, name)
    plan = plan_capture(session, storage, may_link=True)
    with plan.store.workspace():
        manifest = capture(session, plan)
        backup_id, added = _store(session, repository, plan)
        # A folder that was unmounted meanwhile takes restic's files without an error.
        backups = repository.existing_backups()
        backup = with_id(backups, backup_id)
        if verify:
            _verify(session, repository, plan, manifest, backup)
    checked = ", and it reads back the same" * verify
    session.log(f"Stored {backup}: it added {size_shown(added)} to the repository{checked}")
    apply_retention(session, repository, tags_of(backup.guest, backup.volume), backups)
    downtime.wait_until_as_before(session, storage)


def _store(session: Session, repository: Repository, plan: Capture) -> tuple[str, int]:
    """Run restic on the copy. Return the backup's id, and the bytes of new data in it."""
    storage, doing = plan.storage, f"backing up guest {plan.storage.name}"
    volume = storage.claims[storage.system_claim]["spec"]["volumeName"]
    tags = tags_of(f"{storage.namespace}/{storage.name}", volume)
    options = join(["--host", session.node_name, "--tag", tags])
    script = _STORE.format(copy=quote(plan.store.copy), disks=DISKS, stamp=STAMP, options=options)

    def describe(log: str) -> str:
        share = restic_output.last_message(log, "status").get("percent_done", 0)
        return f"{doing}: restic has read {share:.0%}"

    session.progress(doing)
    with watching(session, f"tail -n 2 {quote(plan.store.work)}/log", describe):
        output = repository.run(script, doing=doing)
    if output.strip() == "changed":
        raise changed_meanwhile(storage.name)
    summary = restic_output.last_message(output, "summary")
    if not summary.get("snapshot_id"):
        raise Refusal(restic_output.failure(doing, "restic named no new backup"))
    return str(summary["snapshot_id"]), int(summary.get("data_added", 0))


def _verify(
    session: Session, repository: Repository, plan: Capture, manifest: Manifest, backup: Backup
) -> None:
    """Read the whole backup from the repository, and compare it with what was given to restic."""
    doing, whole = f"verifying backup {backup.short_id}", quote(backup.id)
    lines = [
        f"cd {quote(plan.store.copy)}",
        f"restic restore --no-cache --quiet --exclude /{DISKS} --target ../read {whole} >/dev/null",
        f"diff -rq --exclude {DISKS} . ../read >&2",
        *(
            f"restic dump --no-cache {whole} /{disk.path} | cmp - {disk.path} >&2"
            for disk in manifest.disks
        ),
    ]
    session.progress(doing)
    try:
        repository.run("\n".join(lines), doing=doing)
    except Refusal as refusal:
        if (finding := refusal.findings[0]).code not in ("backup-failed", "backup-damaged"):
            raise
        # Or it would count as the newest backup, for a restore and for backup_max_age.
        fate = f"Backup {backup.short_id} could not be deleted. Delete it."
        with suppress(Refusal):
            repository.run(f"restic forget --quiet {whole} >/dev/null", doing=doing)
            fate = f"Backup {backup.short_id} has been deleted."
        raise Refusal(restic_output.damaged(f"{finding.problem}\n{fate}")) from None
