"""From a bare host to a real VM with the card, and on through its life. The tests run in order."""

import json
import re

import pytest

from lab.guest.inventory import AUDIT_FOLDER
from lab.real.inventory import VM_NAME
from pyinfra_kubevirt.host import paths
from tests.rig.expect import succeeded

pytestmark = pytest.mark.real

PCI = "/sys/bus/pci/devices"
EFI_VARIABLE = "/sys/firmware/efi/efivars/RealLab-6c616230-0000-4000-8000-000000000003"
TPM_INDEX = "0x1500016"
# The first four bytes of an EFI variable are its attributes; 7 makes it outlast a power-off.
LEAVE_MARKS = f"""
echo in-a-file > /root/mark
test -e {EFI_VARIABLE} || /usr/bin/printf '\\007\\0\\0\\0in-efi' > {EFI_VARIABLE}
tpm2_nvreadpublic {TPM_INDEX} || tpm2_nvdefine {TPM_INDEX} -C o -s 6 -a 'ownerread|ownerwrite'
printf in-tpm | tpm2_nvwrite {TPM_INDEX} -C o -i-
sync
"""
READ_MARKS = f"""
cat /root/mark || echo no-file
cat {EFI_VARIABLE} | tail -c +5; echo
tpm2_nvread {TPM_INDEX} -C o -s 6; echo
cat /sys/class/dmi/id/product_uuid /sys/class/dmi/id/product_serial /sys/class/net/en*/address
"""
# For each PCI function: its address, its id, and the six lines that describe its BARs.
LIST_FUNCTIONS = (
    f"cd {PCI}; for f in *; do echo $f $(cat $f/vendor $f/device; head -6 $f/resource); done"
)
# kubeadm does not stop this one, like a pod that it has given up on.
START_A_STRAY_CONTAINER = (
    "ctr -n k8s.io run -d $(ctr -n k8s.io images ls -q | grep -m1 /pause:) stray-$$"
)


def functions(listing):
    """By address: the PCI id, and the size of each memory BAR that has an address."""
    found = {}
    for address, vendor, device, *numbers in map(str.split, listing.splitlines()):
        values = [int(number, 16) for number in numbers]
        bars = zip(values[0::3], values[1::3], values[2::3], strict=True)
        sizes = {
            index: end - start + 1
            for index, (start, end, flags) in enumerate(bars)
            if start and flags & 0x200
        }
        found[address] = f"{vendor[2:]}:{device[2:]}", sizes
    return found


def proofs(target):
    (record,) = (
        each["data"]["proof.json"]
        for each in target.get("-n pyinfra-kubevirt configmaps")["items"]
        if "proof.json" in each["data"]
    )
    return json.loads(record)["cards"]


def api_writes(target):
    """What the lab's audit log holds against admin.conf's user, or None on any other host."""
    log = target.try_sudo(f"cat {AUDIT_FOLDER}/writes.log")
    events = map(json.loads, log.stdout.splitlines())
    writes = [f"{e['verb']} {e['requestURI']}" for e in events if "dryRun" not in e["requestURI"]]
    return None if log.returncode else writes


def assert_the_vm_has_a_card(target, cards, endpoint=None):
    in_vm = functions(target.in_vm(LIST_FUNCTIONS, endpoint)).values()
    assert any(card in in_vm for card in cards.values()), f"the VM has none of {cards}"


@pytest.fixture(scope="module")
def installed(target):
    target.send_image()
    return succeeded(target.pyinfra("site"))


@pytest.fixture(scope="module")
def cards(target, installed):
    """The graphics functions that the host has on vfio-pci, read without the library's facts."""
    bound = target.sudo(
        "cd /sys/bus/pci/drivers/vfio-pci; for f in *:*; do "
        "if grep -q ^0x03 $f/class; then echo $f; fi; done"
    ).split()
    assert bound
    on_host = functions(target.sudo(LIST_FUNCTIONS))
    return {address: on_host[address] for address in bound}


@pytest.fixture(scope="module")
def marks(target, installed):
    target.turn_off_cloud_init()
    target.in_vm(LEAVE_MARKS)
    read = target.in_vm(READ_MARKS).split()
    assert read[:3] == ["in-a-file", "in-efi", "in-tpm"]
    return read


def test_the_install_is_free_of_library_noise_and_runs_on_containerd_2(target, installed):
    assert not re.search("Secsh|Retrying \\(Retry", installed)
    node = target.get("nodes")["items"][0]["status"]["nodeInfo"]
    assert node["containerRuntimeVersion"].startswith("containerd://2.")


def test_the_proof_vm_reported_the_id_and_bars_that_the_host_sees(target, cards):
    assert {
        address: (proof["pci_id"], sorted(proof["bars"]))
        for address, proof in proofs(target).items()
    } == {address: (pci_id, sorted(sizes)) for address, (pci_id, sizes) in cards.items()}


def test_virt_handler_advertises_each_card(target, cards):
    configuration = target.get("-n kubevirt kubevirt kubevirt")["spec"]["configuration"]
    ids = {pci_id for pci_id, _ in cards.values()}
    names = {
        each["resourceName"]
        for each in configuration["permittedHostDevices"]["pciHostDevices"]
        if each["pciVendorSelector"].lower() in ids
    }
    offered = target.get("nodes")["items"][0]["status"]["allocatable"]
    assert sum(int(offered[name]) for name in names) == len(cards)


def test_cdi_uploaded_the_image_and_cloned_it(target, installed):
    volumes = target.get(f"-n {target.namespace} datavolumes")["items"]
    done = [each["spec"]["source"] for each in volumes if each["status"]["phase"] == "Succeeded"]
    assert {"upload", "pvc"} <= {kind for source in done for kind in source}


