"""Finding what ``torch.compile`` has wrapped. A hook that reached inside would recompile it."""

import functools
from typing import Any

from torch import nn


def is_compiled(function: Any) -> bool:
    """``torch.compiler.disable`` marks its wrappers in the same way, and with one more name."""
    return hasattr(function, "_torchdynamo_orig_callable") and not getattr(
        function, "_torchdynamo_disable", False
    )


def compiled_entries(module: nn.Module) -> list[str]:
    """The methods to wrap in order to watch a module's compiled code from outside."""
    if getattr(module, "_compiled_call_impl", None) is not None:
        return ["_compiled_call_impl"]
    kind: Any = type(module)
    replaced = [n for n, value in vars(module).items() if is_compiled(value) and hasattr(kind, n)]
    names = {*_compiled_methods(kind), *replaced}
    return sorted("_call_impl" if name == "forward" else name for name in names)


def has_compiled_part(model: nn.Module) -> bool:
    return any(map(compiled_entries, model.modules()))


@functools.cache
def _compiled_methods(kind: type) -> list[str]:
    methods = {name: value for base in reversed(kind.__mro__) for name, value in vars(base).items()}
    return [name for name, value in methods.items() if is_compiled(value)]
