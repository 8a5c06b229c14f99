import pytest

from lab.rig import ApiServer, Rig

# These start first, so that no long file runs alone at the end. The unit tests fill the last gaps.
LONGEST_FILES = ("backups", "guest_stages", "workers", "providers", "gpu_stages", "snapshots")


def pytest_collection_modifyitems(items):
    def turn(item):
        is_long = item.path.stem.removeprefix("test_") in LONGEST_FILES
        return "unit" in item.path.parts, not is_long

    items.sort(key=turn)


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
