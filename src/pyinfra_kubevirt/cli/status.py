"""`pyinfra-kubevirt status`: one screen of nodes, cards and guests."""

# First, for gevent.
from pyinfra_kubevirt.cli.inventory import load
from pyinfra_kubevirt.gpu.providers.choice import models_unknown
from pyinfra_kubevirt.settings.guest_values import size_shown

# isort: split
import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

import click

from pyinfra_kubevirt.cli.hosts import SeenHost, read_hosts
from pyinfra_kubevirt.cli.options import data_option, json_option, limit_option
from pyinfra_kubevirt.cli.report import aligned, finding_as_json
from pyinfra_kubevirt.cli.status_rows import card_rows, guest_rows, node_rows
from pyinfra_kubevirt.findings import Finding, Refusal, Severity
from pyinfra_kubevirt.gpu.providers import View
from pyinfra_kubevirt.guests.copies.manifest import time_shown
from pyinfra_kubevirt.objects import Object
from pyinfra_kubevirt.objects.cluster import ClusterState
from pyinfra_kubevirt.runtime.roster import Roster


@click.command()
@click.argument("inventory")
@limit_option
@data_option
@json_option
def status(inventory: str, limit: Sequence[str], data: Sequence[str], wants_json: bool) -> None:
    """Show the nodes, the cards with their holders, and the guests. It changes nothing.

    Exit 1 means that a host or a cluster could not be read, or that a backup is overdue.
    """
    by_cluster: dict[Roster, list[SeenHost]] = {}
    for seen in read_hosts(load(inventory, data, limit)):
        by_cluster.setdefault(Roster.of(seen.host), []).append(seen)
    clusters = [_cluster(roster, hosts) for roster, hosts in by_cluster.items()]
    if wants_json:
        click.echo(json.dumps({"clusters": clusters}))
    else:
        click.echo("\n\n".join(block for each in clusters for block in _as_text(each)))
    raise SystemExit(1 if any(each["problems"] for each in clusters) else 0)


def _cluster(roster: Roster, hosts: Sequence[SeenHost]) -> Object:
    views, problems = [], []
    for seen in hosts:
        faults = [*_why_not_shown(seen), *(f for f in seen.backups.findings if f.is_error)]
        problems += [{"host": seen.host.name} | finding_as_json(each) for each in faults]
        if isinstance(seen.cluster, ClusterState) and not isinstance(seen.state, Refusal):
            views.append(View.of(seen.cluster, seen.state, seen.settings))
    nodes = [row for view in views for row in node_rows(view)]
    addresses = {row["name"]: row["address"] for row in nodes}
    guests = list(guest_rows(views[0].cluster, addresses)) if views else []
    if len(hosts) < len(roster.hosts):
        guests = [row for row in guests if row["node"] in (None, *addresses)]
    for guest, taken in (pair for seen in hosts for pair in seen.backups.newest.items()):
        for row in (row for row in guests if row["name"] == guest):
            row["last_backup"] = taken.astimezone(UTC).isoformat() if taken else None
    warnings = dict.fromkeys(each for seen in hosts for each in seen.support_warnings)
    return {
        "name": roster.control_plane.name,
        "nodes": nodes,
        "cards": [row for view in views for row in card_rows(view)],
        "guests": guests,
        "problems": problems,
        "warnings": list(map(finding_as_json, warnings)),
    }


def _why_not_shown(seen: SeenHost) -> Sequence[Finding]:
    if isinstance(seen.state, Refusal):
        return seen.state.findings
    if not isinstance(seen.cluster, ClusterState):
        problem = f"the host's cluster was not read: {seen.cluster.unseen}"
        remedy = "Check that this login can use sudo, and that the control plane answers on SSH."
        return seen.cluster.findings or [Finding("cluster-unread", problem, remedy)]
    view = View.of(seen.cluster, seen.state, seen.settings)
    if (node := view.node) and seen.cluster.node(node) is None:
        remedy = "Run deploys/site.py to join the host, or correct node_name."
        return [Finding("node-missing", f"the cluster has no node named {node}", remedy)]
    return list(models_unknown(view))


