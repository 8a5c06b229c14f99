"""metrics-server, which cannot verify the certificates that kubeadm gives to kubelets."""

import os
import re

from lab.standin import web
from lab.standin.api import ApiError, Object
from lab.standin.cluster import Cluster
from lab.standin.machine import Machine
from lab.standin.objects import now

API = "metrics.k8s.io/v1beta1"


def can_scrape(pod: Object) -> bool:
    return "--kubelet-insecure-tls" in pod["spec"]["containers"][0].get("args", [])


def _usage(machine: Machine) -> Object:
    memory = dict(re.findall(r"(\w+):\s+(\d+)", machine.path("/proc/meminfo").read_text()))
    used = int(memory["MemTotal"]) - int(memory["MemAvailable"])
    usage = {"cpu": f"{int(os.getloadavg()[0] * 1000)}m", "memory": f"{used}Ki"}
    return {"metadata": {"name": machine.name}, "timestamp": now(), "window": "15s", "usage": usage}


def routes(cluster: Cluster, machines: dict[str, Machine]) -> web.Routes:
    def nodes(request: web.Request, name: str | None) -> None:
        scraped = (
            machines
            if any(map(can_scrape, cluster.ready_pods("k8s-app", "metrics-server")))
            else {}
        )
        if name is None:
            items = [_usage(machine) for machine in scraped.values()]
            request.answer(200, {"apiVersion": API, "kind": "NodeMetricsList", "items": items})
        elif name in scraped:
            request.answer(200, {"apiVersion": API, "kind": "NodeMetrics", **_usage(scraped[name])})
        else:
            raise ApiError(404, f'nodemetrics.metrics.k8s.io "{name}" not found')

    return {
        f"GET /apis/{API}/nodes(?:/([^/]+))?": nodes,
        **web.discovery(API, {"nodes": "NodeMetrics"}, namespaced=False),
    }
