"""The bridge, a guest's drive, huge pages and dedicated CPUs, on a real kernel. Run in order."""

import json
import os
import subprocess

import pytest

from lab.guest import workstation as ws
from lab.guest.demo import PYINFRA
from lab.guest.disk import ADDRESS, FILES, MAC, NETPLAN_FILE
from lab.guest.inventory import VM_NAME, write_inventory
from lab.guest.machine import LAB
from pyinfra_kubevirt.host import paths
from pyinfra_kubevirt.host.numa import cpus_in
from tests.lab.conftest import run_pyinfra
from tests.rig.expect import refused, succeeded

pytestmark = pytest.mark.lab_workstation

HOST, SITE, RESET = "deploys/s00_host.py", "deploys/site.py", "deploys/reset.py"
CARD = {"gpu_pci_addresses": [ws.FAR_CARD.display], "gpu_extra_functions": [ws.FAR_CARD.audio]}
BRIDGED = {"lan_interface": ws.UPLINK, "lan_undo_timeout": 60}
WORKSTATION = BRIDGED | {
    "allow_guest_shutdown": True,
    "windows_vm_lan": {"vlan": ws.VLAN},
    "windows_vm_usb_devices": [ws.TABLET_ID],
    "windows_vm_pci_devices": [ws.SPARE_DRIVE],
    "windows_vm_dedicated_cpus": True,
    "windows_vm_hugepages": True,
}
# A rule that outlasts a reboot, and cuts the host off as soon as its address is on the bridge.
BREAK_BRIDGE = (
    """echo 'SUBSYSTEM=="net", KERNEL=="br0", RUN+="/usr/sbin/ip link set br0 arp off"' """
    ">/etc/udev/rules.d/break.rules; udevadm control --reload"
)
MEND_BRIDGE = "rm /etc/udev/rules.d/break.rules; udevadm control --reload"
AT_FIRST = f"""/{NETPLAN_FILE} 600 {FILES[NETPLAN_FILE]}
{ws.UPLINK} UP {ADDRESS}/24 default via 10.0.2.2 dev {ws.UPLINK} proto static"""
PAGES = "cat /sys/devices/system/node/node?/hugepages/hugepages-1048576kB/nr_hugepages"


@pytest.fixture(scope="module")
def host(request):
    host = ws.Workstation()
    if not os.environ.get("LAB_KEEP_DISK"):
        host.reset()
    host.up()
    yield host
    if not request.session.testsfailed:  # Its disk does not suit the plain guest's hardware.
        host.reset()


@pytest.fixture(scope="module")
def run(host):
    return lambda *arguments, **changes: run_pyinfra(host, *arguments, **CARD | changes)


def network(host):
    return host.sudo(
        "find /etc/netplan /etc/systemd/network -type f -printf '%p %m\\n' -exec cat {} \\;\n"
        f"ip -br -4 address show to {ADDRESS}; ip route show default\n"
        f"ls -d /sys/class/net/br* {paths.NETWORK_CHANGE} {paths.BRIDGE_RECORD} "
        "/etc/systemd/system/*undo* 2>/dev/null || :"
    )


def is_as_at_first(host):
    return network(host).split() == AT_FIRST.split()


def get(host, what):
    return json.loads(host.ssh(f"kubectl get -o json {what}").stdout or "{}")


def instance(host):
    return get(host, f"-n vms vmi {VM_NAME}")


def device_of(host, address):
    return "/dev/" + host.sudo(f"cd /sys/bus/pci/devices/{address}/nvme/*; echo nvme*n1").strip()


def start_and_kill(host, until):
    """Kill the controller once its change of the network has been applied."""
    inventory = write_inventory(host, host.folder / "test_inventory.py", **CARD | BRIDGED)
    command = [PYINFRA, "-y", inventory, HOST]
    with subprocess.Popen(command, cwd=LAB.parent, stdin=subprocess.DEVNULL) as controller:
        host.wait_until("the change", lambda: controller.poll() is not None or until(), pause=0.1)
        assert controller.poll() is None
        controller.kill()


