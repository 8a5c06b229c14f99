"""The logs and exec endpoints that the API server calls on the cluster rig's kubelet."""

import base64
import hashlib
import json
import time

from lab.standin import launcher, web
from lab.standin.api import ApiError, Object
from lab.standin.kubelet import Kubelet
from lab.standin.objects import dig, labels_of, uid_of

WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"  # RFC 6455
STDOUT, STATUS = b"\x01", b"\x03"


class KubeletApi:
    def __init__(self, kubelet: Kubelet) -> None:
        self.kubelet = kubelet
        self.routes: web.Routes = {
            "GET /containerLogs/([^/]+)/([^/]+)/([^/]+)": self._logs,
            "GET /exec/([^/]+)/([^/]+)/([^/]+)": self._exec,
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
            while request.query.get("follow") == ["true"] and uid_of(pod) in self.kubelet.pods:
                time.sleep(0.1)
                if data := log.read():
                    request.wfile.write(data)
        return None

    def _exec(self, request: web.Request, namespace: str, name: str, container: str) -> None:
        """Only `env` exists in these containers."""
        pod, _ = self._container(namespace, name, container)
        if not (running := self.kubelet.pods.get(uid_of(pod))):
            raise ApiError(400, f"container not found ({container})")
        key = hashlib.sha1((request.headers["Sec-WebSocket-Key"] + WEBSOCKET_GUID).encode())
        request.send_response(101)
        request.send_header("Upgrade", "websocket")
        request.send_header("Connection", "Upgrade")
        request.send_header("Sec-WebSocket-Accept", base64.b64encode(key.digest()).decode())
        request.send_header("Sec-WebSocket-Protocol", "v4.channel.k8s.io")
        request.end_headers()
        request.close_connection = True
        _send(request, STDOUT)  # as the real kubelet does, to say that the channels are open
        status = {"status": "Failure", "message": "executable file not found in $PATH"}
        if request.query["command"] in (["env"], ["printenv"]):
            is_main = container == pod["spec"]["containers"][0]["name"]
            env = {"HOSTNAME": name, **(running.env if is_main else {})}
            _send(request, STDOUT + "".join(f"{k}={v}\n" for k, v in env.items()).encode())
            status = {"status": "Success"}
        _send(request, STATUS + json.dumps({"metadata": {}, **status}).encode())
        request.wfile.write(b"\x88\x02\x03\xe8")  # close, code 1000


def _send(request: web.Request, data: bytes) -> None:
    length = bytes([len(data)]) if len(data) < 126 else b"\x7e" + len(data).to_bytes(2, "big")
    request.wfile.write(b"\x82" + length + data)
