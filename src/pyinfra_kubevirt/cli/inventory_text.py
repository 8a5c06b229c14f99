"""Writes the commented inventory file that `init` leaves for the user."""

import re
from collections.abc import Iterator, Mapping, Sequence
from textwrap import wrap
from typing import Any

from pydantic import SecretStr

from pyinfra_kubevirt.cli.proposal import Proposal, possible_cards
from pyinfra_kubevirt.host.cards import candidates, host_claims
from pyinfra_kubevirt.host.role import Role
from pyinfra_kubevirt.redaction import without_url_secrets
from pyinfra_kubevirt.settings import Settings
from pyinfra_kubevirt.stage_commands import runnable

_SECRET = re.compile("password|passphrase|secret|token|unattended")


_EXAMPLES = {
    "windows_vm_image_remote_path": "/srv/Win11.iso",
    "windows_vm_unattended": {"accept_eula": False, "user": "", "password": "", "edition": "Pro"},
    "windows_vm_gpu_driver": "/srv/gpu-driver.exe",
    "windows_vm_timezone": "Europe/Berlin",
    "metallb_addresses": ["192.0.2.200-192.0.2.220"],
}


def secret_keys(values: Mapping[str, Any]) -> list[str]:
    parsed = {**values, **Settings.from_data(values).model_dump()}
    return [key for key in values if _SECRET.search(key) or _is_secret(parsed[key])]


def inventory_text(hosts: Sequence[Proposal]) -> str:
    """Return the file. Several hosts make one cluster, whose control plane is the first."""
    groups = {"control_plane": hosts[:1], "workers": hosts[1:]} if hosts[1:] else {"hosts": hosts}
    lines = ["# Every setting is described in docs/settings.md."]
    for host in hosts:
        lines += ["#", f"# GPUs in {host.name!r}:" if hosts[1:] else "# GPUs in this host:"]
        for card in possible_cards(host.state):
            notes = [f"on {card.gpu.driver or 'no driver'}", *host_claims(host.state, card)]
            lines.append(f"#   {card.gpu}: {', '.join(notes)}")
    for group, members in groups.items():
        lines += ["", f"{group} = ["]
        lines += [line for host in members for line in _host_lines(host)]
        lines.append("]")
    return "\n".join([*lines, ""])


def _host_lines(host: Proposal) -> list[str]:
    first_gpu = [gpu.address for gpu in candidates(host.state)[:1]]
    examples = {"gpu_pci_addresses": first_gpu} | _EXAMPLES
    if host.state.role is not Role.ALONE:
        # It holds for the whole cluster, so one host's entry is the wrong place for it.
        del examples["metallb_addresses"]
    unset = {key: value for key, value in examples.items() if key not in host.values}
    secrets = secret_keys(host.values)
    kept = {key: value for key, value in host.values.items() if key not in secrets}
    entries = [*_entries(kept, ""), *_entries(unset, "# ")]
    entries += [f"# {key!r} holds a secret, so it was left out." for key in secrets]
    data = [f"            {entry}" for entry in entries]
    return ["    (", f"        {host.name!r},", "        {", *data, "        },", "    ),"]


def _is_secret(value: object) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_is_secret, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, SecretStr) or without_url_secrets(str(value)) != str(value)


def _entries(values: Mapping[str, Any], prefix: str) -> Iterator[str]:
    for key, value in values.items():
        if field := Settings.model_fields.get(key):
            lines = wrap(runnable(field.description or ""), 86, break_on_hyphens=False)
            yield from (f"# {line}" for line in lines)
        yield f"{prefix}{key!r}: {value!r},"
