"""Manifest files as objects."""

import json
from contextlib import suppress
from pathlib import Path

import yaml

from pyinfra_kubevirt import yamlio
from pyinfra_kubevirt.findings import Refusal
from pyinfra_kubevirt.objects import Object, dig
from pyinfra_kubevirt.runtime.downloads import fetch
from pyinfra_kubevirt.upstream import Download


def bundle(download: Download) -> list[Object]:
    """An upstream file. A pinned one is kept as JSON too, which loads thirty times faster."""
    if download.sha256 is None:
        return objects_in(download)
    path = fetch(download)
    parsed = path.with_suffix(".json")
    with suppress(OSError, ValueError):
        return list(json.loads(parsed.read_bytes()))
    objects = read_objects(path, download.path)
    with suppress(OSError):
        # Half a file is not JSON, so a run that is killed here leaves nothing that is believed.
        parsed.write_text(json.dumps(objects))
    return objects


def objects_in(download: Download) -> list[Object]:
    return read_objects(fetch(download, _unless_manifest), download.path)


def _unless_manifest(path: Path) -> str:
    with suppress(Refusal):
        if all(dig(each, "kind") for each in read_objects(path, "")):
            return ""
    return "is not a stream of Kubernetes objects"


def read_objects(path: Path, name: str) -> list[Object]:
    try:
        documents = yamlio.load_all(path.read_bytes())
    except yaml.YAMLError as error:
        # Only the place: the text around it may be a Secret's.
        line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
        raise invalid(f"{name} is not YAML: see line {line}") from None
    objects = [
        item
        for document in documents
        for item in (document["items"] if dig(document, "kind") == "List" else [document])
    ]
    if not objects:
        raise invalid(f"{name} holds no objects")
    return objects


def invalid(problem: str) -> Refusal:
    return Refusal.of("manifest-invalid", problem, "Give a YAML stream of Kubernetes objects.")
