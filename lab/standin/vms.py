"""VirtualMachines: run strategies, and the start, stop and guestosinfo subresources."""

import datetime
import itertools
import json
import time
import zoneinfo

from lab.standin import web
from lab.standin.api import ApiError, Object
from lab.standin.cluster import Cluster
from lab.standin.objects import (
    condition,
    dig,
    has_ended,
    holds,
    is_deleting,
    name_of,
    namespace_of,
    new,
    owned_by,
    uid_of,
)

FINALIZER = "kubevirt.io/virtualMachineControllerFinalize"
SUBRESOURCES = "subresources.kubevirt.io/v1"
START = {"action": "Start"}
LONGEST_BACK_OFF = 6


def strategy_of(vm: Object) -> str:
    return str(
        vm["spec"].get("runStrategy") or ("Always" if vm["spec"].get("running") else "Halted")
    )


def _start_failure(vm: Object, vmi: Object | None) -> Object | None:
    """The count of instances that ended before they ran. A stop does not clear it."""
    earlier: Object | None = dig(vm, "status.startFailure")
    if dig(vmi, "status.nodeName") or strategy_of(vm) in ("Halted", "Manual"):
        return None
    if vmi is None or not has_ended(vmi) or dig(earlier, "lastFailedVMIUID") == uid_of(vmi):
        return earlier
    count = dig(earlier, "consecutiveFailCount", 0) + 1
    # Upstream waits ten times the square of the count, up to five minutes.
    back_off = datetime.timedelta(seconds=min(1 + count**2, LONGEST_BACK_OFF))
    retry = datetime.datetime.now(datetime.UTC) + back_off
    return {
        "consecutiveFailCount": count,
        "lastFailedVMIUID": uid_of(vmi),
        "retryAfterTimestamp": retry.strftime("%Y-%m-%dT%H:%M:%SZ"),
    }


def _back_off_left(vm: Object) -> float:
    if not (retry := dig(vm, "status.startFailure.retryAfterTimestamp")):
        return 0
    return datetime.datetime.fromisoformat(retry).timestamp() - time.time()


def _printable(vmi: Object | None, failure: Object | None) -> str:
    if vmi is None or has_ended(vmi):
        return "CrashLoopBackOff" if failure else "Stopped"
    if is_deleting(vmi):
        return "Stopping"
    reasons = {c.get("reason") for c in dig(vmi, "status.conditions", [])}
    if "Unschedulable" in reasons:
        return "ErrorUnschedulable"
    if "FailedPvcNotFound" in reasons:
        return "ErrorPvcNotFound"
    return "Running" if holds(vmi, "Ready") else "Starting"


