"""A guest's further ports and fixed address, on the real MetalLB, kube-proxy and KubeVirt."""

import pytest

from pyinfra_kubevirt import Settings
from pyinfra_kubevirt.settings.cluster import address_span
from tests.rig.expect import succeeded

pytestmark = pytest.mark.real

PORT = 47998
ANSWERING = f"""
import socket
udp = socket.socket(type=socket.SOCK_DGRAM)
udp.bind(("", {PORT}))
socket.create_server(("", {PORT})).accept()[0].sendall(b"by-tcp")
udp.sendto(b"by-udp", udp.recvfrom(9)[1])
"""


def test_the_vm_answers_by_tcp_and_udp_at_the_address_that_it_names(target):
    if not (pool := Settings.from_data(target.data).metallb_addresses):
        pytest.skip("the inventory does not set metallb_addresses")
    address, before = str(address_span(pool[0])[1]), target.guest
    target.send_image()
    succeeded(target.pyinfra("site"))
    target.in_vm(f"systemd-run python3 -c '{ANSWERING}'")
    target.wait_for("its server", lambda: f":{PORT} " in target.in_vm("ss -Hltn"))
    target.guest = before | {"expose": "auto", "address": address, "ports": [PORT, f"{PORT}/udp"]}
    try:
        assert "restart-required" not in succeeded(target.pyinfra("site"))
        by_tcp = f"timeout 20 bash -c 'head -c 6 </dev/tcp/{address}/{PORT}'"
        assert target.wait_for("an answer", lambda: target.try_sudo(by_tcp).stdout) == "by-tcp"
        by_udp = f"exec 3<>/dev/udp/{address}/{PORT}; echo >&3; head -c 6 <&3"
        assert target.sudo(f"timeout 60 bash -c '{by_udp}'") == "by-udp"
        assert target.pyinfra("site").changes == []
    finally:
        target.guest = before
        succeeded(target.pyinfra("site"))
