"""Kubernetes objects of any kind."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.objects import Object
from pyinfra_kubevirt.operations._cluster import converge
from pyinfra_kubevirt.runtime import Session, Steps, step
from pyinfra_kubevirt.runtime.bundles import objects_in
from pyinfra_kubevirt.runtime.downloads import unverified
from pyinfra_kubevirt.settings.values import Sha256
from pyinfra_kubevirt.upstream import Download

__all__ = ["apply"]


@step
def apply(
    session: Session,
    objects: Sequence[Object] = (),
    *,
    src: str | Path | None = None,
    sha256: str | None = None,
    wait: bool = True,
) -> Steps:
    """Apply objects on the server, in dependency order, writing only those that differ.

    + objects: a list of Kubernetes objects as dicts
    + src: a YAML file on the controller, or its URL
    + sha256: the digest that `src` must have
    + wait: until every object is ready
    """
    if not isinstance(objects, list | tuple) or not (objects or src):
        raise Refusal.of(
            "manifest-invalid", "there is nothing to apply", "Give `objects` as a list, or `src`."
        )
    wanted = list(objects)
    if src is not None:
        download = Download(Path(src).name, str(src), sha256 and _digest(sha256), session.settings)
        if "://" in str(src):
            session.judge(unverified(download, "Pass its sha256."))
        wanted += objects_in(download)
    yield from converge(session, wanted, wait=wait)


def _digest(given: str) -> str:
    try:
        return str(TypeAdapter(Sha256).validate_python(given))
    except ValidationError:
        raise Refusal.of(
            "manifest-invalid", f"{given!r} is not a sha256", "Give 64 hex digits."
        ) from None
