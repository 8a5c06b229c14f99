"""What is refused on a cluster that is someone else's, often with no host to look at."""

import pytest

from pyinfra_kubevirt import Settings
from pyinfra_kubevirt.addons import check_first_permit, check_metallb, hyperconverged, kubevirt
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.gpu.providers import View, provider_of
from pyinfra_kubevirt.gpu.providers.choice import models_unknown, obstacles
from pyinfra_kubevirt.guests import check_fit_nodes
from pyinfra_kubevirt.host.mdev import MdevType
from pyinfra_kubevirt.host.pci import PciDevice
from pyinfra_kubevirt.host.state import HostState
from pyinfra_kubevirt.objects.cluster import ClusterState
from pyinfra_kubevirt.objects.labels import MANAGED

T4, AUDIO, NAME = "10de:1eb8", "10de:10f8", "nvidia.com/gpu-10de-1eb8"
GPU, SECOND = "0000:01:00.0", "0000:02:00.0"
UNSEEN = HostState(is_seen=False)
VGPU = {"gpu_mode": "vgpu", "expected_gpu_pci_id": T4, "vgpu_types": ["GRID T4-4Q"]}


def obj(name, labels=(), **fields):
    metadata = {"name": name, "namespace": "vms", "labels": dict(labels)}
    return {"apiVersion": "v1", "kind": "Any", "metadata": metadata, **fields}


def codes(findings):
    return [each.code for each in findings]


def unseen(cluster=None, **data):
    return View.of(cluster or ClusterState(), UNSEEN, Settings(**data))


def configured(view, live=None):
    entries = provider_of(view.settings).entries(view)
    return kubevirt.custom_resource(view.settings, live, {view.owner: entries})


def test_hyperconverged_takes_one_nodes_vgpu_types_only_beside_a_list_for_all():
    def patch(spec, **data):
        hco = obj("hco", spec=spec) | {"apiVersion": hyperconverged.API_VERSIONS[0]}
        view = hyperconverged.as_kubevirt(hco, None)
        wanted = configured(unseen(**VGPU, **data), view)
        return hyperconverged.merge_patch(hco, view, wanted)["spec"]["mediatedDevicesConfiguration"]

    with pytest.raises(Refusal, match="vgpu-default-needed"):
        patch({}, node_name="gpu1")
    for_all = {"mediatedDevicesConfiguration": {"mediatedDeviceTypes": ["nvidia-1"]}}
    assert list(patch(for_all, node_name="gpu1")) == ["nodeMediatedDeviceTypes"]
    assert patch({}) == {"mediatedDeviceTypes": ["GRID_T4-4Q"]}


@pytest.mark.parametrize("provider", ["kubevirt", "nvidia-plugin"])
def test_without_ssh_a_vgpu_type_in_use_is_not_changed(provider):
    data = VGPU | {"gpu_provider": provider}
    offered = {"nvidia.com/GRID_T4-4Q": "4", "nvidia.com/GRID_T4-16Q": "1"}
    nodes = (obj("gpu1", status={"allocatable": offered}),)
    limits = {"resources": {"limits": {"nvidia.com/GRID_T4-4Q": "1"}}}
    launcher = obj("windows", spec={"nodeName": "gpu1", "containers": [limits]})

    def found(launchers, name):
        cluster = ClusterState(
            nodes=nodes, kubevirt=configured(unseen(**data)), launchers=launchers
        )
        view = unseen(cluster, **data | {"vgpu_types": [name]})
        return codes(provider_of(view.settings).cluster_findings(view))

    assert found((launcher,), "GRID T4-16Q") == ["vgpu-displaced"]
    assert found((launcher,), "GRID T4-4Q") == found((), "GRID T4-16Q") == []


def test_a_kubevirt_that_makes_no_vgpus_is_named():
    live = obj("kubevirt", spec={"configuration": {"mediatedDevicesConfiguration": {}}})
    live["spec"]["configuration"]["mediatedDevicesConfiguration"]["enabled"] = False
    view = unseen(ClusterState(kubevirt=live), **VGPU)
    assert codes(provider_of(view.settings).cluster_findings(view)) == ["vgpu-handling-off"]


