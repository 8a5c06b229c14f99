"""Builds the bridge that `lan_interface` asks for, and takes it away in a reset."""

from pyinfra_kubevirt.facts.files import HostFiles
from pyinfra_kubevirt.facts.network import NetworkSetup
from pyinfra_kubevirt.findings import Finding, Refusal, Severity
from pyinfra_kubevirt.host import bridge, paths
from pyinfra_kubevirt.host.bridge import BridgeRecord, NetworkChange
from pyinfra_kubevirt.operations.common import files
from pyinfra_kubevirt.operations.host import network_change
from pyinfra_kubevirt.runtime import Change, Session, Steps, step

_GUARD = "The host undoes this after {} s, unless a new login confirms it"


def planned_change(session: Session) -> NetworkChange | None:
    """Return what the settings still need of the host's network. Refuses what cannot be done."""
    settings, record = session.settings, _record(session)
    if not settings.lan_interface or session.is_planned("network-change-pending"):
        return None
    vlans = {guest.lan.vlan for guest in settings.declared_guests if guest.lan and guest.lan.vlan}
    if record and (record.interface, record.bridge) != (settings.lan_interface, settings.bridge):
        raise Refusal.of(
            "bridge-differs",
            f"this library has built {record.bridge} on {record.interface}, and the settings now "
            f"ask for {settings.bridge} on {settings.lan_interface}",
            "Change them back. For another interface, build its bridge yourself, and name that in "
            "lan_bridge in place of lan_interface.",
        )
    if record and vlans <= set(record.vlans):
        return None
    network_change.require_ssh(session)
    network = session.fact(NetworkSetup)
    if record:
        return bridge.adding_vlans(record, network, vlans)
    present = session.fact(HostFiles, network.netplan_files) if network.netplan_files else {}
    return bridge.building(
        session.host_state, network, present, settings.lan_interface, settings.bridge, vlans
    )


@step
def built(session: Session) -> Steps:
    if session.is_planned("network-change-pending"):
        session.plan("bridge-not-built")
        yield Change(f"then build {session.settings.bridge} anew\n    {_guard(session)}")
    if (change := planned_change(session)) is None:
        return
    session.plan("bridge-not-built")
    lines = [f"have netplan add {', '.join(change.made)} on {session.settings.lan_interface}"]
    if change.addressed_before != change.addressed_after:
        lines.append(f"The host's addresses, routes and DNS move to {change.addressed_after}")
    lines += [f"It writes {', '.join(change.files)}", _guard(session)]
    # The user's own files are not shown, since they may hold passwords and keys.
    own = {paths.NETPLAN_BRIDGE: change.files[paths.NETPLAN_BRIDGE]}
    yield Change("\n    ".join(lines), files.diffs(session, own))
    network_change.apply(session, change)


@step
def removed(session: Session) -> Steps:
    if (record := _record(session)) is None:
        return
    present = session.fact(HostFiles, tuple(record.written))
    if edited := [p for p, file in present.items() if file.sha256 != record.written[p]]:
        kept = Finding(
            "file-edited",
            f"{', '.join(edited)} was edited after this library wrote it, so {record.bridge} stays",
            f"The files from before the bridge are in {paths.BRIDGE_RECORD}, in base64.",
            Severity.WARNING,
        )
        session.judge([kept])
        return
    network_change.require_ssh(session)
    what = f"remove {', '.join(record.made)}, and put back {', '.join(record.originals)}"
    yield Change(f"{what}\n    {_guard(session)}")
    network_change.apply(session, bridge.removing(record))
    folder = paths.bridge_drop_in(record.bridge).rpartition("/")[0]
    session.shell.attempt(f"rmdir {folder}")


def _record(session: Session) -> BridgeRecord | None:
    return BridgeRecord.parse(files.current(session, paths.BRIDGE_RECORD))


def _guard(session: Session) -> str:
    return _GUARD.format(session.settings.lan_undo_timeout)
