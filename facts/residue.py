"""What other Kubernetes distributions have left on the host."""

from collections.abc import Iterable

from pyinfra.api.facts import FactBase

from pyinfra_kubevirt.facts._script import Sections, script, sections


class K3sResidue(FactBase[dict[str, tuple[str, ...]]]):
    """Paths left by k3s, RKE2, k0s and MicroK8s, by distribution; empty on a clean host."""

    @staticmethod
    def default() -> dict[str, tuple[str, ...]]:
        return {}

    def command(self) -> str:
        return script("residue")

    def process(self, output: Iterable[str]) -> dict[str, tuple[str, ...]]:
        return parse_residue(sections(output))


def parse_residue(seen: Sections) -> dict[str, tuple[str, ...]]:
    return {
        distribution: paths
        for distribution in ("k3s", "rke2", "k0s", "microk8s")
        if (paths := tuple(path for path in seen["residue"] if distribution in path))
    }
