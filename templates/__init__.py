"""Jinja2 templates of the files that we put on a host."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from pyinfra_kubevirt.host import paths
from pyinfra_kubevirt.host.files import HEADER, File

_environment = Environment(
    loader=PackageLoader("pyinfra_kubevirt.templates", ""),
    undefined=StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)


def render(name: str, mode: int = 0o644, **values: object) -> File:
    template = _environment.get_template(f"{name}.j2")
    return File.of(template.render(header=HEADER, paths=paths, **values), mode)
