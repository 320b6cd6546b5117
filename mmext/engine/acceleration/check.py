"""Running one call of a model twice, to see whether a change to it is more than rounding.

A detector takes discrete decisions: which proposals are best, which anchors are positive, which are
sampled. The last bit of a score can tip one, and all that follows then differs. So the second run
is compared stage by stage, and each stage goes on from the first run's values. A stage is a module
that the model's own code calls, such as the backbone, the neck or a head, or else an assigner.
"""

import copy
import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from mmengine.structures import BaseDataElement
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only, tree_unflatten

from mmext.compat.torch_versions import force_eager
from mmext.ops.runtime.observers import unobserved

from ..eval_context import random_state_kept, tensors_replaced
from .assignment import differ_by_ties, fusable_assigners
from .measure import Edits

# Shares of the norm of a tensor. Rounding also tips a few ReLUs, which shows in gradients alone.
VALUE_TOLERANCE = 1e-3
GRADIENT_TOLERANCE = 5e-2
# A gradient that is 0 but for rounding, as of a bias before a norm, is held to this share of all.
_GRADIENT_FLOOR = 1e-3


@dataclass
class Outcome:
    """What one run gave: each stage's outputs call by call, the results, and the gradients."""

    stages: dict[str, list[list[Any]]] = field(default_factory=lambda: defaultdict(list))
    assignments: list[Any] = field(default_factory=list)
    results: dict[str, Tensor] = field(default_factory=dict)
    gradients: dict[str, Tensor] = field(default_factory=dict)


def record(model: nn.Module, method: str, args: Any, kwargs: Any) -> Outcome:
    """Call a method of the untouched model, and leave no trace of that."""
    outcome = Outcome()

    def keep(name: str, module: nn.Module, values: list[Any]) -> list[Any]:
        kept = [value.detach().clone() if _is_map(value) else None for value in values]
        outcome.stages[name].append(kept)
        return values

    def keep_matches(assigner: Any, assign: Any, *args: Any, **kwargs: Any) -> Any:
        result = assign(*args, **kwargs)
        outcome.assignments.append(_detached(result))  # A sampler adds to it.
        return result

    outcome.results, outcome.gradients = _run(model, method, args, kwargs, keep, keep_matches)
    return outcome


def compare(model: nn.Module, method: str, args: Any, kwargs: Any, expected: Outcome) -> str | None:
    """Call the method again, and describe the first thing that differs from what was recorded."""
    # A run goes on past a difference, since other ranks wait for its part in their sums.
    differences: list[str | None] = []
    calls = {name: deque(outputs) for name, outputs in expected.stages.items()}

    def follow(name: str, module: nn.Module, values: list[Any]) -> list[Any]:
        earlier = calls[name].popleft() if calls.get(name) else []
        if len(earlier) != len(values):
            return values
        for index, (theirs, ours) in enumerate(zip(earlier, values, strict=True)):
            if _is_map(theirs) and _is_map(ours) and theirs.shape == ours.shape:
                # A single layer may have taken over the next one's work.
                if not module._modules and not _gap(theirs, ours) <= VALUE_TOLERANCE:
                    continue
                label = f"the output of {name}"
                differences.append(_difference({label: theirs}, {label: ours}))
                values[index] = _Substitute.apply(ours, theirs)
        return values

    assignments = deque(expected.assignments)

    def follow_matches(
        assigner: Any, assign: Any, pred_instances: Any, gt_instances: Any, *args: Any, **rest: Any
    ) -> Any:
        theirs = _detached(assignments.popleft())
        ours = assign(pred_instances, gt_instances, *args, **rest)
        if not differ_by_ties(assigner, gt_instances.bboxes, pred_instances.priors, theirs, ours):
            differences.append("anchors are assigned to other objects")
        return theirs

    results, gradients = _run(model, method, args, kwargs, follow, follow_matches)
    differences.append(_difference(expected.results, results))
    norms = [_norm(gradient) for gradient in expected.gradients.values()]
    floor = _GRADIENT_FLOOR * max(norms, default=0.0)
    differences.append(_difference(expected.gradients, gradients, GRADIENT_TOLERANCE, floor))
    return next(filter(None, differences), None)


