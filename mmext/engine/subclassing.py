"""Giving a user's subclass of an MMEngine or torch class the behaviour of mmext's subclass."""

from typing import Any

from mmengine.registry import Registry


def combine_subclasses(theirs: type, ours: type) -> Any:
    """Return a class that inherits from two subclasses of one base.

    The methods of ``theirs`` come first, and their ``super()`` calls reach those of ``ours``.
    """
    if issubclass(theirs, ours):
        return theirs
    if issubclass(ours, theirs):
        return ours
    return type(theirs.__name__, (theirs, ours), {"__module__": theirs.__module__})


def resolve_type(registry: Registry, kind: Any, scope: str | None = None) -> type:
    """Return the class that a config's ``type`` names in ``scope``, or else ``object``."""
    if isinstance(kind, str):
        with registry.switch_scope_and_registry(scope) as scoped:
            kind = scoped.get(kind)
    return kind if isinstance(kind, type) else object
