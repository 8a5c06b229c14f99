"""Take a bare host to KubeVirt guests with a passed-through GPU, and prove that it arrived."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pyinfra_kubevirt.settings import Settings

__all__ = ["Settings"]

if not os.path.isdir(os.path.join(os.path.dirname(__file__), "deploys")):
    raise ImportError(
        "pyinfra_kubevirt comes from a clone without symbolic links, so its deploys, operations, "
        "facts and templates are missing. Clone again with `git clone -c core.symlinks=true` "
        "(on Windows, use WSL), or install a wheel."
    )


def __getattr__(name: str) -> object:
    # Loaded on demand: judging a pasted listing should not pay for pydantic.
    if name == "Settings":
        from pyinfra_kubevirt.settings import Settings

        return Settings
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
