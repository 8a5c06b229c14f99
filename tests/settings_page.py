"""Rewrites the tables of docs/settings.md from the model. `make docs` runs it."""

from pathlib import Path

from pyinfra_kubevirt import Settings

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"
MARK = "<!-- The tables below are written by `make docs`. -->"


def shown(default):
    if default in (None, (), {}):
        return ""
    return f"`{list(default) if isinstance(default, tuple) else default}`"


def rendered():
    lines = [PAGE.read_text().partition(MARK)[0] + MARK]
    listed = set()
    for section in reversed(Settings.__mro__[1:]):
        fields = getattr(section, "__pydantic_fields__", {})
        if own := [name for name in fields if name not in listed]:
            lines += ["", f"## {section.__doc__.splitlines()[0].rstrip('.')}", ""]
            lines += ["| Key | Default | Meaning |", "|---|---|---|"]
            lines += [
                f"| `{k}` | {shown(fields[k].default)} | {fields[k].description} |" for k in own
            ]
            listed.update(own)
    assert listed == set(Settings.model_fields)
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(rendered())
