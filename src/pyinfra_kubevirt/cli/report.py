"""A diagnosis for people and for programs. Lines are never wrapped, so a fix can be pasted."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from textwrap import indent, shorten
from typing import Any

from click import style

from pyinfra_kubevirt.checks.chain import Diagnosis, Link, Verdict
from pyinfra_kubevirt.findings import Finding
from pyinfra_kubevirt.host.cards import Card, functions_of
from pyinfra_kubevirt.host.state import HostState
from pyinfra_kubevirt.stage_commands import runnable

_COLOURS = {
    Verdict.BROKEN: "red",
    Verdict.WARNING: "yellow",
    Verdict.UNCHECKED: "bright_black",
    Verdict.GOOD: "green",
}
_NOTE_WIDTH = 72


def as_json(diagnosis: Diagnosis) -> dict[str, Any]:
    return {
        "name": diagnosis.name,
        "ready": diagnosis.is_ready,
        "functions": sorted(functions_of(diagnosis.cards)),
        "findings": list(map(finding_as_json, diagnosis.findings)),
        "links": {name: link.verdict for name, link in diagnosis.links.items()},
        "cards": [
            {
                "address": card.gpu.address,
                "held_by": diagnosis.holders(card),
                "functions": [
                    {"address": f.address, "id": f.pci_id, "group": f.group, "driver": f.driver}
                    for f in card.functions
                ],
            }
            for card in diagnosis.cards
        ],
    } | ({"usb_devices": usb} if (usb := _usb_rows(diagnosis.state)) else {})


def finding_as_json(finding: Finding) -> dict[str, Any]:
    return {
        "code": finding.code,
        "severity": finding.severity,
        "problem": runnable(finding.problem),
        "remedy": runnable(finding.remedy),
    }


def as_text(diagnosis: Diagnosis) -> str:
    links = diagnosis.links
    broken = next((name for name, link in links.items() if link.verdict is Verdict.BROKEN), None)
    leading = [f for f in links[broken].findings if f.is_error] if broken else []
    if broken:
        headline = style(f"{diagnosis.name}: the first broken link is {broken}", "red", bold=True)
    else:
        unchecked = sum(link.verdict is Verdict.UNCHECKED for link in links.values())
        caveat = f", but {unchecked} of {len(links)} were not checked" if unchecked else ""
        headline = style(f"{diagnosis.name}: no link was found broken{caveat}", bold=True)
    shown = set(leading)
    others = [finding for finding in diagnosis.findings if finding not in shown]
    others.sort(key=lambda finding: not finding.is_error)
    blocks = [
        _findings(leading),
        "\n".join(_link_row(name, link) for name, link in links.items()),
        card_table(diagnosis, diagnosis.cards),
        usb_table(diagnosis.state),
        _findings(others),
    ]
    return "\n\n".join([headline, *(indent(block, "  ") for block in blocks if block)])


def card_table(diagnosis: Diagnosis, cards: Sequence[Card]) -> str:
    rows = [("Card", "Function", "Id", "Group", "Driver", "Held by", "Name")]
    state = diagnosis.state
    nobody = "-" if state.is_root and not state.is_listing else "not seen"
    for card in cards:
        holders = ", ".join(diagnosis.holders(card)) or nobody
        for function in card.functions:
            is_first = function is card.functions[0]
            rows.append(
                (
                    card.gpu.address if is_first else "",
                    function.address,
                    function.pci_id,
                    "-" if function.group is None else str(function.group),
                    function.driver or "none",
                    holders if is_first else "",
                    function.name,
                )
            )
    if not any(row[-1] for row in rows[1:]):
        return "\n".join(aligned([row[:-1] for row in rows])) if cards else ""
    return "\n".join(aligned(rows))


def usb_table(state: HostState) -> str:
    """List the USB devices that `usb_devices` can name; empty if the host has none."""
    rows = [[text or "-" for text in row.values()] for row in _usb_rows(state)]
    heading = ("USB id", "Port", "Controller", "Host uses it for", "Name")
    return "\n".join(aligned([heading, *rows])) if rows else ""


def _usb_rows(state: HostState) -> list[dict[str, str]]:
    return [
        {
            "id": each.usb_id,
            "port": each.port,
            "controller": each.controller,
            "host_use": " and ".join(state.uses.get(each.port, ())),
            "name": each.name,
        }
        for each in state.usb_devices
        if not each.is_hub
    ]


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def _link_row(name: str, link: Link) -> str:
    codes = ", ".join(dict.fromkeys(finding.code for finding in link.findings))
    note = codes or shorten(runnable(link.note), _NOTE_WIDTH, placeholder=" ...")
    return f"{name:<13}{style(f'{link.verdict:<13}', _COLOURS[link.verdict])}{note}"


def _findings(findings: Iterable[Finding]) -> str:
    """Format the findings. Consecutive findings with the same fix show that fix once."""
    blocks = []
    for remedy, run in groupby(findings, key=lambda finding: finding.remedy):
        lines = [f"{f.severity} [{f.code}] {f.problem}".replace("\n", "\n    ") for f in run]
        blocks.append("\n".join([*lines, indent(f"Fix: {remedy}", "    ")]))
    return runnable("\n".join(blocks))