def is_armed(host):
    return host.ssh(f"sudo test -e {paths.NETWORK_UNDO}", timeout=20).returncode == 0


def test_devices_that_the_host_needs_are_refused(host, run):
    host.sudo(
        "apt-get update -qq; cd /tmp; apt-get download -qq lvm2 'libdevmapper-event*'\n"
        "for each in *.deb; do dpkg -x $each lvm; done\n"
        "LD_LIBRARY_PATH=lvm/usr/lib/x86_64-linux-gnu lvm/usr/sbin/lvm pvcreate "
        f"{device_of(host, ws.HOST_DRIVE)}\n"
        "mkfs.ext4 -q /dev/sda; mount /dev/sda /mnt; udevadm settle"
    )
    output = refused(
        run(
            HOST,
            windows_vm_pci_devices=[ws.ROOT_DRIVE, ws.UPLINK_CARD, ws.HOST_DRIVE],
            windows_vm_usb_devices=[ws.STICK_ID],
            waived_findings=["host-needs-device"],
        ),
        "host-needs-device",
    )
    for use in ("root filesystem", "default route", "an LVM volume", "filesystem on /mnt"):
        assert use in output
    assert host.ssh(f"test -e {paths.UDEV_RULE}").returncode


def test_the_doctor_lists_the_usb_devices(host):
    inventory = write_inventory(host, host.folder / "test_inventory.py", **CARD)
    command = [PYINFRA.with_name("pyinfra-kubevirt"), "doctor", inventory]
    shown = subprocess.run(command, capture_output=True, text=True).stdout
    rows = {line.split()[0]: line for line in shown.splitlines() if line.strip()}
    assert "QEMU USB Tablet" in rows[ws.TABLET_ID]
    assert "the filesystem on /mnt" in rows[ws.STICK_ID]


def test_a_power_cut_before_the_confirmation_does_not_strand_the_host(host, run):
    succeeded(run(HOST))
    host.sudo(f"{BREAK_BRIDGE}; sync")
    start_and_kill(host, lambda: is_armed(host))
    host.wait_until("the cut", lambda: host.ssh("true", timeout=10).returncode != 0)
    host.stop(cleanly=False)
    host.up()
    host.wait_until("the undo", lambda: not is_armed(host) and is_as_at_first(host))
    assert paths.NETWORK_UNDO_UNIT in host.sudo("journalctl -b -o cat -g Starting")
    host.sudo(MEND_BRIDGE)


def test_a_plain_guest_runs(host, run):
    succeeded(run(SITE))
    assert instance(host)["status"]["phase"] == "Running"


def test_a_bridge_that_cuts_the_host_off_is_undone(host, run):
    host.sudo(BREAK_BRIDGE)
    assert "did not answer on SSH" in refused(run(HOST, **BRIDGED), "network-change-undone")
    host.sudo(MEND_BRIDGE)
    host.wait_until("the undo", lambda: is_as_at_first(host))


def test_the_change_of_a_killed_controller_is_undone(host):
    start_and_kill(host, lambda: is_armed(host))
    host.wait_until("the bridge", lambda: "br0" in host.ssh("ip route", timeout=20).stdout)
    host.wait_until("the undo", lambda: not is_armed(host) and is_as_at_first(host))


def test_the_only_card_is_bridged_under_a_running_guest(host, run):
    before = instance(host)["metadata"]["uid"]
    assert "have netplan add br0" in succeeded(run(HOST, "--dry", **BRIDGED))
    assert is_as_at_first(host)
    start_and_kill(host, lambda: is_armed(host))
    assert "did not confirm" in succeeded(run(SITE, **BRIDGED))
    assert "default via 10.0.2.2 dev br0" in network(host) and not is_armed(host)
    status = host.sudo("networkctl status br0")
    assert all(each in status for each in (MAC, ADDRESS, "10.0.2.3", "lab.example"))
    assert instance(host)["metadata"]["uid"] == before


