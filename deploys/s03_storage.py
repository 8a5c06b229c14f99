from pyinfra_kubevirt.operations import _addons
from pyinfra_kubevirt.runtime import run_as_file, stage
from pyinfra_kubevirt.settings import Settings


@stage("03 Storage")
def storage(settings: Settings) -> None:
    """Stage 03: local-path as the default StorageClass."""
    _addons.local_path(name="local-path provisions volumes")


run_as_file(__name__, storage)
