"""Reading the config that a checkpoint carries as Python text, without running it."""

import ast
from collections.abc import Mapping
from typing import Any


def saved_config(checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
    """Give the config that a checkpoint was trained with, which is empty if the file has none.

    A setting that is not a literal comes back as its source text.
    """
    meta = checkpoint.get("meta")
    saved = meta.get("cfg") if isinstance(meta, Mapping) else None
    if isinstance(saved, str):
        try:
            saved = _assignments(saved)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return {}
    return saved if isinstance(saved, Mapping) else {}


def saved_model_config(checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
    """Give the ``model`` of :func:`saved_config`, or ``None`` if the file does not say."""
    model = saved_config(checkpoint).get("model")
    return model if isinstance(model, dict) else None


def _assignments(text: str) -> dict[str, Any]:
    return {
        ast.unparse(statement.targets[0]): _value(statement.value)
        for statement in ast.parse(text).body
        if isinstance(statement, ast.Assign)
    }


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=[]):
            return {item.arg: _value(item.value) for item in node.keywords}
        case ast.List() | ast.Tuple():
            return [_value(item) for item in node.elts]
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return ast.unparse(node)
