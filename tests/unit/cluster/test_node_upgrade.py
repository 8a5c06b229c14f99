"""A node's mark, its drain, and what kubeadm is told."""

import random

import pytest

from pyinfra_kubevirt import yamlio
from pyinfra_kubevirt.cluster import kubeadm, upgrade
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.settings import Settings

WITHOUT_COREDNS = ["CoreDNSUnsupportedPlugins", "CoreDNSMigration"]


def marked(text):
    return {"metadata": {"annotations": {upgrade.MARK: text}}}


def test_a_mark_is_read_back_and_a_damaged_one_is_refused():
    mark = upgrade.Mark("v1.34.3", uncordon=True)
    assert upgrade.mark_of(marked(mark.dump())) == mark
    assert upgrade.mark_of({"metadata": {}}) is None
    chance, text = random.Random(17), mark.dump()
    cut = [text[: chance.randrange(len(text))] for _ in range(50)]
    for damaged in (*cut, "[]", "7", "null", text.replace('"version": 1', '"version": 2')):
        with pytest.raises(Refusal, match="record-unreadable"):
            upgrade.mark_of(marked(damaged))


def pod(name, owner=None, phase="Running", **metadata):
    owners = [{"kind": owner, "controller": True}] if owner else []
    metadata |= {"name": name, "namespace": "n", "ownerReferences": owners}
    return {"metadata": metadata, "status": {"phase": phase}}


def test_a_drain_spares_the_nodes_own_pods_and_names_those_that_would_be_lost():
    pods = [
        pod("web", "ReplicaSet"),
        pod("handler", "DaemonSet"),
        pod("etcd", "Node"),
        pod("static", annotations={"kubernetes.io/config.mirror": "1"}),
        pod("done", phase="Succeeded"),
        pod("bare"),
    ]
    assert [each["metadata"]["name"] for each in upgrade.to_drain(pods)] == ["web", "bare"]
    [found] = upgrade.pods_come_back(pods)
    assert found.problem.endswith(": n/bare")


def test_only_the_users_own_scratch_data_stands_in_the_way():
    scratch = {"spec": {"volumes": [{"name": "tmp", "emptyDir": {}}]}}
    launcher = pod("launcher", "VirtualMachineInstance", labels={"kubevirt.io": "virt-launcher"})
    pods = [pod("cache", "ReplicaSet") | scratch, pod("web", "ReplicaSet"), launcher | scratch]
    [found] = upgrade.no_data_is_lost(upgrade.of_the_user(pods, []))
    assert found.problem.endswith(": n/cache")
    assert upgrade.of_the_user(pods, ["n"]) == []


@pytest.mark.parametrize(
    ("runtime", "wanted", "is_refused"),
    [("1.7.24", "v1.35.10", False), ("1.7.24", "v1.36.0", True), ("2.2.1", "v1.36.0", False)],
)
def test_kubernetes_1_36_needs_containerd_2(runtime, wanted, is_refused):
    node = {"status": {"nodeInfo": {"containerRuntimeVersion": f"containerd://{runtime}"}}}
    assert any(upgrade.runtime_suits(node, wanted)) == is_refused


def test_what_the_init_or_the_join_was_told_is_carried_over():
    settings = Settings(
        kubernetes_version="1.34.3",
        kubeadm_skip_phases=["addon/coredns", "mark-control-plane"],
        kubeadm_overrides={
            "InitConfiguration": {
                "patches": {"directory": "/init"},
                "timeouts": {"kubernetesAPICall": "9m"},
            },
            "JoinConfiguration": {"nodeRegistration": {"ignorePreflightErrors": ["Swap"]}},
            "UpgradeConfiguration": {"apply": {"etcdUpgrade": False, "kubernetesVersion": "v9"}},
        },
    )
    plane = upgrade.configuration(settings, is_worker=False)
    assert plane["apply"] == {
        "patches": {"directory": "/init"},
        "skipPhases": ["addon/coredns"],
        "ignorePreflightErrors": WITHOUT_COREDNS,
        "etcdUpgrade": False,
        "kubernetesVersion": "v1.34.3",
    }
    assert plane["timeouts"]["kubernetesAPICall"] == "9m"
    assert upgrade.configuration(settings, is_worker=True)["node"] == {
        "ignorePreflightErrors": ["Swap", *WITHOUT_COREDNS],
        "skipPhases": ["addon/coredns"],
    }


def test_the_saved_configuration_becomes_what_site_would_write():
    def saved(version):
        documents = kubeadm.documents(Settings(kubernetes_version=version), "gpu1")
        return yamlio.dump_all(documents.values())

    assert upgrade.with_version(saved("1.33.4"), "v1.34.3") == saved("1.34.3")