def _run(
    model: nn.Module,
    method: str,
    args: Any,
    kwargs: Any,
    on_stage: Callable[..., list[Any]],
    on_assign: Callable[..., Any],
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    args, kwargs = _copied((args, kwargs))
    with ExitStack() as stack:
        for context in (force_eager(), unobserved(), without_trace(model)):
            stack.enter_context(context)
        # In bfloat16, rounding would hide a real difference.
        for device in {weight.device.type for weight in model.parameters()}:
            stack.enter_context(torch.autocast(device, enabled=False))
        for module in model.modules():
            # It draws its mask in the order of memory, which another layout changes.
            module.training &= not isinstance(module, nn.Dropout)
        edits = Edits()
        stack.callback(edits.undo)
        for assigner in fusable_assigners(model):
            edits.wrap(assigner, "assign", on_assign)
        with _watching_stages(model, on_stage):
            results = dict(_tensors(getattr(model, method)(*args, **kwargs), "result"))
        if model.training and (ends := [end for end in results.values() if end.requires_grad]):
            torch.autograd.backward(ends, [_direction(end) for end in ends])
        gradients = {
            f"the gradient of {name}": weight.grad
            for name, weight in model.named_parameters()
            if weight.grad is not None
        }
    return {name: result.detach() for name, result in results.items()}, gradients


def _copied(arguments: Any) -> Any:
    """Copy a call's arguments, since a model writes into its samples."""

    def twin(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.detach().requires_grad_(value.requires_grad).clone()
        return copy.deepcopy(value)

    return tree_map(twin, arguments)


def _detached(result: Any) -> Any:
    """Copy an ``AssignResult``. RepPoints' IoUs have a gradient, which ``deepcopy`` refuses."""
    twin = copy.copy(result)
    vars(twin).update(tree_map_only(Tensor, lambda value: value.detach().clone(), vars(result)))
    return twin


def _direction(end: Tensor) -> Tensor:
    """The weights of a result's elements. With equal ones, a norm layer would pass back nothing."""
    weights = torch.rand(end.shape, generator=torch.Generator().manual_seed(0))
    return (weights + 0.5).to(end)


@contextmanager
def without_trace(model: nn.Module) -> Iterator[None]:
    """Put the model's attributes and the random generators back after the block.

    Meanwhile it has copies of its parameters and buffers. No gradient reaches the real ones, so
    DDP and an accumulating optimiser notice nothing.
    """
    weights = list(model.parameters())
    twins: dict[Tensor, Tensor] = {buffer: buffer.clone() for buffer in model.buffers()}
    twins |= {p: nn.Parameter(p.detach().clone(), p.requires_grad) for p in weights}
    with tensors_replaced(model, twins), random_state_kept(), ExitStack() as undo:
        for weight in weights:  # A model may hold its weights elsewhere too.
            if weight.requires_grad and not weight.is_inference():
                undo.callback(weight.requires_grad_(False).requires_grad_, True)
        yield


@contextmanager
def _watching_stages(model: nn.Module, on_stage: Callable[..., list[Any]]) -> Iterator[None]:
    """Pass each stage's outputs through ``on_stage``. Hooks would stop layers from being fused."""
    inside = False

    def call(name: str, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        nonlocal inside
        if inside:
            return module._call_impl(*args, **kwargs)
        inside = True
        try:
            values, structure = tree_flatten(module._call_impl(*args, **kwargs))
        finally:
            inside = False
        return tree_unflatten(on_stage(name, module, values), structure)

    # This is where Module.compile() puts its own call. without_trace takes it away again.
    for name, module in list(model.named_modules())[1:]:
        vars(module)["_compiled_call_impl"] = functools.partial(call, name, module)
    try:
        yield
    finally:
        inside = True  # With activation checkpoints, the backward pass calls modules too.


class _Substitute(torch.autograd.Function):
    """Gives the second tensor's values in the first one's layout, and the first its gradient."""

    @staticmethod
    def forward(ctx: Any, ours: Tensor, theirs: Tensor) -> Tensor:
        return torch.empty_like(ours).copy_(theirs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _is_map(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dim() > 1


def _tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """Name the tensors in losses, samples or boxes."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping | BaseDataElement):
        for key, item in value.items():
            yield from _tensors(item, f"{name}.{key}".removeprefix("result."))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _tensors(item, f"{name}[{index}]")
    elif isinstance(getattr(value, "tensor", None), Tensor):
        yield name, value.tensor


def _difference(
    expected: Mapping[str, Tensor],
    found: Mapping[str, Tensor],
    tolerance: float = VALUE_TOLERANCE,
    floor: float = 1e-6,
) -> str | None:
    if name := min(expected.keys() ^ found.keys(), default=None):
        return f"{name} is {'missing' if name in expected else 'new'}"
    for name, theirs in expected.items():
        ours = found[name]
        if (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
            return f"{name} has another shape or type"
        rounding = 8 * torch.finfo(ours.dtype).eps if ours.is_floating_point() else 0
        if not (gap := _gap(theirs, ours, floor)) <= max(tolerance, rounding):
            return f"{name} differs by {gap:.2g} of its size"
    return None


@torch.no_grad()
def _gap(theirs: Tensor, ours: Tensor, floor: float = 0.0) -> float:
    """The norm of the difference as a share of the first tensor's. Equal NaNs do not differ."""
    theirs, ours = theirs.to_dense().float(), ours.to_dense().float()
    same = (theirs == ours) | (theirs.isnan() & ours.isnan())
    difference = torch.where(same, 0, theirs - ours).norm().item()
    return difference / max(_norm(theirs), floor, 1e-30)


def _norm(tensor: Tensor) -> float:
    return tensor.to_dense().float().nan_to_num(0, 0, 0).norm().item()
