"""The addresses that a LoadBalancer Service asks MetalLB for, and those that it has."""

from pyinfra_kubevirt.objects import Object, dig

REQUESTED = "metallb.io/loadBalancerIPs"


def requested_addresses(service: Object) -> list[str]:
    listed: str = dig(service, "metadata", "annotations", REQUESTED, default="")
    return listed.replace(",", " ").split()


def assigned_addresses(service: Object) -> list[str]:
    entries = dig(service, "status", "loadBalancer", "ingress", default=[])
    return [each["ip"] for each in entries if each.get("ip")]
