"""The outer keys of a YAML file such as ``data.yaml``, as nodes, with limits."""

import re
from pathlib import Path
from typing import Any

import yaml

from mmext.utils import UserError

from ..io.text import read_text

MAX_LIST_BYTES = 2**20
"""The largest YAML file or list of classes."""
MAX_ALIASES = 100
MAX_VALUES = 25_000
"""The most keys and values: enough for the most classes, each with its index."""

_CLASS_KEY = re.compile(r"""^["']?(?:names|nc)["']?[ \t\xa0]*:""", re.M)


class _LimitedLoader(yaml.BaseLoader):
    """Counts nodes and aliases, on which PyYAML has no limit."""

    values = aliases = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.values += 1
        self.aliases += self.check_event(yaml.AliasEvent)
        if self.values > MAX_VALUES or self.aliases > MAX_ALIASES:
            limits = f"past the limit of {MAX_VALUES:,} keys and values, or {MAX_ALIASES} aliases"
            raise yaml.MarkedYAMLError(problem=limits, problem_mark=self.get_mark())
        return super().compose_node(parent, index)


def read_yaml(path: Path) -> yaml.Node | None:
    """Return a file's root node. Values stay text, so a class ``no`` or ``007`` keeps its name.

    Nothing is built from tags, and an alias is a reference that is never expanded.

    Raises:
        UserError: The file is broken or past a limit.
    """
    # YAML forbids tabs as indentation, but editors put them there, and web pages no-break spaces.
    text = read_text(path, MAX_LIST_BYTES).expandtabs(2).replace("\N{NO-BREAK SPACE}", " ")
    try:
        return yaml.compose(text, _LimitedLoader)
    except RecursionError:
        raise UserError(f"{path}: nested too deeply. Check that it is the right file.") from None
    # PyYAML raises one of the last two for an escape that is beyond Unicode.
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        line = mark.line if mark else text.count("\n", 0, getattr(error, "position", 0))
        cause = getattr(error, "problem", None) or "a character that it does not allow"
        raise UserError(f"{path}, line {line + 1}: broken YAML ({cause}). Correct it.") from None


def keys_of(node: yaml.Node | None, path: Path) -> dict[str, yaml.Node]:
    """Return a mapping's values by key; a node of another kind has none.

    Raises:
        UserError: A key is there twice.
    """
    values: dict[str, yaml.Node] = {}
    for key, value in node.value if isinstance(node, yaml.MappingNode) else []:
        if isinstance(key, yaml.ScalarNode):
            if key.value in values:
                raise UserError(
                    f"{path}, line {key.start_mark.line + 1}: the key {key.value[:80]!r} is there "
                    "twice. Keep one."
                )
            values[key.value] = value
    return values


def describes_data(path: Path) -> bool:
    """Tell a data set's YAML file from others in its folder, without parsing those."""
    if path.suffix.lower() not in (".yaml", ".yml") or not path.is_file():
        return False
    if path.stem.lower() in ("data", "dataset", "classes", "names"):
        return True
    try:
        return bool(_CLASS_KEY.search(read_text(path, MAX_LIST_BYTES)))
    except UserError:
        return False
