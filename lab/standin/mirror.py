"""Minimal manifests that stand in for upstream's, under the same names.

Their pods request what upstream's do, so a guest has as little room as on a real node.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

import yaml

from lab.standin.api import Object
from lab.standin.objects import (
    CONTROL_PLANE,
    IDLE,
    ONLY_ON_CONTROL_PLANE,
    api_service,
    container,
    definition,
    new,
    requesting,
    service,
    webhook,
    workload,
)

ON_CONTROL_PLANE = [{"key": CONTROL_PLANE, "operator": "Exists", "effect": "NoSchedule"}]


def calico(version: str) -> list[Object]:
    """Makes the node Ready by giving the runtime a network configuration."""
    ipam = {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}
    plugin = {"type": "ptp", "ipam": ipam}
    network = json.dumps({"cniVersion": "1.0.0", "name": "standin", "plugins": [plugin]})
    node = container(
        "calico-node",
        f"quay.io/calico/node:{version}",
        f"echo '{network}' > /net.d/10-calico.conflist; {IDLE}",
        env=[{"name": "DATASTORE_TYPE", "value": "kubernetes"}],
        resources=requesting(cpu="250m"),
        volumeMounts=[{"name": "cni", "mountPath": "/net.d"}],
    )
    folder = {"name": "cni", "hostPath": {"path": "/etc/cni/net.d", "type": "DirectoryOrCreate"}}
    pod = {"tolerations": [{"operator": "Exists"}], "volumes": [folder]}
    labels = {"k8s-app": "calico-node"}
    return [workload("DaemonSet", "calico-node", "kube-system", labels, node, **pod)]


def local_path(version: str) -> list[Object]:
    name, namespace = "local-path-provisioner", "local-path-storage"
    paths = {"node": "DEFAULT_PATH_FOR_NON_LISTED_NODES", "paths": ["/opt/local-path-provisioner"]}
    helper = new(
        "Pod", "helper-pod", spec={"containers": [{"name": "helper-pod", "image": "busybox"}]}
    )
    config = {
        "config.json": json.dumps({"nodePathMap": [paths]}),
        "helperPod.yaml": yaml.safe_dump(helper),
    }
    main = container(name, f"docker.io/rancher/{name}:{version}")
    return [
        new("Namespace", namespace),
        workload("Deployment", name, namespace, {"app": name}, main),
        new(
            "StorageClass",
            "local-path",
            provisioner="rancher.io/local-path",
            volumeBindingMode="WaitForFirstConsumer",
            reclaimPolicy="Delete",
        ),
        new("ConfigMap", "local-path-config", namespace, data=config),
    ]


def kubevirt(version: str) -> list[Object]:
    name, env = "virt-operator", [{"name": "KUBEVIRT_VERSION", "value": version}]
    needs = requesting(cpu="10m", memory="450Mi")
    main = container(name, f"quay.io/kubevirt/{name}:{version}", env=env, resources=needs)
    labels = {"kubevirt.io": name}
    return [
        new("Namespace", "kubevirt", meta={"labels": {"kubevirt.io": ""}}),
        definition("KubeVirt", "kv"),
        workload("Deployment", name, "kubevirt", labels, main, 2, **ONLY_ON_CONTROL_PLANE),
    ]


def cdi(version: str) -> list[Object]:
    name, env = "cdi-operator", [{"name": "OPERATOR_VERSION", "value": version}]
    needs = requesting(cpu="100m", memory="150Mi")
    main = container(name, f"quay.io/kubevirt/{name}:{version}", env=env, resources=needs)
    crd = definition("CDI", scope="Cluster", status=False)
    versions = crd["spec"]["versions"]
    versions.insert(0, versions[0] | {"name": "v1alpha1", "storage": False})
    return [
        new("Namespace", "cdi", meta={"labels": {"cdi.kubevirt.io": ""}}),
        crd,
        workload("Deployment", name, "cdi", {"name": name, "operator.cdi.kubevirt.io": ""}, main),
    ]


def metallb(version: str) -> list[Object]:
    namespace = "metallb-system"

    def part(kind: str, name: str, **pod: Any) -> Object:
        main = container(name, f"quay.io/metallb/{name}:{version}", args=["--log-level=info"])
        labels = {"app": "metallb", "component": name}
        return dict(workload(kind, name, namespace, labels, main, **pod))

    checked = {"IPAddressPool": "CREATE UPDATE", "L2Advertisement": "CREATE UPDATE"}
    return [
        new("Namespace", namespace),
        definition("IPAddressPool"),
        definition("L2Advertisement"),
        service("metallb-webhook-service", namespace, {"component": "controller"}),
        part("Deployment", "controller"),
        part("DaemonSet", "speaker", tolerations=ON_CONTROL_PLANE),
        webhook("metallb-webhook-configuration", "metallb-webhook-service", namespace, checked),
    ]


def hostpath_provisioner(_version: str) -> list[Object]:
    """Like upstream's, it names no namespace and no version."""
    name = "hostpath-provisioner-operator"
    needs = requesting(cpu="10m", memory="150Mi")
    main = container(name, f"quay.io/kubevirt/{name}:latest", resources=needs)
    return [
        definition("HostPathProvisioner", scope="Cluster"),
        workload("Deployment", name, "", {"name": name}, main),
    ]


