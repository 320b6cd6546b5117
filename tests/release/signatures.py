"""Comparing a signature with a released one. Both are lists of ``[name, kind, default]``."""

import inspect
import re

_BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def arguments(function):
    """Empty for what has no signature: a constant, a property or a plain exception."""
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return []
    return [
        [name, one.kind.name, None if one.default is one.empty else _text(one.default)]
        for name, one in parameters.items()
    ]


def _text(default):
    return re.sub(r" at 0x[0-9a-f]+", "", repr(default))


def breaks(released, current):
    """Why a call that fitted ``released`` could fail or mean something else now."""
    found = []
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(current)}
    for place, (name, kind, default) in enumerate(released):
        if name not in now:
            found.append(f"{name} is gone")
            continue
        new_place, new_kind, new_default = now.pop(name)
        if new_kind != kind:
            found.append(f"{name} was {kind} and is {new_kind}")
        elif kind in (*_BY_POSITION, "VAR_POSITIONAL") and new_place != place:
            found.append(f"{name} moved from place {place} to {new_place}")
        if default is not None and new_default != default:
            found.append(f"the default of {name} was {default} and is {new_default}")
    for name, (_, kind, default) in now.items():
        if default is None and not kind.startswith("VAR_"):
            found.append(f"{name} is new and has no default")
    return found
