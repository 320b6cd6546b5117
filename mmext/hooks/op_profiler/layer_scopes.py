"""Finding the methods by which a step enters each layer, and what a call of a layer must do."""

import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from mmext.ops.spec import Cost, nbytes

from ..base.compiled import compiled_entries

# The ways to run a layer itself. A convolution with a folded batch norm is entered by the last.
CALLS = ("_compiled_call_impl", "_call_impl", "forward", "_conv_forward")
# MMDetection's and MMEngine's names for work that is no module.
_WORK = {
    "loss_by_feat": "<loss>",
    "loss_and_target": "<loss>",
    "parse_losses": "<loss>",
    "get_targets": "<assignment>",
    "get_dn_targets": "<assignment>",
    "predict_by_feat": "<postprocess>",
    "add_pred_to_datasample": "<postprocess>",
}
_CONVOLUTION = nn.modules.conv._ConvNd


class Scope(NamedTuple):
    """A row of the profile: a module, or some work of the module ``owner``."""

    layer: str
    type: str = ""
    owner: str | None = None

    def work(self, name: str) -> "Scope":
        return Scope(f"{self.layer}.{name}".lstrip("."), owner=self.layer)


def entries(model: nn.Module) -> Iterator[tuple[Any, dict[str, Scope]]]:
    """Each object of a model that is to be watched, with the scope of each of its methods."""
    compiled: tuple[str, ...] = ()
    for name, module in model.named_modules():
        if name.startswith(compiled):
            continue
        scope = Scope(name, type(module).__name__)
        # A whole step that is compiled does not come here, and this one may be of another phase.
        if calls := [call for call in compiled_entries(module) if not call.endswith("_step")]:
            compiled += (f"{name}." if name else "",)
            yield module, dict.fromkeys(calls, scope if name else scope.work("<compiled>"))
            continue
        methods = {m: scope.work(work) for m, work in _WORK.items() if hasattr(module, m)}
        if name:
            kind: Any = type(module)
            methods = {**dict.fromkeys(_methods_of(kind), scope), **methods}
        yield module, methods
        for attribute, value in vars(module).items():
            if attribute.endswith(("assigner", "sampler")):
                for helper in value if isinstance(value, list | tuple) else [value]:
                    yield helper, dict.fromkeys(_assigning(helper), scope.work("<assignment>"))


def call_costs(module: nn.Module, args: Any, result: Any) -> tuple[Cost, Cost] | None:
    """What a call must do forward and backward. ``None`` for a module that leaves it to others."""
    inputs, outputs = list(tensors_in(args)), list(tensors_in(result))
    attention = isinstance(module, nn.MultiheadAttention)
    if not inputs or not outputs or (module._modules and not attention):
        return None
    if isinstance(module, nn.Identity) or (outputs[0] is inputs[0] and _is_idle(module)):
        return None
    weights = list(module.parameters())
    flops, products = 0, 2
    if isinstance(module, _CONVOLUTION | nn.Linear) and weights and len(module.weight):
        del inputs[1:]  # Weights that were folded or rotated stand in for its own.
        cells = inputs[0] if getattr(module, "transposed", False) else outputs[0]
        flops = 2 * cells.numel() * (module.weight.numel() // len(module.weight))
        products = inputs[0].requires_grad + module.weight.requires_grad
    elif isinstance(module, nn.MultiheadAttention):
        flops = _attention_flops(module, args[0], args[1])
    read = [*inputs, *weights]
    moved = nbytes(*read, *outputs)
    gradients = nbytes(*(tensor for tensor in read if tensor.requires_grad))
    return Cost(moved, flops), Cost(moved + gradients, flops * products)


def tensors_in(value: Any, depth: int = 3) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item, depth - 1)


def _is_idle(module: nn.Module) -> bool:
    return isinstance(module, nn.Dropout) and not (module.training and module.p)


def _attention_flops(module: nn.MultiheadAttention, args: Any, kwargs: Mapping[str, Any]) -> int:
    given = {**dict(zip(("query", "key", "value"), args, strict=False)), **kwargs}
    query, key, value = (given.get(name) for name in ("query", "key", "value"))
    if query is None or key is None or value is None or query.is_nested:
        return 0
    keys = key.size(1 if module.batch_first and key.dim() == 3 else 0)
    projections = (2 * query.numel() + key.numel() + value.numel()) * module.embed_dim
    return 2 * (projections + 2 * query.numel() * keys)


@functools.cache
def _methods_of(kind: type) -> list[str]:
    """MMDetection calls a head by ``loss``, ``predict`` and others, so all public ones count."""
    own = [base for base in kind.__mro__ if not base.__module__.startswith(("torch.", "mmengine."))]
    names = {name for base in own for name in vars(base) if not name.startswith("_")}
    names.update(("_call_impl", "_conv_forward"))
    return [name for name in names if inspect.isfunction(inspect.getattr_static(kind, name, None))]


def _assigning(helper: Any) -> list[str]:
    if not hasattr(helper, "__dict__") or isinstance(helper, nn.Module):
        return []
    # A wrapper round `assign` alone keeps mmext's heads from `assign_batch`, and must go on so.
    alone = "assign" in vars(helper) and "assign_batch" not in vars(helper)
    names = ("assign",) if alone else ("assign", "assign_batch", "sample")
    return [name for name in names if hasattr(helper, name)]
