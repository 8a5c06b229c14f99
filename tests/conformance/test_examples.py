"""Each worked example in inventory/ renders, and what it renders fits upstream's real CRDs."""

import subprocess
import sys
from pathlib import Path

import pytest

from lab.standin.admission import refusals
from pyinfra_kubevirt import yamlio
from pyinfra_kubevirt.addons import hostpath, hyperconverged, kubevirt, pins
from pyinfra_kubevirt.kube.apply import apply_in_waves
from pyinfra_kubevirt.objects import Ref
from pyinfra_kubevirt.objects.labels import namespace
from pyinfra_kubevirt.settings import Settings

EXAMPLES = Path(__file__).parents[2] / "inventory"
DEFINITIONS = (
    "kubevirt/v1.8.4/kubevirt-operator.yaml",
    "kubevirt/v1.8.4/crd-virtualmachine.yaml",
    "cdi/v1.65.0/cdi-operator.yaml",
    "cdi/v1.65.0/crd-datavolume.yaml",
    "hostpath-provisioner/v0.25.2/crd-hostpathprovisioner.yaml",
    "hyperconverged/v1.18.1/crd-hyperconverged.yaml",
    "metallb/v0.16.1/metallb-native.yaml",
    "multus/v4.3.0/multus-daemonset-thick.yml",
    "openshift/4.22/crd-machineconfig.yaml",
)
# What makes each example one, as it shows in the rendered objects.
SHOWN = {
    "card-models": "nvidia.com/function-10de-1aef",
    "closed-network": "certConfigMap",
    "dra": "enableAPIDevice: true",
    "existing": "storageClassName: ceph-block",
    "nvidia-plugin": "deviceName: nvidia.com/TU104GL_TESLA_T4",
    "openshift": "ids=10de:1aef,10de:2204",
    "storage-hostpath": "kind: HostPathProvisioner",
    "storage-nfs": "storageClassName: nfs-subdir",
    "vgpu": "mdevNameSelector: GRID T4-4Q",
    "workers": "pciVendorSelector: '10de:26b9'",
    "workstation": "dedicatedCpuPlacement: true",
}


def render(example, *arguments):
    command = [Path(sys.executable).with_name("pyinfra-kubevirt"), "render"]
    path = EXAMPLES / example / "inventory.py"
    done = subprocess.run([*command, path, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def strict(client, upstream_file):
    found = [
        obj for path in DEFINITIONS for obj in yamlio.load_all(upstream_file(path).read_bytes())
    ]
    definitions = [obj for obj in found if obj["kind"] == "CustomResourceDefinition"]
    for crd in definitions:
        crd["spec"].pop("conversion", None)
    spaces = map(namespace, ("kubevirt", "metallb-system", "nfs-provisioner", "vms"))
    apply_in_waves(client, [*definitions, *spaces], timeout=60)
    return client


def test_every_example_is_listed():
    assert sorted(path.parent.name for path in EXAMPLES.glob("*/inventory.py")) == list(SHOWN)


@pytest.mark.parametrize("example", SHOWN)
def test_an_example_fits_the_schemas_and_the_webhook_rules(strict, example, api_server):
    authority = f"private_ca={api_server.authority.certificate.read_text()}"
    text = render(example, *(["--data", authority] if example == "closed-network" else []))
    assert SHOWN[example] in text
    for obj in yamlio.load_all(text):
        strict.apply(obj, dry_run=True)
        assert refusals(obj, ["HostDevices", "GPUsWithDRA"]) == []


def test_the_patch_for_openshift_virtualization_fits_its_schema(strict):
    ref = Ref("hco.kubevirt.io/v1beta1", "HyperConverged", "kubevirt-hyperconverged", "kubevirt")
    live, settings = strict.apply(ref.stub(spec={})), Settings()
    view = hyperconverged.as_kubevirt(live, None)
    shares = {"gpu1": [kubevirt.permitted_device(settings, "10de:26b9")]}
    patch = hyperconverged.merge_patch(live, view, kubevirt.custom_resource(settings, view, shares))
    [entry] = strict.patch(ref, patch)["spec"]["permittedHostDevices"]["pciHostDevices"]
    assert entry["pciDeviceSelector"] == "10de:26b9"


def test_the_hostpath_operator_applies_with_its_images_pinned(strict, upstream_file):
    path = pins.manifest(Settings(), "hostpath-provisioner").path
    objects = hostpath.operator(yamlio.load_all(upstream_file(path).read_bytes()), "v0.25.2", None)
    apply_in_waves(strict, objects, timeout=60)
    assert ":latest" not in str([obj for obj in objects if obj["kind"] == "Deployment"])


def test_render_lists_every_url_and_image(upstream_file, tmp_path):
    for component in ("calico", "local-path", "kubevirt", "cdi", "metallb"):
        path = pins.manifest(Settings(), component).path
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).symlink_to(upstream_file(path))
    lines = render("closed-network", "--urls", "--images", f"--data=download_mirror={tmp_path}")
    assert {
        "https://apt.example.com/kubernetes/v1.35/Release.key",
        "https://github.com/kubevirt/kubevirt/releases/download/v1.8.4/kubevirt-operator.yaml "
        "kubevirt/v1.8.4/kubevirt-operator.yaml",
        "https://images.example.com/windows-11.qcow2",
        "quay.io/calico/cni:v3.32.1",
        "quay.io/kubevirt/cdi-importer:v1.65.0",
        "quay.io/kubevirt/fedora-with-test-tooling-container-disk:v1.8.4",
        "quay.io/kubevirt/virt-launcher:v1.8.4",
        "quay.io/metallb/speaker:v0.16.1",
        "registry.k8s.io/kube-proxy:v1.35.10",
    } <= set(lines.splitlines())
    assert "busybox:1.37.0" in lines
