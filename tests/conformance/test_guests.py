"""Every object that we render, in every variant, against upstream's real CRDs and webhook rules."""

import itertools
import json

import pytest

from lab.standin.admission import refusals
from pyinfra_kubevirt import yamlio
from pyinfra_kubevirt.addons.permitted_devices import feature_gates
from pyinfra_kubevirt.cli.render_objects import own_objects
from pyinfra_kubevirt.kube.apply import apply_in_waves
from pyinfra_kubevirt.kube.client import concurrently
from pyinfra_kubevirt.kube.diff import differences
from pyinfra_kubevirt.kube.errors import ApiError
from pyinfra_kubevirt.objects import Ref
from pyinfra_kubevirt.objects.labels import namespace
from pyinfra_kubevirt.settings import Settings

DEFINITIONS = (
    "kubevirt/v1.8.4/crd-virtualmachine.yaml",
    "kubevirt/v1.8.4/crd-virtualmachineinstance.yaml",
    "kubevirt/v1.8.4/kubevirt-operator.yaml",
    "cdi/v1.65.0/crd-datavolume.yaml",
    "cdi/v1.65.0/cdi-operator.yaml",
    "metallb/v0.16.1/metallb-native.yaml",
    "multus/v4.3.0/multus-daemonset-thick.yml",
)
SYSTEMS = [
    {"timezone": "Romance Standard Time"},
    {"sysprep": "<unattend/>", "cloud_init": "#ps1"},
    {"os": "linux"},
    {"os": "linux", "cloud_init": "#cloud-config\n" + "# long\n" * 999},
]
FIRMWARES = [{}, {"secure_boot": False}, {"secure_boot": True}, {"firmware": "bios"}]
SOURCES = [
    {"image_remote_path": "/srv/a.qcow2", "disk_size": "100Gi"},
    {"image_url": "https://example.org/a.qcow2", "image_sha256": "ab" * 32},
    {"image_remote_path": "/srv/setup.iso"},
]
OPTIONS = [
    {"virtio": False, "tpm": True, "gpus": 0, "expose": "none", "lan": True},
    {"virtio": True, "gpus": 2, "hide_kvm": True, "expose": "node-port", "ports": [8]},
    {
        "lan": {"vlan": 20},
        "usb_devices": ["0529:0001", "046d:c52b"],
        "dedicated_cpus": True,
        "hugepages": True,
        "source_ranges": "192.0.2.0/24",
        "ports": [22, "3389/udp", "47998-48000/udp"],
        "disks": [
            {"name": "data", "size": "500Gi"},
            {"name": "old-photos", "image_url": "https://example.org/photos.qcow2"},
        ],
    },
]
# The options rotate, so that each meets every system, firmware and source.
GUESTS = [
    {"name": f"guest-{n}", **system, **firmware, **source, **OPTIONS[(n + n // 3) % 3]}
    for n, (system, firmware, source) in enumerate(itertools.product(SYSTEMS, FIRMWARES, SOURCES))
]


def rendered(guests, **data):
    base = {
        "expected_gpu_pci_id": "10de:26b9",
        "metallb_addresses": "192.0.2.64/28",
        "lan_bridge": "Br_0",
    }
    return own_objects({"gpu1": Settings(guests=guests, **base, **data)})


def unknown_keys(value, schema, path=""):
    """Strict validation stops at `clock`, where the CRD keeps whatever it is given."""
    for key, child in value.items() if isinstance(value, dict) and "properties" in schema else ():
        if key in schema["properties"]:
            yield from unknown_keys(child, schema["properties"][key], f"{path}.{key}")
        else:
            yield f"{path}.{key}"


@pytest.fixture(scope="module")
def schema(client, upstream_file):
    """Installs the definitions, and gives the one of a VirtualMachine."""
    documents = [
        d for path in DEFINITIONS for d in yamlio.load_all(upstream_file(path).read_bytes())
    ]
    definitions = [each for each in documents if each["kind"] == "CustomResourceDefinition"]
    namespaces = map(namespace, ["vms", "minio", "kubevirt", "metallb-system"])
    apply_in_waves(client, [*definitions, *namespaces], timeout=60)
    (version,) = (each for each in definitions[0]["spec"]["versions"] if each["name"] == "v1")
    return version["schema"]["openAPIV3Schema"]


@pytest.mark.parametrize(
    "objects",
    [rendered(GUESTS), rendered(GUESTS[:9], image_import_route="minio", node_name="gpu1")],
    ids=["upload", "minio"],
)
def test_every_variant_is_accepted(client, schema, objects):
    machines = [each for each in objects if each["kind"] == "VirtualMachine"]
    instances = [
        Ref("kubevirt.io/v1", "VirtualMachineInstance", vm["metadata"]["name"], "vms").stub(
            spec=vm["spec"]["template"]["spec"]
        )
        for vm in machines
    ]
    concurrently(lambda each: client.apply(each, dry_run=True), objects + instances)
    gates = feature_gates(next(each for each in objects if each["kind"] == "KubeVirt"))
    assert [why for each in objects + instances for why in refusals(each, gates)] == []
    assert [path for vm in machines for path in unknown_keys(vm, schema)] == []


def test_a_misspelt_field_would_be_noticed(client, schema):
    (vm,) = (each for each in rendered(GUESTS[:1]) if each["kind"] == "VirtualMachine")
    with pytest.raises(ApiError, match="sekureBoot"):
        client.apply(json.loads(json.dumps(vm).replace("secureBoot", "sekureBoot")), dry_run=True)
    vm = json.loads(json.dumps(vm).replace("timezone", "timeZone"))
    assert list(unknown_keys(vm, schema)) == [".spec.template.spec.domain.clock.timeZone"]


def test_the_servers_defaults_make_no_difference(client, schema):
    objects = rendered(GUESTS[12:15], image_import_route="minio", vm_namespace="applied")
    apply_in_waves(client, objects, timeout=60)
    assert [each.unified() for each in differences(client, objects) if each.is_change] == []