def test_the_vm_answers_ssh_through_its_service_and_sees_the_card(target, cards):
    assert_the_vm_has_a_card(target, cards)


def test_stage_08_passes(target, installed):
    assert "BARs assigned" in succeeded(target.pyinfra("s08_validation"))


def test_stage_10_finds_the_agent_and_ssh(target, marks):
    output = succeeded(target.pyinfra("s10_windows_vm_runtime"))
    assert set(re.findall(r"warning \[(.*?)\]", output)) <= {"guest-driver-absent"}
    instance = target.get(f"-n {target.namespace} vmi {VM_NAME}")
    assert instance["status"]["guestOSInfo"]["id"] == "debian"


def test_stage_10_and_the_doctor_read_the_cards_driver_through_the_agent(target, cards, marks):
    # The image has no graphics driver, so one that takes any device plays that part.
    vendor, device = (pci_id := next(iter(cards.values()))[0]).split(":")
    version = target.in_vm(
        f"modprobe uio_pci_generic; echo {vendor} {device} >{PCI}/../drivers/uio_pci_generic/new_id"
        "\ncat /sys/module/uio_pci_generic/version"
    ).strip()
    said = f"{VM_NAME} has {pci_id} on uio_pci_generic {version}"
    assert said in succeeded(target.pyinfra("s10_windows_vm_runtime"))
    assert re.search(f"driver +good +{said}", target.doctor())
    target.in_vm("modprobe -r uio_pci_generic")
    assert "[guest-driver-absent]" in succeeded(target.pyinfra("s10_windows_vm_runtime"))


def test_a_second_preview_and_run_change_nothing(target, installed):
    writes = api_writes(target)
    for arguments in (["--dry"], []):
        run = target.pyinfra("site", *arguments)
        assert "Would " not in succeeded(run)
        assert run.changes == []
    if writes is not None:
        assert any("/virtualmachines/" in write for write in writes), "the audit log sees nothing"
        assert api_writes(target) == writes


def test_metrics_server_measures_the_node(target, installed):
    if not target.data.get("metrics_server"):
        pytest.skip("the inventory does not set metrics_server")
    (node,) = json.loads(target.kubectl("get --raw /apis/metrics.k8s.io/v1beta1/nodes"))["items"]
    assert int(re.match(r"\d+", node["usage"]["memory"])[0]) > 0


def test_metallb_assigns_and_announces_an_address_for_the_vm(target, marks):
    if not target.data.get("metallb_addresses"):
        pytest.skip("the inventory does not set metallb_addresses")
    service = f"-n {target.namespace} service {VM_NAME}-lb"
    target.kubectl(
        f"expose -n {target.namespace} service {VM_NAME}-ssh --name {VM_NAME}-lb "
        "--type LoadBalancer --labels real-lab=test"
    )
    try:
        announced = f"-A servicel2statuses -l metallb.io/service-name={VM_NAME}-lb"
        target.wait_for("MetalLB to announce it", lambda: target.get(announced)["items"])
        address = target.get(service)["status"]["loadBalancer"]["ingress"][0]["ip"]
        assert target.sudo(f"bash -c 'head -c 7 < /dev/tcp/{address}/22'") == "SSH-2.0"
    finally:
        target.kubectl(f"delete {service}")


def test_stage_11_restarts_the_vm_with_its_card(target, cards, marks):
    boot = target.in_vm("cat /proc/sys/kernel/random/boot_id")
    succeeded(target.pyinfra("s11_lifecycle_validation", "--data", "lifecycle_cycles=1"))
    assert target.in_vm("cat /proc/sys/kernel/random/boot_id") != boot
    assert_the_vm_has_a_card(target, cards)


def test_after_a_host_reboot_the_vm_is_back_whole_with_no_run(target, cards, marks):
    if target.data.get("allow_reboot") is not True:
        pytest.skip("the inventory does not set allow_reboot")
    read_boot, endpoint = "cat /proc/sys/kernel/random/boot_id", target.vm_endpoint()
    before = target.sudo(read_boot)
    target.try_sudo("systemctl reboot")
    target.wait_for("the reboot", lambda: target.try_sudo(read_boot).stdout not in ("", before))
    assert target.in_vm(READ_MARKS, endpoint).split() == marks
    assert_the_vm_has_a_card(target, cards, endpoint)


def test_after_a_reset_and_a_new_install_the_vm_is_back_whole(target, cards, marks):
    if target.data.get("confirm_reset") not in (target.name, [target.name]):
        pytest.skip("the inventory's confirm_reset does not name the host")
    target.sudo(START_A_STRAY_CONTAINER)
    assert "shutdown-" not in succeeded(target.pyinfra("reset"))
    assert target.try_sudo("pgrep -a containerd-shim").stdout == ""
    assert target.try_sudo("which kubelet").stdout == ""
    assert VM_NAME in target.sudo(f"cat {paths.KEPT_DISKS}")

    assert "Now: import" not in succeeded(target.pyinfra("site"))
    assert target.in_vm(READ_MARKS).split() == marks
    assert_the_vm_has_a_card(target, cards)
    rerun = target.pyinfra("site")
    assert (rerun.returncode, rerun.changes) == (0, [])


def test_stage_14_gives_a_new_disk_and_keeps_the_rest(target, cards, marks):
    succeeded(target.pyinfra("s14_windows_vm_reimport", "--data", f"confirm_reimport={VM_NAME}"))
    assert target.in_vm(READ_MARKS).split() == ["no-file", *marks[1:]]
    assert_the_vm_has_a_card(target, cards)
    # The lab may be switched off next, which would leave the VM's new SSH host keys empty.
    target.in_vm("sync")