def test_the_kubelet_is_not_restarted_under_a_guest_without_consent(host, run):
    refused(run(SITE, **WORKSTATION | {"allow_guest_shutdown": False}), "guests-running")
    assert host.sudo(PAGES).split() == ["0", "0"]


def test_a_kubelet_that_does_not_take_the_policy_comes_back_without_it(host, run):
    host.sudo(
        "mkdir -p /etc/pyinfra-kubevirt/kubelet.d; cd /etc/pyinfra-kubevirt/kubelet.d\n"
        "printf 'apiVersion: kubelet.config.k8s.io/v1beta1\\nkind: KubeletConfiguration\\n"
        'reservedSystemCPUs: "99"\\n\' >zz.conf'
    )
    pinned = BRIDGED | {"allow_guest_shutdown": True, "windows_vm_dedicated_cpus": True}
    refused(run(HOST, **pinned), "kubelet-policy-failed")
    host.sudo("rm /etc/pyinfra-kubevirt/kubelet.d/zz.conf; systemctl is-active kubelet")
    succeeded(run(SITE, **BRIDGED))
    assert instance(host)["status"]["phase"] == "Running"


def is_a_workstation(host):
    assert (host.driver(ws.SPARE_DRIVE), host.driver(ws.HOST_DRIVE)) == ("vfio-pci", "nvme")
    assert host.sudo(PAGES).split() == ["0", "1"]
    assert get(host, "node lab")["status"]["allocatable"]["hugepages-1Gi"] == "1Gi"
    assert "default via 10.0.2.2 dev br0" in network(host)
    assert f"master br0v{ws.VLAN}" in host.sudo(f"ip link show br0t{ws.VLAN}")
    [pod] = get(host, "-n vms pods --field-selector status.phase=Running")["items"]
    status = f"kubectl -n vms exec {pod['metadata']['name']} -c compute -- cat /proc/1/status"
    allowed = dict(line.split(":\t", 1) for line in host.ssh(status).stdout.splitlines())
    (cpu,) = cpus_in(allowed["Cpus_allowed_list"])
    assert cpu in ws.FAR_CPUS and allowed["Mems_allowed_list"] == "1"
    of_etcd = "sed -n 's/Cpus_allowed_list://p' /proc/$(pgrep -x etcd)/status"
    host.wait_until("the others to leave", lambda: cpu not in cpus_in(host.sudo(of_etcd)))


def test_the_guest_gets_its_drive_and_pages_and_a_core_beside_its_card(host, run):
    succeeded(run(SITE, "--dry", **WORKSTATION))
    assert "restart-required" not in succeeded(run(SITE, **WORKSTATION))
    is_a_workstation(host)
    assert run(SITE, "--dry", **WORKSTATION).changes == run(SITE, **WORKSTATION).changes == []


def test_all_of_it_survives_a_reboot(host):
    host.wait_until("the API server", lambda: instance(host))
    before = instance(host)["metadata"]["uid"]
    host.reboot()

    def is_back():
        found = instance(host)
        is_running = found.get("status", {}).get("phase") == "Running"
        return is_running and found["metadata"]["uid"] != before

    host.wait_until("the guest", is_back, pause=5)
    is_a_workstation(host)


def test_a_reset_puts_the_network_and_the_memory_back(host, run):
    succeeded(run(RESET, confirm_reset="lab", **WORKSTATION))
    assert is_as_at_first(host)
    assert host.sudo(PAGES).split() == ["0", "0"]
    assert host.ssh(f"ls -d /etc/pyinfra-kubevirt {paths.CPUS_AND_PAGES}").stdout == ""
    host.reboot()
    assert host.driver(ws.SPARE_DRIVE) == "nvme"


def test_a_dhcp_server_takes_the_bridge_for_the_same_client(host, run):
    def lease():
        return host.sudo("cut -d' ' -f2,3,5 /var/lib/misc/lab.leases").split()

    host.add_wire()
    _, address, _ = before = lease()
    succeeded(run(HOST, lan_interface=ws.WIRE, lan_bridge="lan0"))
    assert lease() == before
    assert f"{address}/24" in host.sudo("ip address show dev lan0 dynamic")