def test_the_first_permitted_device_shuts_no_guest_out():
    def vm(name, asked, labels=()):
        spec = {"domain": {"devices": {"gpus": [{"name": "gpu", "deviceName": asked}]}}}
        return obj(name, labels, spec={"template": {"spec": spec}})

    wanted = configured(unseen(expected_gpu_pci_id=T4))
    assert check_first_permit.begins_to_restrict(obj("kubevirt"), wanted)
    assert not check_first_permit.begins_to_restrict(wanted, wanted)
    vms = [vm("fine", NAME), vm("ours", "a.b/old", MANAGED), vm("cad", "a.b/c")]
    [finding] = check_first_permit.shut_out(wanted, vms, [])
    assert finding.problem.splitlines()[1:] == ["vms/cad asks for a.b/c"]


@pytest.mark.parametrize(
    ("guest", "found"),
    [({}, []), ({"gpus": 2}, ["too-few-cards"])],
)
def test_a_guest_must_fit_one_node(guest, found):
    nodes = tuple(obj(name, status={"allocatable": {NAME: "1", "memory": "32Gi"}}) for name in "ab")
    data = {f"windows_vm_{key}": value for key, value in guest.items()}
    data |= {"expected_gpu_pci_id": T4, "windows_vm_image_url": "https://example.com/a.qcow2"}
    view = unseen(ClusterState(nodes=nodes), **data)
    assert (
        codes(check_fit_nodes.once_cards_are_offered(view, view.settings.declared_guests)) == found
    )
    view = unseen(ClusterState(nodes=nodes), expected_gpu_count=1, **data)
    assert (
        codes(check_fit_nodes.before_cards_are_offered(view, view.settings.declared_guests))
        == found
    )


@pytest.mark.parametrize(
    ("address", "count"), [("10.128.0.9", 1), ("172.30.0.9", 1), ("10.0.0.9", 0)]
)
def test_a_pool_is_judged_by_the_clusters_own_ranges(address, count):
    taken = check_metallb.cluster_ranges(
        [obj("gpu1", spec={"podCIDRs": ["10.128.0.0/23", "fd00::/64"]})],
        [obj("kubernetes", spec={"cidrs": ["172.30.0.0/16"]})],
    )
    assert len(list(check_metallb.overlaps(Settings(metallb_addresses=address), taken))) == count


def host(driver="vfio-pci", second=T4, **fields):
    devices = {}
    for group, (address, pci_id) in enumerate({GPU: T4, SECOND: second}.items()):
        for at, its_id, pci_class in (
            (address, pci_id, "0302"),
            (f"{address[:-1]}1", AUDIO, "0403"),
        ):
            devices[at] = PciDevice(
                address=at, pci_id=its_id, pci_class=pci_class, driver=driver, group=group
            )
    return HostState(hostname="gpu1", devices=devices, **fields)


@pytest.mark.parametrize(
    ("state", "data", "code"),
    [
        (host(), {"gpu_functions": "usb"}, "function-missing"),
        (host(), {"gpu_functions": "audio"}, "function-ambiguous"),
        (host(second="10de:26b9"), {"gpu_resource_name": "a.b/c"}, "name-shared"),
        (host(second="1002:73bf"), {"gpu_provider": "nvidia-plugin"}, "provider-unsuitable"),
        (host("nouveau"), {"gpu_provider": "dra"}, "vendor-driver-missing"),
        (host(), {"gpu_mode": "vgpu"}, "vendor-driver-missing"),
        (UNSEEN, {"gpu_functions": "audio", "expected_gpu_pci_id": T4}, "gpu-id-needed"),
        (UNSEEN, {}, "gpu-id-needed"),
    ],
)
def test_what_keeps_a_provider_from_offering_cards(state, data, code):
    view = View(Settings(gpu_pci_addresses=[GPU, SECOND], **data), state)
    assert set(codes([*obstacles(view), *models_unknown(view)])) == {code}


def test_one_card_cannot_give_two_vgpu_types():
    types = [MdevType(parent=GPU, id=f"nvidia-{n}", name=f"GRID T4-{n}Q") for n in (4, 8)]
    state = host("nvidia", mdev_types=tuple(types))
    settings = Settings(gpu_pci_addresses=GPU, gpu_mode="vgpu", vgpu_types=["T4-4Q", "T4-8Q"])
    assert codes(obstacles(View(settings, state))) == ["vgpu-types-conflict"]
