"""YAML as Kubernetes reads it. PyYAML's own rules turn PCI and MAC addresses into numbers."""

import re
from collections.abc import Iterable
from typing import Any

import yaml

try:
    from yaml import CSafeDumper as SafeDumper
    from yaml import CSafeLoader as SafeLoader
except ImportError:
    from yaml import SafeDumper, SafeLoader  # type: ignore[assignment]

_TAG = "tag:yaml.org,2002:"
_INT = re.compile(r"[-+]?(?:0|[1-9][0-9]*|0[0-7]+|0x[0-9a-fA-F]+)$")
_FLOAT = re.compile(r"[-+]?(?:[0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))(?:[eE][-+]?[0-9]+)?$")


class _Loader(SafeLoader):
    pass


class _Dumper(SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _text(dumper: Any, text: str) -> yaml.Node:
    # Quote whatever any YAML version could take for a number or a truth value.
    looks_typed = text.lower() in ("y", "n") or re.fullmatch(r"[-+.]?[0-9][\w.:+-]*", text)
    is_size = re.fullmatch(r"[0-9]+(?:[KMGT]i?|m)", text)
    style = "|" if "\n" in text else "'" if looks_typed and not is_size else None
    node: yaml.Node = dumper.represent_scalar(f"{_TAG}str", text, style=style)
    return node


_Loader.yaml_implicit_resolvers = {
    first: [
        (tag, pattern)
        for tag, pattern in resolvers
        if tag.removeprefix(_TAG) not in ("int", "float", "timestamp", "value")
    ]
    for first, resolvers in SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(f"{_TAG}int", _INT, list("-+0123456789"))
_Loader.add_implicit_resolver(f"{_TAG}float", _FLOAT, list("-+.0123456789"))
_Dumper.add_representer(str, _text)


def load_all(text: str | bytes) -> list[Any]:
    return [document for document in yaml.load_all(text, _Loader) if document is not None]


def dump_all(documents: Iterable[Any], *, sort_keys: bool = False) -> str:
    return yaml.dump_all(
        documents, Dumper=_Dumper, sort_keys=sort_keys, allow_unicode=True, width=1000
    )
