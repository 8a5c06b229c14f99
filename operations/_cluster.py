"""What every cluster operation does: fetch a bundle, converge on it, require an earlier stage."""

from copy import deepcopy
from functools import cache
from pathlib import Path

import yaml

from pyinfra_kubevirt import upstream as pins
from pyinfra_kubevirt import yamlio
from pyinfra_kubevirt.checks.cluster_parts import CDI, KUBEVIRT, STORAGE, Part
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.kube.apply import apply_in_waves
from pyinfra_kubevirt.kube.diff import Difference, differences
from pyinfra_kubevirt.kube.wait import wait_ready
from pyinfra_kubevirt.objects import Object, Ref, dig
from pyinfra_kubevirt.readiness import status_of
from pyinfra_kubevirt.runtime import Change, Session, Steps
from pyinfra_kubevirt.runtime.downloads import fetch, unverified

__all__ = [
    "CDI",
    "KUBEVIRT",
    "STORAGE",
    "compare",
    "converge",
    "described",
    "read_objects",
    "require",
    "upstream",
]

_DIFFED_WHEN_NEW = 4


def upstream(session: Session, component: str) -> list[Object]:
    """A component's manifest at the version that the settings name."""
    download = pins.manifest(session.settings, component)
    session.judge(unverified(download))
    session.progress(f"fetching {download.path}")
    return read_objects(fetch(download), download.path)


def read_objects(path: Path, name: str) -> list[Object]:
    try:
        documents = deepcopy(_parsed(path.read_bytes()))
    except yaml.YAMLError as error:
        # Only the place: the text around it may be a Secret's.
        line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
        raise _invalid(f"{name} is not YAML: see line {line}") from None
    objects = [
        item
        for document in documents
        for item in (document["items"] if dig(document, "kind") == "List" else [document])
    ]
    if not objects:
        raise _invalid(f"{name} holds no objects")
    return objects


def converge(
    session: Session, objects: list[Object], *, wait: bool = True, mends: tuple[str, ...] = ()
) -> Steps:
    """Apply the objects that differ. `mends` are the findings that their absence causes."""
    for number, obj in enumerate(objects, 1):
        if not (dig(obj, "apiVersion") and dig(obj, "kind") and dig(obj, "metadata", "name")):
            raise _invalid(f"object {number} lacks apiVersion, kind or metadata.name")
    compared = compare(session, objects)
    timeout = session.settings.wait_timeout
    if changes := [each for each in compared if each.is_change]:
        session.plan(*mends)
        yield described(changes)
        apply_in_waves(session.cluster, [each.wanted for each in changes], timeout=timeout)
    if wait and not session.previewing:
        unsettled = [
            Ref.of(each.wanted)
            for each in compared
            if each.is_change or not status_of(each.live or {}).is_ready
        ]
        wait_ready(session.cluster, unsettled, timeout=timeout)


def compare(session: Session, objects: list[Object]) -> list[Difference]:
    if session.is_planned("cluster-absent"):
        return [Difference(obj) for obj in objects]
    return differences(session.cluster, objects)


def require(session: Session, part: Part) -> Object:
    """What an earlier stage installed. If it is missing, refuses and names that stage."""
    if not session.is_planned(part.absent.code):
        for found in session.cluster.list(part.api_version, part.kind):
            if part.matches(found):
                return found
    raise Refusal(part.absent)


def described(changes: list[Difference]) -> Change:
    if len(changes) == 1:
        description = changes[0].summary
    else:
        description = f"apply {len(changes)} objects"
        description += "".join(f"\n    {each.summary}" for each in changes)
    # A new upstream bundle is thousands of pinned lines: its list says enough.
    shown = [each for each in changes if each.live or len(changes) <= _DIFFED_WHEN_NEW]
    return Change(description, "\n".join(each.unified() for each in shown))


@cache
def _parsed(content: bytes) -> list[Object]:
    return yamlio.load_all(content)


def _invalid(problem: str) -> Refusal:
    return Refusal.of("manifest-invalid", problem, "Give a YAML stream of Kubernetes objects.")
