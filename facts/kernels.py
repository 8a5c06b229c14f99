"""GRUB's whole menu, and what its folder is stored on."""

from collections.abc import Iterable

from pyinfra.api.facts import FactBase

from pyinfra_kubevirt.facts._script import sections
from pyinfra_kubevirt.host import paths
from pyinfra_kubevirt.host.kernels import ENVIRONMENT, Menu


class GrubMenu(FactBase[Menu]):
    default = Menu
    # The menu may hold the hash of GRUB's password.
    secret = True

    def command(self) -> str:
        return f"""{{
echo '# config'; grep -av '^#' {paths.GRUB_CONFIG}
echo '# environment'; grep -a = {ENVIRONMENT}
place={ENVIRONMENT}; [ -e $place ] || place=${{place%/*}}
echo '# filesystem'; grub-probe --target=fs $place
echo '# layers'; grub-probe --target=abstraction $place
}} 2>/dev/null | tr -c '\\t\\n -~' '?'"""

    def process(self, output: Iterable[str]) -> Menu:
        seen = sections(output)
        return Menu(
            config="".join(f"{line}\n" for line in seen["config"]),
            environment="\n".join(seen["environment"]),
            filesystem="".join(seen["filesystem"]).strip(),
            layers=tuple(dict.fromkeys(" ".join(seen["layers"]).split())),
        )