def metrics_server(version: str) -> list[Object]:
    name, labels = "metrics-server", {"k8s-app": "metrics-server"}
    main = container(
        name,
        f"registry.k8s.io/{name}/{name}:{version}",
        args=["--cert-dir=/tmp"],
        resources=requesting(cpu="100m", memory="200Mi"),
    )
    return [
        service(name, "kube-system", labels),
        workload("Deployment", name, "kube-system", labels, main),
        api_service("metrics.k8s.io/v1beta1", name, "kube-system"),
    ]


def multus(_version: str) -> list[Object]:
    """Like upstream's, it names a moving tag. It gives no pod a network."""
    folder, needs = "/host/etc/cni/net.d", {"cpu": "100m", "memory": "50Mi"}
    main = container(
        "kube-multus",
        "ghcr.io/k8snetworkplumbingwg/multus-cni:snapshot-thick",
        f"mkdir -p {folder}; echo {{}} >{folder}/00-multus.conf; {IDLE}",
        resources={"requests": needs, "limits": needs},
    )
    labels, pod = {"name": "multus"}, {"tolerations": [{"operator": "Exists"}]}
    return [
        definition("NetworkAttachmentDefinition", status=False),
        workload("DaemonSet", "kube-multus-ds", "kube-system", labels, main, None, **pod),
    ]


CALICO = "calico/v3.32.1/calico.yaml"
MANIFESTS = {
    CALICO: calico,
    "local-path/v0.0.37/local-path-storage.yaml": local_path,
    "kubevirt/v1.8.4/kubevirt-operator.yaml": kubevirt,
    "kubevirt/v1.9.0/kubevirt-operator.yaml": kubevirt,
    "cdi/v1.65.0/cdi-operator.yaml": cdi,
    "cdi/v1.66.1/cdi-operator.yaml": cdi,
    "hostpath-provisioner/v0.25.2/operator.yaml": hostpath_provisioner,
    "metallb/v0.16.1/metallb-native.yaml": metallb,
    "metrics-server/v0.9.0/components.yaml": metrics_server,
    "multus/v4.3.0/multus-daemonset-thick.yml": multus,
}


def build(folder: Path) -> dict[str, str]:
    """Write a download mirror, and return the sha256 of each file by its relative path."""
    files = {
        path: yaml.safe_dump_all(json.loads(json.dumps(make(path.split("/")[1]))))  # no anchors
        for path, make in MANIFESTS.items()
    }
    for version in ("v1.8.4", "v1.9.0"):
        program = f"#!/bin/sh\necho 'Client Version: {version} (a stand-in that does nothing)'\n"
        files[f"kubevirt/{version}/virtctl-{version}-linux-amd64"] = program
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    return {path: hashlib.sha256(text.encode()).hexdigest() for path, text in files.items()}
