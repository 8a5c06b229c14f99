"""The freeze and unfreeze subresources, with the launcher's timer that thaws a forgotten guest."""

import re
import threading

from lab.standin import guest_agent, launcher, web
from lab.standin.api import ApiError, Object
from lab.standin.cluster import Cluster
from lab.standin.machine import Machine
from lab.standin.objects import dig, holds, uid_of
from lab.standin.vms import SUBRESOURCES

LOG = "agent.log"


class Freezing:
    def __init__(self, cluster: Cluster, machines: dict[str, Machine]) -> None:
        self.cluster, self.machines = cluster, machines
        self._frozen: dict[str, threading.Timer | None] = {}
        self._lock = threading.RLock()
        base = f"/apis/{SUBRESOURCES}/namespaces/([^/]+)/virtualmachineinstances/([^/]+)"
        self.routes: web.Routes = {f"PUT {base}/(freeze|unfreeze)": self._handle}

    def _handle(self, request: web.Request, namespace: str, name: str, verb: str) -> None:
        if not (vmi := self.cluster.api.get("VirtualMachineInstance", name, namespace)):
            raise ApiError(404, f'virtualmachineinstance.kubevirt.io "{name}" not found')
        if dig(vmi, "status.phase") != "Running":
            raise ApiError(409, "VM is not running")
        # virt-api passes on whatever virt-handler refuses as an internal error.
        try:
            if not holds(vmi, "AgentConnected"):
                raise guest_agent.AgentError("Guest agent is not responding")
            if verb == "unfreeze":
                self._thaw(vmi)
            elif timeout := re.fullmatch(r"(\d+)s", request.json().get("unfreezeTimeout", "")):
                self._freeze(vmi, int(timeout[1]))
            else:
                raise ApiError(500, "the freeze request has no unfreeze timeout")
        except guest_agent.AgentError as error:
            raise ApiError(500, str(error)) from None
        request.answer(200)

    def _freeze(self, vmi: Object, seconds: int) -> None:
        with self._lock:
            if uid_of(vmi) in self._frozen:
                return  # and the first freeze's timer goes on
            if problem := self.cluster.faults.freeze_error:
                raise guest_agent.AgentError(problem)
            self._tell(vmi, "guest-fsfreeze-freeze")
            timer = threading.Timer(seconds, self._thaw, [vmi]) if seconds else None
            self._frozen[uid_of(vmi)] = timer
            if timer:
                timer.daemon = True
                timer.start()

    def _thaw(self, vmi: Object) -> None:
        with self._lock:
            if uid_of(vmi) in self._frozen:
                if timer := self._frozen.pop(uid_of(vmi)):
                    timer.cancel()
                self._tell(vmi, "guest-fsfreeze-thaw")

    def _tell(self, vmi: Object, command: str) -> None:
        """Give the agent a command. The launcher's folder keeps a log of them for the tests."""
        folder = self.machines[vmi["status"]["nodeName"]].path(launcher.folder_of(uid_of(vmi)))
        if guest_agent.is_real(folder):
            guest_agent.ask(folder, command)
        with (folder / LOG).open("a") as log:
            log.write(f"{command}\n")
