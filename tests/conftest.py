import pytest

from lab.rig import ApiServer, Rig


@pytest.fixture(scope="module")
def api_server():
    """A real etcd and kube-apiserver with nothing else."""
    with ApiServer() as server:
        yield server


@pytest.fixture(scope="module")
def rig():
    """A fresh cluster of one host, whose one card is on vfio-pci."""
    with Rig() as running:
        yield running


@pytest.fixture(autouse=True)
def _clear_faults(request):
    running = request.getfixturevalue("rig") if "rig" in request.fixturenames else None
    yield
    if running:
        running.faults.clear()