def _as_text(cluster: Object) -> Iterator[str]:
    yield click.style(f"Cluster of {cluster['name']}", bold=True)
    tables: dict[tuple[str, ...], Iterable[list[str | None]]] = {
        ("Node", "State", "Kubernetes", "Address"): map(_node_cells, cluster["nodes"]),
        ("Card", "Node", "Id", "Driver", "Resource", "Proof", "Held by"): map(
            _card_cells, cluster["cards"]
        ),
        ("Guest", "State", "Node", "Disks", "Addresses", "Connect"): map(
            _guest_cells, cluster["guests"]
        ),
        ("Guest", "Last backup"): (
            _backup_cells(guest) for guest in cluster["guests"] if "last_backup" in guest
        ),
    }
    for heading, cells in tables.items():
        if rows := [[cell or "-" for cell in row] for row in cells]:
            yield "\n".join(aligned([heading, *rows]))
    for each in cluster["warnings"]:
        finding = Finding(each["code"], each["problem"], each["remedy"], Severity.WARNING)
        yield click.style(str(finding), fg="yellow")
    for each in cluster["problems"]:
        finding = Finding(each["code"], each["problem"], each["remedy"])
        yield click.style(f"{each['host']}: {finding}", fg="red")


def _node_cells(node: Object) -> list[str | None]:
    state = ("Ready" if node["ready"] else "NotReady") + (", cordoned" if node["cordoned"] else "")
    return [node["name"], state, node["kubernetes"], node["address"]]


def _card_cells(card: Object) -> list[str | None]:
    holders = "not seen" if card["held_by"] is None else ", ".join(card["held_by"])
    known = [card[key] for key in ("address", "node", "id", "driver")]
    return [*known, card["resource"] or "not permitted", card["proof"], holders]


def _size_or_state(disk: Object) -> str:
    is_ready = disk["state"] == "Bound" and disk["bytes"]
    return size_shown(disk["bytes"]) if is_ready else str(disk["state"])


def _guest_cells(guest: Object) -> list[str | None]:
    disks = (f"{disk['name']} ({_size_or_state(disk)})" for disk in guest["disks"])
    ways_in = list(_ways_in(guest["connect"]))
    if guest.get("awaits_install"):
        ways_in = ["its screen, with guest connect --vnc"]
    if lan := guest.get("lan"):
        ways_in.append(f"LAN {lan['address'] or 'by MAC ' + lan['mac']}")
    lists = [", ".join(each) for each in (disks, guest["addresses"], ways_in)]
    return [guest["name"], guest["state"], guest["node"], *lists]


def _ways_in(endpoints: Sequence[Object]) -> Iterator[str]:
    """Name each address once, and join neighbouring ports into ranges."""
    named = None
    for first, *others in _ranges(endpoints):
        ports = f"{first['port']}-{others[-1]['port']}" if others else first["port"]
        # RDP and SSH always get their address, since people copy those.
        is_further = first["protocol"] in ("TCP", "UDP")
        where = "" if is_further and first["address"] == named else f"{first['address']}:"
        target = f" (to {first['guest_port']})" if is_further and _is_remapped(first) else ""
        yield f"{first['protocol']} {where}{ports}{target}"
        named = first["address"]


def _ranges(endpoints: Sequence[Object]) -> list[list[Object]]:
    ranges: list[list[Object]] = []
    for each in endpoints:
        if ranges and _continues(ranges[-1][-1], each):
            ranges[-1].append(each)
        else:
            ranges.append([each])
    return ranges


def _continues(last: Object, endpoint: Object) -> bool:
    is_alike = all(last[key] == endpoint[key] for key in ("protocol", "address"))
    is_next = endpoint["port"] == last["port"] + 1
    return is_alike and is_next and not (_is_remapped(last) or _is_remapped(endpoint))


def _is_remapped(endpoint: Object) -> bool:
    return bool(endpoint["port"] != endpoint["guest_port"])


def _backup_cells(guest: Object) -> list[str | None]:
    taken = guest["last_backup"]
    return [guest["name"], time_shown(datetime.fromisoformat(taken)) if taken else "none"]
