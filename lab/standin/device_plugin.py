"""Offer cards to a real kubelet through its device-plugin API (v1beta1), as virt-handler does.

The messages hold only strings and other messages, so they are encoded here without a compiler.
"""

import logging
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from lab.standin.machine import device_node, resource_variable

SOCKETS = Path("/var/lib/kubelet/device-plugins")
log = logging.getLogger(__name__)


class DevicePlugin:
    """One resource. `devices` maps each IOMMU group's number to its card's address."""

    def __init__(self, resource_name: str, devices: dict[str, str]) -> None:
        self.resource_name = resource_name
        self.devices = devices
        self._socket = SOCKETS / f"kubevirt-{resource_name.replace('/', '-')}.sock"
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._serve_until_stopped, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _serve_until_stopped(self) -> None:
        while not self._stopping.is_set():
            server = grpc.server(ThreadPoolExecutor(max_workers=4), handlers=[self._methods()])
            try:
                server.add_insecure_port(f"unix:{self._socket}")
                server.start()
                self._register()
                # A restarting kubelet deletes every plugin's socket, to make it register again.
                while self._socket.exists() and not self._stopping.wait(2):
                    pass
            except (grpc.RpcError, RuntimeError) as error:
                log.warning("%s is not registered with the kubelet: %s", self.resource_name, error)
                self._stopping.wait(5)
            finally:
                server.stop(grace=None).wait()

    def _register(self) -> None:
        request = field(1, "v1beta1") + field(2, self._socket.name) + field(3, self.resource_name)
        with grpc.insecure_channel(f"unix:{SOCKETS / 'kubelet.sock'}") as channel:
            channel.unary_unary("/v1beta1.Registration/Register")(request, timeout=60)

    def _methods(self) -> grpc.GenericRpcHandler:
        return grpc.method_handlers_generic_handler(
            "v1beta1.DevicePlugin",
            {
                "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
                "ListAndWatch": grpc.unary_stream_rpc_method_handler(self._list_and_watch),
                "Allocate": grpc.unary_unary_rpc_method_handler(self._allocate),
            },
        )

    def _list_and_watch(self, _: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        ended = threading.Event()
        context.add_callback(ended.set)
        yield b"".join(
            field(1, field(1, group) + field(2, "Healthy") + _topology(address))
            for group, address in self.devices.items()
        )
        ended.wait()

    def _allocate(self, request: bytes, _: grpc.ServicerContext) -> bytes:
        variable = resource_variable(self.resource_name, next(iter(self.devices)))
        response = b""
        for container in values(request):
            groups = [group.decode() for group in values(container)]
            addresses = ",".join(self.devices[group] for group in groups)
            grant = field(1, field(1, variable) + field(2, addresses))
            for node in map(device_node, ["vfio", *groups]):
                grant += field(3, field(1, node) + field(2, node) + field(3, "mrw"))
            response += field(1, grant)
        return response


def _topology(address: str) -> bytes:
    """A card's NUMA node, which is the only number in these messages."""
    file = Path(f"/sys/bus/pci/devices/{address}/numa_node")
    node = int(file.read_text()) if file.exists() else -1
    return field(3, field(1, bytes([1 << 3, node]))) if node >= 0 else b""


def field(number: int, value: str | bytes) -> bytes:
    """One length-delimited protobuf field."""
    content = value.encode() if isinstance(value, str) else value
    encoded, length = bytearray([number << 3 | 2]), len(content)
    while length >= 0x80:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*encoded, length]) + content


def values(message: bytes) -> Iterator[bytes]:
    """The entries of a message whose only field is repeated and length-delimited."""
    position = 0
    while position < len(message):
        length = shift = 0
        while True:
            position += 1
            length |= (message[position] & 0x7F) << shift
            shift += 7
            if message[position] < 0x80:
                break
        position += 1 + length
        yield message[position - length : position]
