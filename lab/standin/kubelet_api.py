"""The logs, exec and port endpoints that the API server calls on the cluster rig's kubelet."""

import json
import socket
import time

from lab.standin import launcher, web, websockets
from lab.standin.api import ApiError, Object
from lab.standin.kubelet import Kubelet
from lab.standin.launcher_programs import ProgramFailed, run_in_launcher
from lab.standin.objects import dig, labels_of, uid_of
from lab.standin.websockets import send

CHANNELS = "v4.channel.k8s.io"
STDOUT, STATUS = b"\x01", b"\x03"


class KubeletApi:
    def __init__(self, kubelet: Kubelet, front: tuple[str, int]) -> None:
        self.kubelet, self.front = kubelet, front
        self.routes: web.Routes = {
            "GET /containerLogs/([^/]+)/([^/]+)/([^/]+)": self._logs,
            "GET /exec/([^/]+)/([^/]+)/([^/]+)": self._exec,
            "GET /portForward/[^/]+/[^/]+": self._forward,
        }

    def _container(self, namespace: str, name: str, container: str) -> tuple[Object, Object]:
        """The pod, and the state of a container in it that has started."""
        pod = self.kubelet.cluster.api.get("Pod", name, namespace)
        found = dig(pod, "status.containerStatuses", []) + dig(
            pod, "status.initContainerStatuses", []
        )
        for status in found:
            if status["name"] == container and (
                "waiting" not in status["state"] or status["lastState"]
            ):
                return pod, status["state"]
        raise ApiError(400, f'container "{container}" in pod "{name}" is waiting to start')

    def _logs(self, request: web.Request, namespace: str, name: str, container: str) -> None:
        pod, state = self._container(namespace, name, container)
        path = f"/var/log/{uid_of(pod)}.log"
        if container == "guest-console-log":
            path = f"{launcher.folder_of(labels_of(pod)[launcher.CREATED_BY])}/console"
        elif "waiting" in state:
            return request.answer(200, f"stand-in {container}: crashing, as the test asked\n")
        with self.kubelet.machines[pod["spec"]["nodeName"]].path(path).open("ab+") as log:
            log.seek(0)
            lines = log.readlines()[-int(request.query.get("tailLines", ["0"])[0]) :]
            request.send_response(200)
            request.send_header("Content-Type", "text/plain")
            request.send_header("Connection", "close")
            request.end_headers()
            request.wfile.write(b"".join(lines))
            follows = request.query.get("follow") == ["true"]
            while follows:
                time.sleep(0.1)
                # Asked before the read, so that a container's last lines are sent too.
                follows = uid_of(pod) in self.kubelet.pods
                if data := log.read():
                    request.wfile.write(data)
        return None

    def _exec(self, request: web.Request, namespace: str, name: str, container: str) -> None:
        """Only `env` exists in these containers, and a few more programs in a launcher."""
        pod, _ = self._container(namespace, name, container)
        if not (running := self.kubelet.pods.get(uid_of(pod))):
            raise ApiError(400, f"container not found ({container})")
        websockets.upgrade(request, CHANNELS)
        send(request, STDOUT)  # as the real kubelet does, to say that the channels are open
        status = {"status": "Failure", "message": "executable file not found in $PATH"}
        if request.query["command"] in (["env"], ["printenv"]):
            is_main = container == pod["spec"]["containers"][0]["name"]
            env = {"HOSTNAME": name, **(running.env if is_main else {})}
            send(request, STDOUT + "".join(f"{k}={v}\n" for k, v in env.items()).encode())
            status = {"status": "Success"}
        elif instance := labels_of(pod).get(launcher.CREATED_BY):
            folder = self.kubelet.machines[pod["spec"]["nodeName"]].path(
                launcher.folder_of(instance)
            )
            domain = f"{namespace}_{labels_of(pod)['vm.kubevirt.io/name']}"
            try:
                faults = self.kubelet.cluster.faults
                output = run_in_launcher(folder, domain, request.query["command"], faults)
                send(request, STDOUT + output.encode())
                status = {"status": "Success"}
            except ProgramFailed as error:
                status["message"] = str(error)
        send(request, STATUS + json.dumps({"metadata": {}, **status}).encode())
        request.wfile.write(b"\x88\x02\x03\xe8")  # close, code 1000

    def _forward(self, request: web.Request) -> None:
        """Whatever the pod, it is the stand-in's own server that answers."""
        websockets.upgrade(request, CHANNELS)
        port = int(request.query["port"][0]).to_bytes(2, "little")
        for channel in (b"\x00", b"\x01"):
            send(request, channel + port)
        with socket.create_connection(self.front) as server:
            websockets.relay(request, server, b"\x00")
