"""Starts Windows Setup on a blank disk, and follows it until Windows reports the end."""

import time
from contextlib import suppress

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.guests.vm import instance_of
from pyinfra_kubevirt.guests.windows.check_install import only_the_system_disk
from pyinfra_kubevirt.guests.windows.setup_status import LOGS, SetupStatus
from pyinfra_kubevirt.kube.errors import ApiError
from pyinfra_kubevirt.objects import Ref, dig
from pyinfra_kubevirt.objects.run_state import stays_off
from pyinfra_kubevirt.operations.guests import power
from pyinfra_kubevirt.operations.guests.windows.screenshots import with_screen
from pyinfra_kubevirt.remote.launcher import Launcher
from pyinfra_kubevirt.runtime import Session
from pyinfra_kubevirt.settings.guest_values import MIB, size_shown

# The firmware and the prompt read less than this. Setup's boot image is far larger.
_BOOTED_BYTES = 16 * MIB
_BOOT_TRIES = 2
_BETWEEN_KEYS = 0.5
_BETWEEN_LOOKS = 5
# Windows writes a little even while it waits for a click.
_PROGRESS_BYTES = 64 * MIB
_MOST_TIMEOUTS = 16


def boot_from_cd(session: Session, launcher: Launcher) -> None:
    """Answer "Press any key to boot from CD", if and only if the system disk is blank.

    Nothing else starts Setup, so a disk that holds anything is never wiped.
    """
    vm = Ref.of(launcher.vmi)
    for _ in range(_BOOT_TRIES):
        if not launcher.has_blank_disk():
            return
        session.judge(only_the_system_disk(vm.name, launcher.vmi["spec"]))
        session.progress(f"guest {vm.name}: starting Windows Setup from its CD")
        # The prompt lasts five seconds, and may be over by now.
        before = launcher.traffic(after="reset {}").read
        deadline = time.monotonic() + max(session.settings.guest_boot_timeout, 30)
        while time.monotonic() < deadline:
            # The keys end as soon as Setup loads, or they would press its buttons.
            if launcher.traffic(after="send-key {} KEY_ENTER").read - before > _BOOTED_BYTES:
                return
            time.sleep(_BETWEEN_KEYS)
    raise with_screen(
        "install-not-booted",
        f"guest {vm.name} did not boot from its install CD",
        "If the screen says Access Denied, Secure Boot does not trust the CD. If the guest's "
        "firmware is only slow, raise guest_boot_timeout.",
        launcher,
    )


def wait_for_setup(session: Session, vm: Ref) -> None:
    """Return once setup.ps1 reports its end. Refuse if the guest stops getting on."""
    timeout = session.settings.wait_timeout
    began = moved_at = time.monotonic()
    last: tuple[object, ...] = ()
    status, written = SetupStatus(), 0
    while True:
        launcher = _running(session, vm)
        if (lines := launcher.ask("windows/status.ps1")) is not None:
            status = SetupStatus.parse(lines)
        if status.is_done:
            return
        # The guest may be between two instances.
        with suppress(ApiError):
            written = launcher.traffic().written
        doing = status.step or "Windows Setup"
        session.progress(f"guest {vm.name}: {doing}, with {size_shown(written)} written")
        now = time.monotonic()
        if (mark := (status.step, written // _PROGRESS_BYTES)) != last:
            last, moved_at = mark, now
        if now - moved_at > timeout or now - began > _MOST_TIMEOUTS * timeout:
            raise with_screen(
                "install-stalled",
                f"the install of guest {vm.name} has stalled at this step: {doing}",
                f"If Windows has started, read {LOGS}\\setup.log there. To go on waiting, run "
                "again. To start over, which loses what is on the system disk, run "
                f"`deploys/s14_windows_vm_reimport.py --data confirm_reimport={vm.name}` first.",
                launcher,
            )
        time.sleep(_BETWEEN_LOOKS)


def _running(session: Session, vm: Ref) -> Launcher:
    """Return the guest's launcher, waiting through a restart after a crash."""
    client = session.cluster
    while True:
        session.roster.read_cache.end()
        vmi = client.get(instance_of(vm))
        if not dig(vmi, "metadata", "deletionTimestamp") and (found := Launcher.of(client, vmi)):
            return found
        if stays_off(power.existing(session.cluster_handle, vm), vmi):
            raise Refusal.of(
                "install-interrupted",
                f"guest {vm.name} was shut down before its install had ended",
                "Run again: that starts the guest, and the install goes on.",
            )
        power.wait_running(session.cluster_handle, vm)
        time.sleep(1)
