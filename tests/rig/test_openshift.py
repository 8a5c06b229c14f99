"""OpenShift, with stand-ins for its operators. The tests run in order."""

import pytest

from lab.rig import Card, Rig, make_qcow2, wait_until
from lab.standin.objects import FRONT_PORT, SERVICE_PORT, container, definition, new, workload
from lab.standin.openshift import ROLE, machine_pools
from tests.rig import theirs
from tests.rig.expect import lifecycle, quiet, refused, succeeded
from tests.rig.remote import Remote

DEPLOY, HOST = "deploys/openshift.py", "deploys/s00_host.py"
GPU, AUDIO = "0000:01:00.0", "0000:01:00.1"


def openshift(rig, **data):
    rig.install(*machine_pools())
    theirs.storage(rig)
    wait_until(lambda: rig.api.get("MachineConfigPool", "worker").get("status"), "the pool")
    return Remote(rig, platform="openshift", expected_gpu_pci_id="10DE:2204", **data)


@pytest.fixture(scope="module")
def rig():
    with Rig({"gpu1": [Card(pci_id="10de:2204", audio_id="10de:1aef", driver="nouveau")]}) as rig:
        yield rig


@pytest.fixture(scope="module")
def remote(rig):
    return openshift(rig, openshift_function_ids="10DE:1AEF")


def test_another_cluster_is_not_taken_for_openshift(rig):
    refused(Remote(rig, platform="openshift").pyinfra(DEPLOY), "not-openshift")


def test_without_consent_nothing_is_applied(rig, remote):
    assert "[id-takes-every-card]" in refused(remote.pyinfra(DEPLOY), "reboot-not-allowed")
    assert rig.writes() == []


def test_vgpu_asks_for_the_iommu_and_binds_nothing(rig, remote):
    data = {"platform": "openshift", "kubeconfig": str(rig.server.kubeconfig)}
    preview = succeeded(rig.pyinfra(HOST, "--dry", gpu_mode="vgpu", allow_reboot=True, **data))
    assert "iommu=pt" in preview
    assert "ids=" not in preview


def test_no_pool_reboots_for_a_guest_that_cannot_fit(rig, remote):
    guest = {"windows_vm_image_url": "https://example.com/a.qcow2", "windows_vm_memory": "4096Gi"}
    refused(remote.pyinfra(HOST, allow_reboot=True, **guest), "memory-short")
    assert rig.writes() == []


def test_a_degraded_pool_stops_the_run_though_it_said_updated(rig, remote):
    rig.faults.set(pool_degrades=True)
    result = remote.pyinfra(HOST, allow_reboot=True, openshift_function_ids=None)
    assert "[functions-unseen]" in result.output
    assert "unexpected on-disk state" in refused(result, "machine-pool-not-updated")
    rig.faults.clear()
    wait_until(lambda: rig.hosts[0].driver(GPU) == "vfio-pci", "the pool to recover")


def test_it_waits_for_an_edited_config_and_installs_upstreams_kubevirt(rig, remote):
    preview, output = lifecycle(remote, DEPLOY, allow_reboot=True)
    assert "drains and reboots every node of the pool worker" in preview
    assert "ids=10de:1aef,10de:2204" in preview
    assert rig.hosts[0].driver(AUDIO) == "vfio-pci"
    assert "a guest reported 10de:2204" in output


def test_with_ssh_the_functions_are_looked_up_and_the_binding_is_read_back(rig, remote):
    output = quiet_after_one_run(rig, platform="openshift", kubeconfig=str(rig.server.kubeconfig))
    assert "on vfio-pci" in output.rpartition("Summary")[2]


def quiet_after_one_run(rig, **data):
    succeeded(rig.pyinfra(DEPLOY, **data))
    return quiet(rig, DEPLOY, **data)


def test_a_second_list_of_ids_is_refused(rig, remote):
    role = {"labels": {ROLE: "worker"}}
    spec = {"kernelArguments": ["vfio-pci.ids=8086:6f50"]}
    rig.install(new("MachineConfig", "99-theirs", "", role, spec=spec))
    refused(remote.pyinfra(HOST), "vfio-ids-taken")


def test_openshift_virtualization_gets_the_card_and_the_image_goes_by_its_route():
    with Rig({"gpu1": [Card(pci_id="10de:2204", driver="nouveau")]}) as rig:
        image = str(make_qcow2(rig.folder / "windows.qcow2"))
        remote = openshift(rig, allow_reboot=True, windows_vm_image_local_path=image)
        theirs.kubevirt(rig)
        theirs.cdi(rig)
        qat = {"pciDeviceSelector": "8086:6f50", "resourceName": "intel.com/qat"}
        spec = {"permittedHostDevices": {"pciHostDevices": [qat]}}
        operator = workload(
            "Deployment", "hco-operator", "kubevirt", {"a": "b"}, container("a", "a")
        )
        rig.install(definition("HyperConverged"), operator)
        refused(remote.pyinfra("deploys/s04_kubevirt.py"), "hyperconverged-absent")
        rig.install(new("HyperConverged", "kubevirt-hyperconverged", "kubevirt", spec=spec))
        add_route(rig)
        _, output = lifecycle(remote, DEPLOY)
        assert "Uploading through the Route" in output
        assert not [write for write in rig.writes() if " kubevirts " in write]
        assert [entry["pciVendorSelector"] for entry in theirs.permitted(rig)] == [
            "8086:6f50",
            "10de:2204",
        ]
        assert theirs.guest_devices(rig)["gpus"]
        assert rig.api.get("Service", "windows-rdp", "vms")["spec"]["type"] == "NodePort"

        drained = rig.api.get("VirtualMachineInstance", "windows", "vms")["metadata"]["uid"]
        more = {"openshift_function_ids": "10de:1aef"}
        refused(remote.pyinfra(HOST, **more), "guests-running")
        succeeded(remote.pyinfra(HOST, allow_guest_shutdown=True, **more))
        vmi = wait_until(lambda: rig.api.get("VirtualMachineInstance", "windows", "vms"))
        assert vmi["metadata"]["uid"] != drained
        assert "resume-as" not in str(rig.api.get("VirtualMachine", "windows", "vms")["metadata"])

        entries = [{"pciDeviceSelector": "10de:2204", "resourceName": "a.b/c", "disabled": True}]
        patch = {"spec": {"permittedHostDevices": {"pciHostDevices": entries}}}
        rig.api.patch("HyperConverged", "kubevirt-hyperconverged", "kubevirt", patch)
        refused(remote.pyinfra("deploys/s06_gpu.py"), "selector-disabled")


def add_route(rig):
    """A node port plays the router."""
    port = {"port": SERVICE_PORT, "targetPort": FRONT_PORT}
    spec = {"type": "NodePort", "selector": {"cdi.kubevirt.io": "cdi-uploadproxy"}, "ports": [port]}
    [port] = rig.api.create(new("Service", "router", "cdi", spec=spec))["spec"]["ports"]
    admitted = {"type": "Admitted", "status": "True"}
    ingress = {"host": f"{rig.hosts[0].address}:{port['nodePort']}", "conditions": [admitted]}
    bundle = wait_until(lambda: rig.api.get("ConfigMap", "cdi-uploadproxy-signer-bundle", "cdi"))
    rig.install(
        new("Route", "cdi-uploadproxy", "cdi", status={"ingress": [ingress]}),
        new("Namespace", "openshift-config-managed"),
        new("ConfigMap", "default-ingress-cert", "openshift-config-managed", data=bundle["data"]),
    )
