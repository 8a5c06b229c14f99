"""The cluster rig's kube-proxy: a loopback listener for each address of each Service."""

import ipaddress
import logging
import random
import socket
import threading
from contextlib import suppress

from lab.standin import launcher, metallb, qemu_guest
from lab.standin.api import Object
from lab.standin.kubelet import Kubelet
from lab.standin.objects import dig, labels_of, name_of, namespace_of

log = logging.getLogger("standin")
Address = tuple[str, int]
Target = tuple[Object, Object]  # a Service and one of its ports


class KubeProxy:
    def __init__(self, kubelet: Kubelet, front: Address) -> None:
        self.kubelet, self.cluster, self.front = kubelet, kubelet.cluster, front
        self._targets: dict[Address, Target] = {}
        self._listeners: dict[Address, socket.socket] = {}

    def reconcile(self, _node: Object) -> None:
        before, self._targets = self._targets, self._wanted()
        for address in self._listeners.keys() - self._targets.keys():
            listener = self._listeners.pop(address)
            listener.shutdown(socket.SHUT_RDWR)
            listener.close()
        for address in self._targets.keys() - before.keys():
            try:
                self._listeners[address] = socket.create_server(address)
            except OSError as error:
                log.warning("cannot listen on %s: %s", address, error)
            else:
                threading.Thread(target=self._accept, args=(address,), daemon=True).start()

    def _wanted(self) -> dict[Address, Target]:
        nodes = [node["status"]["addresses"][0]["address"] for node in self.cluster.all("Node")]
        wanted: dict[Address, Target] = {}
        for service in self.cluster.all("Service"):
            for port in dig(service, "spec.ports", []) if dig(service, "spec.selector") else []:
                addresses = [(service["spec"]["clusterIP"], port["port"])]
                addresses += [(node, port["nodePort"]) for node in nodes if "nodePort" in port]
                if metallb.address_of(service) and metallb.is_announced(self.cluster, service):
                    addresses.append((metallb.address_of(service), port["port"]))
                wanted |= {a: (service, port) for a in addresses if a[0].startswith("127.")}
        return wanted

    def _accept(self, address: Address) -> None:
        with suppress(OSError, KeyError):  # the Service has gone
            listener = self._listeners[address]
            while True:
                client, _ = listener.accept()
                threading.Thread(target=self._forward, args=(client, address), daemon=True).start()

    def _forward(self, client: socket.socket, address: Address) -> None:
        with client, suppress(OSError, KeyError):
            service, port = self._targets[address]
            ranges = dig(service, "spec.loadBalancerSourceRanges")
            if ranges and address[0] == metallb.address_of(service):  # never on a node port
                peer = ipaddress.ip_address(client.getpeername()[0])
                if not any(peer in ipaddress.ip_network(text, strict=False) for text in ranges):
                    return
            if backends := self._backends(service, port):
                with socket.create_connection(random.choice(backends)) as server:
                    back = threading.Thread(target=_copy, args=(server, client), daemon=True)
                    back.start()
                    _copy(client, server)
                    back.join()

    def _backends(self, service: Object, port: Object) -> list[Address]:
        """Where the ready endpoints, which the real controller manager chose, are served."""
        found = []
        for group in self.cluster.all("EndpointSlice"):
            owner = namespace_of(group), labels_of(group).get("kubernetes.io/service-name")
            if owner != (namespace_of(service), name_of(service)):
                continue
            numbers = [
                p["port"] for p in dig(group, "ports", []) if p["name"] == port.get("name", "")
            ]
            for endpoint in dig(group, "endpoints", []):
                pod = self.cluster.get("Pod", endpoint["targetRef"]["name"], namespace_of(service))
                if pod and numbers and dig(endpoint, "conditions.ready"):
                    found += self._serving(pod, numbers[0])
        return found

    def _serving(self, pod: Object, port: int) -> list[Address]:
        if launcher.CREATED_BY in labels_of(pod):
            machine = self.kubelet.machines[pod["spec"]["nodeName"]]
            folder = machine.path(launcher.folder_of(labels_of(pod)[launcher.CREATED_BY]))
            if forwarded := qemu_guest.forwarded_port(folder, port):
                return [("127.0.0.1", forwarded)]
            host, _, number = self.cluster.faults.rdp_backend.partition(":")
            return [(host, int(number))] if port == 3389 and host.startswith("127.") else []
        if minio_port := self.kubelet.pods[pod["metadata"]["uid"]].port:
            return [(self.kubelet.address, minio_port)] if port == 9000 else []
        return [self.front]


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(2**16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
