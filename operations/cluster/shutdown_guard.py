"""The systemd unit that shuts the guests down when someone else reboots or powers off the host."""

from pyinfra_kubevirt.host import paths
from pyinfra_kubevirt.operations.cluster.node import node_state
from pyinfra_kubevirt.operations.common import files
from pyinfra_kubevirt.runtime import Change, Session, Steps, step
from pyinfra_kubevirt.templates import render


@step
def installed(session: Session) -> Steps:
    seconds = session.settings.host_shutdown_grace
    wanted = {
        paths.SHUTDOWN_SCRIPT: render("shutdown.sh"),
        paths.SHUTDOWN_ORDER: render("shutdown-order.conf"),
        paths.SHUTDOWN_SERVICE: render("shutdown.service", seconds=seconds),
    }
    unit = node_state(session).service(paths.SHUTDOWN_UNIT)
    if unit.is_enabled and unit.is_active and not files.differing(session, wanted):
        return
    yield Change(
        f"give the guests {seconds} s to shut down whenever the host reboots or powers off",
        files.diffs(session, wanted),
    )
    # systemd stops only a unit that it has started. A reload also orders the running containers.
    start = f"systemctl daemon-reload; systemctl enable --quiet --now {paths.SHUTDOWN_UNIT}"
    files.write(session, wanted, then=start)


@step
def disabled(session: Session) -> Steps:
    """Do this while the unit's file is still there, or systemd would keep the link to it."""
    unit = node_state(session).service(paths.SHUTDOWN_UNIT)
    if unit.is_enabled or unit.is_active:
        yield Change(f"disable {paths.SHUTDOWN_UNIT}.service")
        session.shell.run(
            f"systemctl disable --quiet --now {paths.SHUTDOWN_UNIT}",
            doing=f"disabling {paths.SHUTDOWN_UNIT}.service",
        )
