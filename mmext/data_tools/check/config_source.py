"""Values as the source of a config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mmext.engine.config_text import string_literal

_WIDTH = 100


@dataclass(frozen=True)
class Code:
    """Source that is written as it is, such as a variable's name."""

    text: str


def assignment(name: str, value: Any) -> str:
    """The lines that set a variable. MMEngine finds no ``{{ }}`` to fill in."""
    return f"{name} = {_source(value, 0, len(name) + 3)}\n"


def _source(value: Any, indent: int, column: int) -> str:
    """A value that starts at ``column``: on one line if that fits, or else an item a line."""
    if isinstance(value, Code):
        return value.text
    if isinstance(value, Mapping):
        (start, end), items = ("dict(", ")"), [(f"{key}=", item) for key, item in value.items()]
    elif isinstance(value, list | tuple):
        (start, end), items = "[]" if isinstance(value, list) else "()", [("", x) for x in value]
    else:
        return string_literal(value) if isinstance(value, str) else repr(value)
    inner = indent + 4
    parts = [key + _source(item, inner, inner + len(key)) for key, item in items]
    line = start + ", ".join(parts) + ("," if start == "(" and len(parts) == 1 else "") + end
    if "\n" not in line and column + len(line) < _WIDTH:
        return line
    return f"{start}\n" + "".join(f"{' ' * inner}{part},\n" for part in parts) + " " * indent + end