class VirtualMachines:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._conflicts = itertools.cycle([True, False])
        base = f"/apis/{SUBRESOURCES}/namespaces/([^/]+)"
        self.routes: web.Routes = {
            f"PUT {base}/virtualmachines/([^/]+)/(start|stop|restart)": self._change_state,
            f"GET {base}/virtualmachineinstances/([^/]+)/guestosinfo": self._guest_os_info,
            **web.discovery(
                SUBRESOURCES, {"virtualmachines/start": "", "virtualmachines/stop": ""}
            ),
        }

    def reconcile(self, vm: Object) -> None:
        cluster = self.cluster
        vmi = cluster.get("VirtualMachineInstance", name_of(vm), namespace_of(vm))
        if is_deleting(vm):
            if vmi:
                cluster.delete(vmi)
            else:
                cluster.set_finalizer(vm, FINALIZER, False)
            return
        vm = cluster.set_finalizer(vm, FINALIZER, True)
        for template in dig(vm, "spec.dataVolumeTemplates", []):
            if not cluster.get("DataVolume", name_of(template), namespace_of(vm)):
                meta = template["metadata"] | owned_by(vm)
                cluster.create(new("DataVolume", "", namespace_of(vm), meta, spec=template["spec"]))
        vmi, requests = self._follow_strategy(vm, vmi)
        cluster.set_status(vm, self._status(vm, vmi, requests))

    def _follow_strategy(
        self, vm: Object, vmi: Object | None
    ) -> tuple[Object | None, list[Object]]:
        """Start or stop the instance; return it with the requests that remain."""
        strategy = strategy_of(vm)
        requests = [
            request
            for request in dig(vm, "status.stateChangeRequests", [])
            if request == START or (vmi and request.get("uid") == uid_of(vmi))
        ]
        if vmi is None:
            if strategy == "Halted" and START in requests:
                self.cluster.patch(vm, {"spec": {"runStrategy": "Always", "running": None}})
                return None, requests
            is_new = dig(vm, "status.runStrategy") != strategy
            starts_itself = strategy == "Always" or (
                strategy in ("RerunOnFailure", "Once") and is_new
            )
            if strategy != "Halted" and (starts_itself or START in requests):
                if (left := _back_off_left(vm)) > 0:
                    self.cluster.again(left)
                    return None, requests
                template = vm["spec"]["template"]
                meta = template.get("metadata", {}) | owned_by(vm) | {"name": name_of(vm)}
                vmi = new(
                    "VirtualMachineInstance", "", namespace_of(vm), meta, spec=template["spec"]
                )
                try:
                    return self.cluster.create(vmi), []
                except ApiError as error:
                    self.cluster.event(vm, "Warning", "FailedCreate", str(error))
                    raise
            return None, []
        if strategy == "Halted" or any(request != START for request in requests):
            self.cluster.delete(vmi)
        elif not has_ended(vmi) and not is_deleting(vmi):
            return vmi, []
        elif strategy == "Manual" and START not in requests:
            pass  # The ended instance stays.
        elif strategy != "Once" and not is_deleting(vmi):
            crashed = strategy == "RerunOnFailure" and dig(vmi, "status.phase") == "Failed"
            if crashed and START not in requests:
                return vmi, [START]  # recorded first, so that it cannot be lost
            self.cluster.delete(vmi)
        return vmi, requests

    def _status(self, vm: Object, vmi: Object | None, requests: list[Object]) -> Object:
        conditions = list(dig(vmi, "status.conditions", []))
        conditions = conditions or [condition("Ready", False, "VMINotExists", "VMI does not exist")]
        observed = generation = vm["metadata"]["generation"]
        if vmi is None:
            # Only Ready is brought up to date. RestartRequired stays until the next start.
            conditions += [c for c in dig(vm, "status.conditions", []) if c["type"] != "Ready"]
            observed = dig(vm, "status.observedGeneration", generation)
        elif vmi["spec"] != vm["spec"]["template"]["spec"]:
            message = "a non-live-updatable field was changed in the template spec"
            conditions.append(condition("RestartRequired", True, message=message))
            observed = dig(vm, "status.observedGeneration", generation)  # follows the instance
        failure = _start_failure(vm, vmi)
        status = {
            "printableStatus": _printable(vmi, failure),
            "startFailure": failure,
            "runStrategy": strategy_of(vm),
            "conditions": conditions,
            "created": vmi is not None,
            "ready": holds(vmi, "Ready"),
            "desiredGeneration": generation,
            "observedGeneration": observed,
            "stateChangeRequests": requests,
        }
        return {key: value for key, value in status.items() if value}

    def _change_state(self, request: web.Request, namespace: str, name: str, verb: str) -> None:
        api = self.cluster.api
        if not (vm := api.get("VirtualMachine", name, namespace)):
            raise ApiError(404, f'virtualmachine.kubevirt.io "{name}" not found')
        vmi, strategy = api.get("VirtualMachineInstance", name, namespace), strategy_of(vm)
        running = vmi is not None and not has_ended(vmi)
        if running == (verb == "start") and (verb, strategy) != ("stop", "Always"):
            raise ApiError(409, "VM is already running" if running else "VM is not running")
        if verb == "start" and strategy in ("Always", "Once"):
            raise ApiError(409, f"{strategy} does not support manual start requests")
        if verb == "stop" and self.cluster.faults.stop_conflicts and next(self._conflicts):
            raise ApiError(409, "jsonpatch test operation does not apply")
        options = json.loads(b"".join(request.body) or "{}")
        if verb == "stop" and running and "gracePeriod" in options:
            grace = {"spec": {"terminationGracePeriodSeconds": options["gracePeriod"]}}
            api.patch("VirtualMachineInstance", name, namespace, grace)
        if verb != "restart" and strategy in ("Always", "Once", "Halted"):
            # The spec is rewritten, so applying the manifest again undoes this.
            wanted = {"runStrategy": "Always" if verb == "start" else "Halted", "running": None}
            api.patch("VirtualMachine", name, namespace, {"spec": wanted})
        else:
            requests = [{"action": "Stop", "uid": uid_of(vmi)}] if running else []
            requests += [] if verb == "stop" else [START]
            patch = {"status": {"stateChangeRequests": requests}}
            api.patch("VirtualMachine", name, namespace, patch, "status")
        request.answer(202)

    def _guest_os_info(self, request: web.Request, namespace: str, name: str) -> None:
        if not (vmi := self.cluster.api.get("VirtualMachineInstance", name, namespace)):
            raise ApiError(404, f'virtualmachineinstance.kubevirt.io "{name}" not found')
        if not holds(vmi, "AgentConnected"):
            raise ApiError(409, "VMI does not have guest agent connected")
        clock = dig(vmi, "spec.domain.clock", {})
        zone = "UTC" if "utc" in clock else clock.get("timezone", "UTC")  # utc silently wins
        local = datetime.datetime.now(zoneinfo.ZoneInfo(zone))
        offset = int((local.utcoffset() or datetime.timedelta()).total_seconds())
        timezone = self.cluster.faults.guest_timezone or f"{local.tzname()}, {offset}"
        request.answer(200, {"hostname": name, "os": {"name": "stand-in"}, "timezone": timezone})
