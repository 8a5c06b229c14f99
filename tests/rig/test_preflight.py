"""Stage 01 and the public facts, through the real pyinfra command."""

import json

import pytest

from lab.rig import Card
from tests.rig.expect import refused, succeeded

STAGE = "deploys/s01_preflight.py"
GPU = "0000:01:00.0"


def test_a_sound_host_passes_in_one_command(rig):
    before = len(rig.hosts[0].commands())
    assert "warning [" not in succeeded(rig.pyinfra(STAGE))
    assert len(rig.hosts[0].commands()) - before == 1


@pytest.mark.parametrize(
    ("fact", "found"),
    [
        ("PciDevices", lambda devices: devices[GPU]["driver"] == "vfio-pci"),
        ("IommuGroups", lambda groups: groups["11"] == [GPU]),
        ("K3sResidue", lambda residue: residue == {}),
    ],
)
def test_a_fact_works_on_its_own(rig, fact, found):
    output = succeeded(
        rig.run("pyinfra", rig.inventory(), "fact", f"pyinfra_kubevirt.facts.{fact}")
    )
    printed, _ = json.JSONDecoder().raw_decode(output[output.index("{") :])
    assert found(printed["gpu1"])


def test_the_fix_for_a_wrong_driver_is_limited_to_its_host(rig):
    rig.hosts[0].rebind(GPU, "nouveau")
    result = rig.pyinfra(STAGE)
    rig.hosts[0].rebind(GPU, "vfio-pci")
    refused(result, "wrong-driver")
    assert "deploys/s00_host.py --limit gpu1 --data allow_reboot=yes  #" in result.output


def test_a_finding_is_waived_by_its_code_alone(rig):
    rig.hosts[0].write("/etc/os-release", "ID=fedora\nVERSION_ID=42\n")
    refused(rig.pyinfra(STAGE, waived_findings="kvm-missing"), "os-unsupported")
    assert "(waived)" in succeeded(rig.pyinfra(STAGE, waived_findings="os-unsupported"))


@pytest.mark.parametrize("flags", [(), ("--dry",)])
def test_all_problems_come_together_even_with_no_gpu(rig, flags):
    host = rig.hosts[0]
    host.write("/etc/os-release", "ID=fedora\nVERSION_ID=42\n")
    host.write("/proc/cpuinfo", "flags\t: fpu\n")
    host.write("/etc/rancher/k3s/config.yaml", "")
    host.write(
        "/run/rig/network",
        host.path("/run/rig/network").read_text() + "route replace 10.244.8.0/24 dev eno1\n",
    )
    host.remove_card(GPU)
    result = rig.pyinfra(STAGE, *flags)
    host.add_card(Card())
    refused(
        result, "gpu-missing", "os-unsupported", "kvm-missing", "kubernetes-residue", "cidr-overlap"
    )
