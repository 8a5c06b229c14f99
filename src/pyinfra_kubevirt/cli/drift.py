"""`pyinfra-kubevirt drift`: what site would change, with an exit status for cron and CI."""

# First, for gevent.
from pyinfra_kubevirt.cli.inventory import load, settings_of
from pyinfra_kubevirt.runtime.pyinfra_internals.hosts import mark_failed, on_each_host

# isort: split
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

import click
from pyinfra.api.connect import disconnect_all
from pyinfra.api.exceptions import DeployError
from pyinfra.api.host import Host
from pyinfra.api.state import State

from pyinfra_kubevirt.cli.options import data_option, json_option, limit_option
from pyinfra_kubevirt.cli.report import finding_as_json
from pyinfra_kubevirt.deploys import site
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.remote.ssh import log_in
from pyinfra_kubevirt.runtime.pyinfra_internals.preview import preview
from pyinfra_kubevirt.runtime.run_report import RunReport
from pyinfra_kubevirt.stage_commands import runnable

_EXIT_STATUS = {"none": 0, "problem": 1, "drift": 3}


@click.command()
@click.argument("inventory")
@limit_option
@data_option
@json_option
def drift(inventory: str, limit: Sequence[str], data: Sequence[str], wants_json: bool) -> None:
    """List what site would change. It changes nothing.

    Exit 0 means no drift, 3 drift, 1 a problem that would stop site, and 2 bad input.
    """
    report = _preview_site(load(inventory, data, limit))
    has_problem = any(finding.is_error for finding in report.findings)
    result = "problem" if has_problem else "drift" if report.changes else "none"
    if wants_json:
        changes = [replace(c, description=runnable(c.description)) for c in report.changes]
        findings = [finding_as_json(f) | {"hosts": on} for f, on in report.findings.items()]
        answer = {"result": result, "changes": list(map(asdict, changes)), "findings": findings}
        click.echo(json.dumps(answer))
    else:
        click.echo(runnable("\n".join(_lines(report, result))))
    raise SystemExit(_EXIT_STATUS[result])


def _preview_site(state: State) -> RunReport:
    # All that the stages log is in the report as well.
    logging.getLogger("pyinfra").disabled = True
    report = RunReport.of(state)
    hosts = [host for host in state.inventory if state.is_host_in_limit(host)]
    for host in hosts:
        settings_of(host)

    def connect(host: Host) -> None:
        try:
            log_in(host)
            state.activate_host(host)
        except Refusal as refusal:
            mark_failed(host)
            report.add_finding(host.name, *refusal.findings)

    try:
        on_each_host(state, connect, hosts)
        preview(state, site)
    except DeployError as error:
        raise click.UsageError(str(error)) from None
    finally:
        disconnect_all(state)
    return report


def _lines(report: RunReport, result: str) -> Iterator[str]:
    for change in report.changes:
        yield f"{change.host}: would {change.description}"
    for finding, hosts in report.findings.items():
        yield f"{', '.join(hosts)}: {finding}"
    yield {
        "none": "No drift: site would change nothing.",
        "drift": "To see the diffs, run `deploys/site.py --dry`.",
        "problem": "The errors above would stop site, so there may be more drift than is listed.",
    }[result]
