"""The MachineConfig that binds the cards, and the pools that must take it."""

import pytest

from pyinfra_kubevirt import Settings
from pyinfra_kubevirt.openshift import check_pools, machine_config
from tests.unit.checks.test_platform_checks import AUDIO, T4, VGPU, codes, obj


@pytest.mark.parametrize(
    ("data", "ids"),
    [
        ({"expected_gpu_pci_id": T4}, [AUDIO, T4]),
        ({"gpu_resource_names": {T4: "a.b/c", "10de:26b9": "a.b/d"}}, [AUDIO, T4, "10de:26b9"]),
        ({"expected_gpu_pci_id": T4, "gpu_provider": "dra"}, []),
        (VGPU, []),
    ],
)
def test_the_ids_of_a_machine_config(data, ids):
    assert machine_config.declared_ids(Settings(openshift_function_ids=AUDIO, **data)) == ids


def machine_pool(name, count, **spec):
    selectors = {
        "machineConfigSelector": {"matchLabels": {machine_config.ROLE: name}},
        "nodeSelector": {"matchLabels": {"role": name}},
    }
    return obj(name, spec=selectors | spec, status={"machineCount": count})


def test_a_pool_that_cannot_take_the_config_is_named():
    config, node = machine_config.vfio(Settings(), "*", [T4]), obj("gpu1", {"role": "master"})
    for workers, found in ((0, "machine-pool-empty"), (2, "machine-pool-lacks-node")):
        pools = [machine_pool("master", 1), machine_pool("worker", workers)]
        assert codes(check_pools.config_has_nodes(pools, config, node)) == [found]
    pools = [machine_pool("master", 1), machine_pool("worker", 1, paused=True)]
    assert codes(check_pools.pools_can_update(pools)) == ["machine-pool-halted"]
