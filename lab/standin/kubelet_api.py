"""The logs, exec and port endpoints that the API server calls on the cluster rig's kubelet."""

import base64
import hashlib
import json
import socket
import time
from select import select

from lab.standin import launcher, web
from lab.standin.api import ApiError, Object
from lab.standin.kubelet import Kubelet
from lab.standin.objects import dig, labels_of, uid_of

WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"  # RFC 6455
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
        _upgrade(request)
        _send(request, STDOUT)  # as the real kubelet does, to say that the channels are open
        status = {"status": "Failure", "message": "executable file not found in $PATH"}
        if request.query["command"] in (["env"], ["printenv"]):
            is_main = container == pod["spec"]["containers"][0]["name"]
            env = {"HOSTNAME": name, **(running.env if is_main else {})}
            _send(request, STDOUT + "".join(f"{k}={v}\n" for k, v in env.items()).encode())
            status = {"status": "Success"}
        _send(request, STATUS + json.dumps({"metadata": {}, **status}).encode())
        request.wfile.write(b"\x88\x02\x03\xe8")  # close, code 1000

    def _forward(self, request: web.Request) -> None:
        """Whatever the pod, it is the stand-in's own server that answers."""
        _upgrade(request)
        port = int(request.query["port"][0]).to_bytes(2, "little")
        for channel in (b"\x00", b"\x01"):
            _send(request, channel + port)
        client = request.connection
        with socket.create_connection(self.front) as server:
            # One thread, since a TLS socket cannot be shared.
            while ready := [client] * client.pending() or select([client, server], [], [], 60)[0]:
                if server in ready:
                    if not (data := server.recv(2**15)):
                        return
                    _send(request, b"\x00" + data)
                elif frame := _receive(client):
                    server.sendall(frame[1:])
                else:
                    return


def _upgrade(request: web.Request) -> None:
    key = hashlib.sha1((request.headers["Sec-WebSocket-Key"] + WEBSOCKET_GUID).encode())
    request.send_response(101)
    request.send_header("Upgrade", "websocket")
    request.send_header("Connection", "Upgrade")
    request.send_header("Sec-WebSocket-Accept", base64.b64encode(key.digest()).decode())
    request.send_header("Sec-WebSocket-Protocol", "v4.channel.k8s.io")
    request.end_headers()
    request.close_connection = True


def _receive(client: socket.socket) -> bytes:
    def read(size: int) -> bytes:
        data = b""
        while len(data) < size and (more := client.recv(size - len(data))):
            data += more
        return data

    if len(head := read(2)) < 2 or head[0] & 15 == 8:
        return b""
    size = head[1] & 127
    size = int.from_bytes(read(2 if size == 126 else 8)) if size >= 126 else size
    mask, data = read(4), read(size)
    return (int.from_bytes(data) ^ int.from_bytes((mask * size)[:size])).to_bytes(size)


def _send(request: web.Request, data: bytes) -> None:
    length = bytes([len(data)]) if len(data) < 126 else b"\x7e" + len(data).to_bytes(2, "big")
    request.wfile.write(b"\x82" + length + data)
