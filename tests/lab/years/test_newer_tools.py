"""A host with dracut, sudo-rs and uutils, as Ubuntu 26.04 has: from bare to a reset, in order.

LAB_KEEP_DISK makes the tests go on with the guest's present disk.
"""

import json
import os
import subprocess

import pytest

from lab.guest.demo import PYINFRA
from lab.guest.disk import USER
from lab.guest.hardware import AUDIO_DRIVER, CARD, DISPLAY_DRIVER, TWIN
from lab.guest.inventory import write_inventory
from lab.guest.machine import LAB
from lab.newer_tools import NewerToolsGuest
from pyinfra_kubevirt.host import paths
from tests.lab.conftest import run_pyinfra
from tests.lab.test_cycle import host_state
from tests.lab.test_cycle_again import holds_the_card
from tests.lab.test_doctor_on_kernel import run
from tests.rig.expect import refused, succeeded

pytestmark = pytest.mark.lab_years

SITE, RESET = "deploys/site.py", "deploys/reset.py"
IMAGE = "/boot/initrd.img-$(uname -r)"
OWNER, PASSWORD = "owner", "it's $(mine)"
ON_THE_HOST = (DISPLAY_DRIVER, AUDIO_DRIVER)


@pytest.fixture(scope="module")
def guest():
    guest = NewerToolsGuest()
    if not os.environ.get("LAB_KEEP_DISK"):
        guest.reset()
    try:
        guest.up()
        guest.sudo(
            f"id {OWNER} || useradd --create-home --groups sudo {OWNER}; chpasswd -c SHA512; "
            f"cp -r ~{USER}/.ssh ~{OWNER}; chown -R {OWNER} ~{OWNER}/.ssh",
            stdin=f"{OWNER}:{PASSWORD}\n",
        )
        yield guest
    finally:
        guest.stop()


def drivers(guest, card):
    return guest.driver(card.display), guest.driver(card.audio)


def digest(guest, path):
    return guest.sudo(f"sha256sum <{path}")


def doctor(guest, **changes):
    inventory = write_inventory(guest, guest.folder / "test_inventory.py", **changes)
    (host,) = json.loads(run("pyinfra-kubevirt", "doctor", inventory, "--json").stdout)["hosts"]
    return host["links"], {each["code"]: each for each in host["findings"]}


def test_the_guest_has_the_newer_tools_and_not_the_older(guest):
    assert guest.ssh("PATH=$PATH:/usr/sbin which mkinitramfs lsinitramfs").stdout == ""
    assert "sudo-rs" in guest.ssh("sudo -V 2>&1").stdout
    assert guest.sudo("readlink /usr/bin/stat /usr/bin/dd").split() == ["coreutils"] * 2
    assert drivers(guest, CARD) == ON_THE_HOST


def test_a_sudo_rs_that_cannot_take_a_password_is_named(guest):
    result = run_pyinfra(guest, SITE, "--dry", ssh_user=OWNER, _sudo_password=PASSWORD)
    assert "0.2.11" in refused(result, "no-root")


def test_a_failed_dracut_leaves_the_image_and_does_not_reboot(guest):
    before = digest(guest, IMAGE), guest.boot_id(), guest.sudo("ls -A /boot")
    guest.sudo("cat >/etc/dracut.conf.d/bad.conf", stdin='add_dracutmodules+=" absent "\n')
    result = run_pyinfra(guest, "deploys/s00_host.py")
    guest.sudo("rm /etc/dracut.conf.d/bad.conf")
    assert "Module 'absent' cannot be found" in refused(result, "initramfs-failed")
    assert (digest(guest, IMAGE), guest.boot_id(), guest.sudo("ls -A /boot")) == before


def test_site_asks_for_the_password_once_and_proves_the_card(guest):
    guest.use_newer_sudo_rs()
    # An upgrade from a release that had initramfs-tools leaves this behind.
    guest.sudo(f"mkdir -p $(dirname {paths.INITRAMFS_HOOK}); echo : >{paths.INITRAMFS_HOOK}")
    original, boot = digest(guest, IMAGE), guest.boot_id()
    inventory = write_inventory(guest, guest.folder / "test_inventory.py", ssh_user=OWNER)
    output = ""
    # In a session with no terminal, the prompt reads standard input.
    with subprocess.Popen(
        [PYINFRA, "-y", inventory, SITE],
        cwd=LAB.parent,
        text=True,
        start_new_session=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as site:
        site.stdin.write(f"{PASSWORD}\n")
        site.stdin.close()
        for line in site.stdout:
            print(line, end="", flush=True)
            output += line
    assert site.returncode == 0
    assert output.count("sudo password:") == 1
    assert PASSWORD not in output
    assert "BARs assigned" in output.rpartition("Summary")[2]
    assert guest.boot_id() != boot
    assert digest(guest, f"{IMAGE}.previous") == original != digest(guest, IMAGE)
    assert guest.ssh(f"test -e {paths.INITRAMFS_HOOK}").returncode == 1


def test_the_card_was_bound_in_the_initramfs_and_its_twin_was_not(guest):
    assert (drivers(guest, CARD), drivers(guest, TWIN)) == (("vfio-pci",) * 2, ON_THE_HOST)
    assert holds_the_card(guest)
    early, switched, _ = guest.sudo("journalctl -b -o cat").partition("Switching root")
    assert switched
    assert "VFIO - User Level" in early
    taken = "".join(line for line in early.splitlines() if "Initialized bochs" in line)
    assert (CARD.display in taken, TWIN.display in taken) == (False, True), early


def test_the_doctor_uses_the_password_and_judges_the_next_boot(guest):
    links, found = doctor(guest, ssh_user=OWNER, _sudo_password=PASSWORD)
    assert (links["drivers"], links["persistence"]) == ("good", "good")
    assert links["cluster"] not in ("broken", "not checked")
    assert "needs-root" not in found

    guest.use_debians_sudo_rs()
    guest.sudo(f"touch {paths.UDEV_RULE}")
    _, found = doctor(guest, ssh_user=OWNER, _sudo_password=PASSWORD)
    guest.sudo(f"touch -r {IMAGE} {paths.UDEV_RULE}")
    assert "needs-root" in found
    assert "dracut" in found["initramfs-stale"]["remedy"]


def test_a_second_run_changes_nothing(guest):
    guest.sudo(f"echo '{OWNER} ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/{OWNER}")
    before = host_state(guest)
    rerun = run_pyinfra(guest, SITE, ssh_user=OWNER)
    succeeded(rerun)
    assert (rerun.changes, host_state(guest)) == ([], before)


def test_a_reset_gives_the_card_back_and_leaves_nothing_of_ours(guest):
    succeeded(run_pyinfra(guest, RESET, confirm_reset="lab", ssh_user=OWNER))
    assert "pyinfra" not in guest.sudo(f"lsinitrd {IMAGE}").partition("dracut modules:")[2]
    guest.reboot()
    assert drivers(guest, CARD) == ON_THE_HOST
    succeeded(run_pyinfra(guest, RESET, confirm_reset="lab", ssh_user=OWNER))
    left = guest.sudo(
        "find /etc /boot /var/lib -ipath '*pyinfra*' -type f -o -name '*.previous'; "
        "find /usr/lib/dracut -iname '*pyinfra*'"
    )
    assert left.split() == [paths.KEPT_DISKS]
