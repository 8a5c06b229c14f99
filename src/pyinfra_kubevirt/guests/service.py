"""The Service by which people reach a guest: RDP for Windows, SSH for Linux, and its `ports`."""

from pyinfra_kubevirt.guests.vm import GUEST_LABEL
from pyinfra_kubevirt.objects import Object, Ref, load_balancer
from pyinfra_kubevirt.objects.labels import MANAGED
from pyinfra_kubevirt.settings import Settings
from pyinfra_kubevirt.settings.guest_ports import Port, each_port
from pyinfra_kubevirt.settings.guests import Guest

PORTS = {"rdp": 3389, "ssh": 22}


def protocol(guest: Guest) -> str:
    return "rdp" if guest.is_windows else "ssh"


def service_ref(settings: Settings, guest: Guest) -> Ref:
    return Ref("v1", "Service", f"{guest.name}-{protocol(guest)}", settings.vm_namespace)


def service(settings: Settings, guest: Guest) -> Object:
    """Return a guest's Service.

    With `expose="none"` it still exists, inside the cluster only, so that changing to that setting
    closes the outside port.
    """
    metadata: Object = {"labels": MANAGED}
    spec: Object = {
        "type": "ClusterIP" if guest.expose == "none" else "NodePort",
        "selector": {GUEST_LABEL: guest.name},
        "ports": _ports(guest),
    }
    if guest.expose == "load-balancer" or (guest.expose == "auto" and settings.metallb_addresses):
        # A node port would let anyone in past the source ranges.
        spec |= {"type": "LoadBalancer", "allocateLoadBalancerNodePorts": False}
        if guest.source_ranges:
            spec["loadBalancerSourceRanges"] = list(guest.source_ranges)
        if guest.address:
            metadata["annotations"] = {load_balancer.REQUESTED: str(guest.address)}
    return service_ref(settings, guest).stub(metadata=metadata, spec=spec)


def _ports(guest: Guest) -> list[Object]:
    first = Port(PORTS[protocol(guest)], "tcp")
    return [
        {
            "name": protocol(guest) if port == first else f"{port.protocol}-{port.number}",
            "protocol": port.protocol.upper(),
            "port": port.number,
            "targetPort": port.number,
        }
        for port in dict.fromkeys([first, *each_port(guest.ports)])
    ]
