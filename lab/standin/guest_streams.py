"""virt-api's console, vnc, screenshot and portforward subresources.

A test's own server plays a guest that has not really booted.
"""

import socket
from pathlib import Path

from lab.standin import launcher, qemu_guest, web, websockets
from lab.standin.api import ApiError, Object
from lab.standin.cluster import Cluster
from lab.standin.machine import Machine
from lab.standin.objects import dig, uid_of
from lab.standin.vms import SUBRESOURCES


def routes(cluster: Cluster, machines: dict[str, Machine]) -> web.Routes:
    def running(namespace: str, name: str) -> tuple[Object, Path]:
        """The instance, and its launcher's folder."""
        if not (vmi := cluster.api.get("VirtualMachineInstance", name, namespace)):
            raise ApiError(404, f'virtualmachineinstance.kubevirt.io "{name}" not found')
        if dig(vmi, "status.phase") != "Running":
            raise ApiError(400, "VMI is not running")
        return vmi, machines[vmi["status"]["nodeName"]].path(launcher.folder_of(uid_of(vmi)))

    def screenshot(request: web.Request, namespace: str, name: str) -> None:
        _, folder = running(namespace, name)
        try:
            qemu_guest.monitor(folder, "screendump", filename="screen.png", format="png")
        except OSError as error:
            raise ApiError(500, f"Internal error occurred: {error}") from None
        picture = (folder / "screen.png").read_bytes()
        request.send_response(200)
        request.send_header("Content-Length", str(len(picture)))
        request.end_headers()
        request.wfile.write(picture)

    def stream(request: web.Request, namespace: str, name: str, subresource: str) -> None:
        vmi, folder = running(namespace, name)
        inside = subresource.partition("/")[2]
        real = inside and qemu_guest.forwarded_port(folder, int(inside))
        if not (port := real or cluster.faults.guest_streams.get(subresource)):
            address = f"{vmi['status']['interfaces'][0]['ipAddress']}:{subresource.split('/')[-1]}"
            refused = f"dialing VM: dial tcp {address}: connect: connection refused"
            raise ApiError(500, f"Internal error occurred: {refused}")

        def still_runs() -> bool:
            if subresource.startswith("portforward"):
                websockets.send(request, b"keep alive", websockets.PING)
            now = cluster.api.get("VirtualMachineInstance", name, namespace)
            return now is not None and uid_of(now) == uid_of(vmi)

        with socket.create_connection(("127.0.0.1", port)) as guest:
            websockets.upgrade(request, "plain.kubevirt.io")
            websockets.relay(request, guest, goes_on_when_idle=still_runs)

    instance = f"/apis/{SUBRESOURCES}/namespaces/([^/]+)/virtualmachineinstances/([^/]+)"
    return {
        rf"GET {instance}/(console|vnc|portforward/\d+)": stream,
        f"GET {instance}/vnc/screenshot": screenshot,
    }
