"""MetalLB: it hands out addresses whether or not any node will announce them."""

import base64
import ipaddress

from lab.standin.admission import address_range
from lab.standin.api import Object
from lab.standin.cluster import Cluster
from lab.standin.objects import annotations_of, dig, labels_of, name_of

EXCLUDED = "node.kubernetes.io/exclude-from-external-load-balancers"
FROM_POOL = "metallb.io/ip-allocated-from-pool"


def address_of(service: Object) -> str | None:
    return next((entry["ip"] for entry in dig(service, "status.loadBalancer.ingress", [])), None)


def is_announced(cluster: Cluster, service: Object) -> bool:
    pool = annotations_of(service).get(FROM_POOL)
    pools = [dig(ad, "spec.ipAddressPools") or [pool] for ad in cluster.all("L2Advertisement")]
    return any(pool in names for names in pools) and any(
        "--ignore-exclude-lb" in speaker["spec"]["containers"][0].get("args", [])
        or EXCLUDED not in labels_of(cluster.get("Node", speaker["spec"]["nodeName"]))
        for speaker in cluster.ready_pods("component", "speaker")
    )


class MetalLB:
    def __init__(self, cluster: Cluster, authority: str) -> None:
        self.cluster, self.ca_bundle = cluster, base64.b64encode(authority.encode()).decode()

    def trust_webhook(self, configuration: Object) -> None:
        """Until the controller runs and does this, every write of a pool fails."""
        if name_of(configuration) == "metallb-webhook-configuration" and self._is_up():
            patch = [
                {
                    "op": "add",
                    "path": f"/webhooks/{n}/clientConfig/caBundle",
                    "value": self.ca_bundle,
                }
                for n, hook in enumerate(configuration["webhooks"])
                if hook["clientConfig"].get("caBundle") != self.ca_bundle
            ]
            if patch:
                self.cluster.patch(configuration, patch)

    def assign(self, service: Object) -> None:
        if service["spec"]["type"] != "LoadBalancer" or not self._is_up():
            return
        notes, current = annotations_of(service), address_of(service)
        wanted = notes.get("metallb.io/loadBalancerIPs") or service["spec"].get("loadBalancerIP")
        ranges = [
            (name_of(pool), address_range(text))
            for pool in self.cluster.all("IPAddressPool")
            if notes.get("metallb.io/address-pool", name_of(pool)) == name_of(pool)
            for text in pool["spec"]["addresses"]
        ]
        is_pooled = current and any(int(ipaddress.ip_address(current)) in n for _, n in ranges)
        if is_pooled and wanted in (None, current):
            return
        taken = {address_of(other) for other in self.cluster.all("Service")}
        for pool, numbers in ranges:
            for address in (str(ipaddress.ip_address(number)) for number in numbers):
                if address not in taken and wanted in (None, address):
                    service = self.cluster.patch(
                        service, {"metadata": {"annotations": {FROM_POOL: pool}}}
                    )
                    self.cluster.set_status(
                        service, {"loadBalancer": {"ingress": [{"ip": address}]}}
                    )
                    return
        self.cluster.event(service, "Warning", "AllocationFailed", "no available IPs")
        self.cluster.set_status(service, {"loadBalancer": {}})

    def _is_up(self) -> bool:
        return bool(self.cluster.ready_pods("component", "controller"))
