"""What a VM has in each state of its install, and what keeps Setup from starting."""

import pytest

from pyinfra_kubevirt import Settings
from pyinfra_kubevirt.disks.volumes import INSTALL
from pyinfra_kubevirt.guests.vm import virtual_machine
from pyinfra_kubevirt.guests.windows.check_install import only_the_system_disk, suits_edition
from pyinfra_kubevirt.guests.windows.install_state import (
    Install,
    install_of,
    is_installing,
    while_installing,
)
from pyinfra_kubevirt.guests.windows.setup_status import SetupStatus

WITH_DATA = {"disks": [{"name": "data", "size": "1Gi"}], "cloud_init": "#ps1\n1", "os": "windows"}


def machine(guest, state):
    return virtual_machine(Settings(), guest, "cad-disk", {}, install=state)


@pytest.mark.parametrize(
    ("note", "state"),
    [("", Install.NONE), ("owed", Install.OWED), ("done", Install.DONE), ("later", Install.DONE)],
)
def test_only_a_disk_that_was_made_for_it_is_owed_an_install(windows, note, state):
    disk = {"metadata": {"annotations": {INSTALL: note}}}
    assert install_of(windows(), disk) is state
    assert install_of(windows({"unattended": None}), disk) is not Install.OWED


def test_the_answer_cd_and_the_data_disks_are_never_attached_together(windows):
    guest = windows(WITH_DATA | {"pci_devices": ["03:00.0"], "usb_devices": ["1234:5678"]})
    bare = while_installing(guest)
    during, after = machine(bare, Install.OWED), machine(guest, Install.INSTALLED)
    assert (bare.pci_devices, bare.usb_devices) == ((), ())
    assert is_installing(during) and not is_installing(after)
    assert not list(only_the_system_disk("cad", during["spec"]["template"]["spec"]))
    (finding,) = only_the_system_disk("cad", after["spec"]["template"]["spec"])
    assert "cloud-init, disk-data" in finding.problem


def test_a_drive_that_someone_passed_through_rules_the_install_out():
    devices = {"hostDevices": [{"name": "function0"}, {"name": "nvme"}]}
    (finding,) = only_the_system_disk("cad", {"domain": {"devices": devices}})
    assert "attached nvme to" in finding.problem and not finding.is_waivable


def test_the_default_guest_suits_windows_11_and_a_small_one_hears_all_that_it_lacks(
    windows, edition
):
    assert not list(suits_edition(windows(), edition()))
    small = windows({"cpus": 1, "memory": "2Gi", "tpm": False})
    (finding,) = suits_edition(small, edition())
    assert finding.problem.endswith("needs: memory of 4Gi, 2 cpus, tpm")
    assert not list(suits_edition(small, edition(build=19045)))


def test_a_status_gives_its_failures_and_ignores_what_is_not_ours():
    lines = ["began setup", "failed script-1 -5", "\x1b[2J", "failed script-2 interrupted", "done"]
    status = SetupStatus.parse(lines)
    first, second = (each.problem for each in status.findings("cad"))
    assert status.is_done and first.endswith("script 1 ended with the exit code -5")
    assert second.endswith("script 2 was cut short by a reboot")
