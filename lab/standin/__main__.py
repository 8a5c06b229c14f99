"""Run the stand-ins: `python3 -m lab.standin --kubeconfig /etc/kubernetes/admin.conf`."""

import argparse
import ipaddress
import json
import logging
import time
from functools import partial
from pathlib import Path

from lab.standin import guest_streams, metrics, web, webhook
from lab.standin.api import Api, ApiError, Object
from lab.standin.cluster import Cluster, Controller, log
from lab.standin.data_volumes import DataVolumes
from lab.standin.freezing import Freezing
from lab.standin.instances import Instances
from lab.standin.local_path import LocalPath
from lab.standin.machine import FolderMachine, Machine, RealMachine
from lab.standin.metallb import MetalLB
from lab.standin.objects import FRONT_PORT, name_of
from lab.standin.operators import CdiOperator, VirtOperator
from lab.standin.pki import Authority
from lab.standin.uploads import Uploads
from lab.standin.virt_handler import VirtHandler
from lab.standin.vms import VirtualMachines

SERVICE_NAMES = (
    "virt-api.kubevirt.svc",
    "cdi-api.cdi.svc",
    "cdi-uploadproxy.cdi.svc",
    "metallb-webhook-service.metallb-system.svc",
)


def wait_for_nodes(kubeconfig: Path) -> tuple[Api, list[Object]]:
    while True:
        try:
            api = Api(kubeconfig)
            if nodes := api.list("Node"):
                return api, nodes
        except (OSError, ApiError, TypeError) as error:  # TypeError: the file is still empty
            log.debug("waiting for the cluster: %s", error)
        time.sleep(3)


def add_ons(
    cluster: Cluster,
    machines: dict[str, Machine],
    authority: str,
    reachable: str,
    use_qemu: bool = False,
) -> tuple[list[Controller], web.Routes]:
    storage, balancer = LocalPath(cluster, machines), MetalLB(cluster, authority)
    volumes = DataVolumes(cluster, machines, ipaddress.IPv4Network(reachable))
    vms = VirtualMachines(cluster)
    controllers: list[Controller] = [
        ("PersistentVolumeClaim", storage.provision),
        ("PersistentVolumeClaim", storage.collect),
        ("PersistentVolume", storage.reclaim),
        ("HostPathProvisioner", storage.deploy_hostpath),
        ("Node", VirtHandler(cluster, machines).reconcile),
        ("KubeVirt", VirtOperator(cluster, authority).reconcile),
        ("CDI", CdiOperator(cluster, authority).reconcile),
        ("StorageClass", volumes.add_profile),
        ("DataVolume", volumes.reconcile),
        ("VirtualMachine", vms.reconcile),
        ("VirtualMachineInstance", Instances(cluster, machines, use_qemu).reconcile),
        ("ValidatingWebhookConfiguration", balancer.trust_webhook),
        ("Service", balancer.assign),
    ]
    routes = vms.routes | guest_streams.routes(cluster, machines) | Uploads(volumes).routes
    routes |= Freezing(cluster, machines).routes
    return controllers, routes | webhook.routes(cluster) | metrics.routes(cluster, machines)


def run_in_lab(api: Api, node: Object, authority: Authority) -> None:
    cluster = Cluster(api)
    machines: dict[str, Machine] = {name_of(node): RealMachine(name_of(node))}
    controllers, routes = add_ons(cluster, machines, authority.certificate.read_text(), "0.0.0.0/0")
    address = next(a["address"] for a in node["status"]["addresses"] if a["type"] == "InternalIP")
    web.Server((address, FRONT_PORT), authority.issue("front", *SERVICE_NAMES), routes)
    cluster.run(controllers, settle=0.2)


def run_on_rig(api: Api, authority: Authority, hosts: Path, use_qemu: bool) -> None:
    from lab.standin.kube_proxy import KubeProxy
    from lab.standin.kubelet import Kubelet
    from lab.standin.kubelet_api import KubeletApi
    from lab.standin.nvidia import Nvidia
    from lab.standin.openshift import MachineConfigOperator, pass_on

    cluster = Cluster(api)
    kubelets = json.loads((hosts / "kubelets.json").read_text())
    machines: dict[str, Machine] = {name: FolderMachine(name, hosts / name) for name in kubelets}
    controllers, routes = add_ons(
        cluster, machines, authority.certificate.read_text(), "127.0.0.0/8", use_qemu
    )
    addresses = [address for address, _ in kubelets.values()]
    pair = authority.issue("front", *SERVICE_NAMES, addresses[0])
    front = web.Server((addresses[0], 0), pair, routes).socket.getsockname()
    kubelet = Kubelet(cluster, machines, addresses[0])
    for address, port in kubelets.values():
        web.Server((address, port), pair, KubeletApi(kubelet, front).routes)
    controllers += [
        ("MachineConfigPool", MachineConfigOperator(cluster, machines).reconcile),
        ("HyperConverged", partial(pass_on, cluster)),
        ("Node", Nvidia(cluster, machines).reconcile),
        ("Node", kubelet.report_devices),
        ("Node", KubeProxy(kubelet, front).reconcile),
        ("Pod", kubelet.reconcile),
    ]
    cluster.run(controllers, settle=0.01)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m lab.standin", description=__doc__)
    parser.add_argument("--kubeconfig", type=Path, required=True)
    parser.add_argument("--state", type=Path, default=Path("/var/lib/standin"))
    parser.add_argument("--hosts", type=Path, help="the cluster rig's folder of hosts")
    parser.add_argument("--qemu", action="store_true", help="on the rig, really boot the guests")
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    api, nodes = wait_for_nodes(options.kubeconfig)
    if options.hosts:
        run_on_rig(api, Authority(options.state), options.hosts, options.qemu)
    else:
        run_in_lab(api, nodes[0], Authority(options.state))


if __name__ == "__main__":
    main()
