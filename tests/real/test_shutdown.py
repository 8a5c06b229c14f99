"""A plain reboot of the host, with a real VM on the real KubeVirt."""

import pytest

from pyinfra_kubevirt.host import paths
from tests.rig.expect import succeeded

pytestmark = pytest.mark.real_years

BOOT_ID = "cat /proc/sys/kernel/random/boot_id"
# Only an orderly shutdown of the VM runs this, and only a clean unmount keeps what it writes.
NOTE_A_SHUTDOWN = """
systemctl stop shutdown-mark 2>/dev/null || true
rm -f /root/shut-down; sync
systemd-run --unit shutdown-mark --remain-after-exit \
    -p 'ExecStop=/bin/cp /proc/sys/kernel/random/boot_id /root/shut-down' /bin/true
"""


def test_a_plain_reboot_shuts_the_vm_down_before_the_kubelet_goes_and_it_comes_back(target):
    if target.data.get("allow_reboot") is not True:
        pytest.skip("the inventory does not set allow_reboot")
    target.send_image()
    succeeded(target.pyinfra("site"))
    target.turn_off_cloud_init()
    target.in_vm(NOTE_A_SHUTDOWN)
    endpoint, boot_of_vm, before = target.vm_endpoint(), target.in_vm(BOOT_ID), target.sudo(BOOT_ID)

    target.sudo("mkdir -p /var/log/journal; journalctl --flush")
    target.try_sudo("reboot")
    target.wait_for("the reboot", lambda: target.try_sudo(BOOT_ID).stdout not in ("", before))

    journal = target.sudo("journalctl -b -1 -t systemd -t sh -n 1000 -o short-monotonic")
    journal = journal.rpartition(f"Stopping {paths.SHUTDOWN_UNIT}.service")[2]
    print(journal)
    _, is_off, after = journal.partition(f"{target.namespace}_{target.guest['name']} is off")
    assert is_off and "libvirt does not answer" not in journal
    assert "Stopping kubelet.service" in after
    assert target.in_vm("cat /root/shut-down", endpoint) == boot_of_vm
    assert target.in_vm(BOOT_ID, endpoint) != boot_of_vm
