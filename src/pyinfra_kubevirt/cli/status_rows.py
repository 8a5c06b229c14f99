"""The nodes, cards and guests of a cluster as plain data, for `pyinfra-kubevirt status`."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict

from pyinfra_kubevirt.disks.guest_identity import lan_mac_in
from pyinfra_kubevirt.disks.vm_volumes import volumes_of
from pyinfra_kubevirt.disks.volumes import SIZE, note
from pyinfra_kubevirt.gpu.providers import View
from pyinfra_kubevirt.gpu.providers.availability import card_availability, permitted_offers, places
from pyinfra_kubevirt.guests.endpoint import address_of_node, may_await_install, outside_endpoint
from pyinfra_kubevirt.guests.network import has_lan, lan_address
from pyinfra_kubevirt.objects import Object, dig, is_true, quantity
from pyinfra_kubevirt.objects.cluster import (
    ClusterState,
    devices_asked,
    full_name,
    guest_of,
    is_live,
)


def node_rows(view: View) -> Iterator[Object]:
    for node in filter(None, map(view.cluster.node, view.nodes)):
        yield {
            "name": node["metadata"]["name"],
            "ready": is_true(node, "Ready"),
            "cordoned": bool(dig(node, "spec", "unschedulable")),
            "kubernetes": dig(node, "status", "nodeInfo", "kubeletVersion"),
            "address": view.settings.node_public_address or address_of_node(node),
        }


def card_rows(view: View) -> Iterator[Object]:
    """Give each chosen card. A card that KubeVirt does not permit has no resource."""
    offered = [
        (here.node, card.device.address if card.device else card.key, offer, card)
        for offer in permitted_offers(view)
        for here in places(view, offer)
        for card in card_availability(here, offer)
    ]
    for node, address, offer, card in offered:
        yield {
            "node": node,
            "address": address,
            "id": card.device.pci_id if card.device else offer.pci_id,
            "driver": card.device.driver if card.device else None,
            "resource": offer.resource,
            "proof": "none" if card.proof is None else "outdated" if card.outdated else "current",
            "held_by": _holders(view.cluster, node, offer.resource, card.holder),
        }
    listed = {address for _, address, _, _ in offered}
    for gpu in (card.gpu for card in view.cards if card.gpu.address not in listed):
        yield {
            "node": view.node,
            "address": gpu.address,
            "id": gpu.pci_id,
            "driver": gpu.driver,
            "resource": None,
            "proof": None,
            "held_by": _holders_of_any_resource(view.cluster, view.node or "", gpu.address),
        }


def _holders(
    cluster: ClusterState, node: str | None, resource: str, holder: str | None
) -> list[str] | None:
    """Return the holders of a card, or None if a launcher could not be asked which card it has."""
    if holder:
        return holder.split(", ")
    takers = cluster.holders(resource, node or "")
    return None if set(takers) - set(cluster.card_holders(node or "").values()) else []


def _holders_of_any_resource(cluster: ClusterState, node: str, address: str) -> list[str] | None:
    if holder := cluster.card_holders(node).get(address):
        return [holder]
    asking = {full_name(vmi) for vmi in cluster.vmis if devices_asked(vmi["spec"])}
    unasked = {guest_of(pod) for pod in cluster.launchers_on(node)} & asking
    return None if unasked - set(cluster.card_holders(node).values()) else []


def guest_rows(cluster: ClusterState, addresses: Mapping[str, str | None]) -> Iterator[Object]:
    """Give each VirtualMachine. `addresses` overrides the address of the nodes that it names."""
    instances = {full_name(each): each for each in cluster.vmis if is_live(each)}
    for vm in cluster.vms:
        name, template = full_name(vm), dig(vm, "spec", "template", default={})
        instance = instances.get(name)
        node = dig(instance, "status", "nodeName") or cluster.home_of(name, template["spec"])
        interfaces = dig(instance, "status", "interfaces", default=[])
        node_address = addresses.get(node or "") or address_of_node(cluster.node(node or ""))
        yield {
            "name": name,
            "state": dig(vm, "status", "printableStatus", default="Unknown"),
            "node": node,
            "disks": list(_disks(cluster, vm)),
            "addresses": [each["ipAddress"] for each in interfaces if each.get("ipAddress")],
            "connect": list(_endpoints(cluster, vm, node_address)),
            **({"awaits_install": True} if may_await_install(instance) else {}),
        } | _lan(template["spec"], instance)


def _lan(spec: Object, instance: Object | None) -> Object:
    lan = {"address": lan_address(instance), "mac": lan_mac_in(spec)}
    return {"lan": lan} if has_lan(spec) else {}


def _disks(cluster: ClusterState, vm: Object) -> Iterator[Object]:
    claims = {full_name(each): each for each in cluster.claims}
    data_volumes = {full_name(each): each for each in cluster.data_volumes}
    for name in filter(None, volumes_of(vm)):
        key = f"{vm['metadata']['namespace']}/{name}"
        claim, filling = claims.get(key), dig(data_volumes.get(key), "status", "phase")
        phase = dig(claim, "status", "phase", default="Missing")
        # A claim keeps its first capacity when its disk grows.
        size = note(data_volumes.get(key), SIZE) or dig(claim, "status", "capacity", "storage")
        yield {
            "name": name,
            "bytes": None if size is None else quantity(size),
            "state": phase if filling in (None, "Succeeded") else filling,
        }


def _endpoints(cluster: ClusterState, vm: Object, node_address: str | None) -> Iterator[Object]:
    labels = dig(vm, "spec", "template", "metadata", "labels", default={})
    for service in cluster.services:
        selector = dig(service, "spec", "selector", default={})
        is_beside = service["metadata"]["namespace"] == vm["metadata"]["namespace"]
        if is_beside and selector and selector.items() <= labels.items():
            for port in service["spec"].get("ports", []):
                if found := outside_endpoint(service, port, node_address):
                    yield asdict(found) | {"guest_port": port.get("targetPort", port["port"])}
