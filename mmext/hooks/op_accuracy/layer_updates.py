"""The size of each layer's gradient and update, and the layers that do not learn."""

import math
import re
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..base.journal import Journal
from ..base.optimizers import scales_loss, wrap_method
from ..base.overhead import hook_overhead

# The updates, at a rate above zero, for which a fault must last. Zero-initialised residuals and
# last layers hold the gradient back for a few.
PATIENCE = 50
# Under 16 of float16's smallest steps, even the largest element has lost most of its digits.
_LEAST_IN_FLOAT16 = 2.0**-20
_NAMED = 4
_FAULTS = {
    "cut off": (
        "layer_not_learning",
        "No gradient has reached {layers} for {updates} updates. Look for a detach(), a no_grad() "
        "or an output that no loss reads. To freeze a layer, set its requires_grad to False.",
    ),
    "zero": (
        "layer_not_learning",
        "The gradient of {layers} has been exactly zero for {updates} updates. Look for a loss "
        "weight of 0, a dead activation, a loss that has no positives, or underflow in float16.",
    ),
    "stuck": (
        "layer_not_learning",
        "The weights of {layers} have a gradient, and have not changed in {updates} updates. "
        "The steps are too small for their data type: raise the learning rate.",
    ),
    "left out": (
        "layer_not_learning",
        "No optimiser holds the weights of {layers}, so they never change. To freeze a layer, set "
        "its requires_grad to False.",
    ),
    "underflow": (
        "gradient_underflow",
        "The gradient of {layers} has been too small for its data type for {updates} updates. "
        "Raise the loss's weight or scale, or in place of float16 train in bfloat16.",
    ),
}


@dataclass
class _Layer:
    """A module's own weights in one optimiser. Only updates at a rate above zero are counted.

    Attributes:
        updates: Their number, going by the rate at each look.
        rate: The rate at the last look.
        idle_for: If it had no gradient at the last look, the updates for which it has had none.
        unseen: The largest gradient since that look, on its device, if any has reached it.
        first_weights: A copy, for as long as they have not been seen to change.
    """

    name: str
    weights: list[Tensor] = field(default_factory=list)
    groups: list[int] = field(default_factory=list)
    updates: int = 0
    rate: float = 0.0
    idle_for: int | None = None
    unseen: Tensor | None = None
    had_gradient: bool = False
    underflows_since: int | None = None
    moved: bool = False
    first_weights: list[Tensor] | None = None

    def grads(self) -> list[Tensor]:
        grads = (weight.grad for weight in self.weights if weight.grad is not None)
        return [g.coalesce().values() if g.is_sparse else g for g in grads]


class LayerUpdates:
    """Looks at the first update of one optimiser, and at every ``interval``-th from there.

    The updates between make the host wait for nothing.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        wrapper: Any,
        interval: int,
        journal: Journal,
        patches: ExitStack,
    ) -> None:
        self._wrapper, self._interval, self._journal = wrapper, interval, journal
        owners = {weight: name.rpartition(".")[0] for name, weight in model.named_parameters()}
        layers: dict[str, _Layer] = {}
        for index, group in enumerate(wrapper.optimizer.param_groups):
            for weight in group["params"]:
                if weight in owners and weight.numel() and weight.is_floating_point():
                    layer = layers.setdefault(owners[weight], _Layer(owners[weight]))
                    layer.weights.append(weight)
                    layer.groups.append(index)
        self._layers = list(layers.values())
        self._updates = 0
        self._look: list[tuple[_Layer, list[Tensor], float]] = []
        self._warned: set[tuple[str, str]] = set()
        patches.push(wrap_method(wrapper, "step", before=self._before, after=self._after))

    def _rates(self, layer: _Layer) -> list[Any]:
        groups = self._wrapper.optimizer.param_groups
        pairs = zip(layer.weights, layer.groups, strict=True)
        return [groups[index].get("lr") for weight, index in pairs if weight.requires_grad]

    def _is_trained(self, layer: _Layer) -> bool:
        # A rate that is a tensor cannot be read without a wait.
        return any(not isinstance(rate, int | float) or rate > 0 for rate in self._rates(layer))

    @torch.no_grad()
    def _before(self, *args: Any, **kwargs: Any) -> None:
        looks = self._updates % self._interval == 0
        self._updates += 1
        with hook_overhead(waits_for_gpu=looks):
            # A look may miss a gradient that only some batches give.
            for layer in self._layers:
                if layer.idle_for is not None:
                    layer.idle_for += self._is_trained(layer)
                    if grads := layer.grads():
                        seen = [] if layer.unseen is None else [layer.unseen]
                        layer.unseen = torch.stack([*_norms(grads, math.inf), *seen]).max()
            if looks:
                self._read_gradients([layer for layer in self._layers if self._rates(layer)])

    def _read_gradients(self, layers: list[_Layer]) -> None:
        """Before clipping, and before the loss scaler has taken its factor out."""
        scaled = scales_loss(self._wrapper)
        scale = self._wrapper.loss_scaler.get_scale() if scaled else 1.0
        # AmpOptimWrapper has no type of its own for float16, which is autocast's default.
        in_float16 = getattr(self._wrapper, "cast_dtype", 0) in (None, torch.float16)
        grads = [layer.grads() for layer in layers]
        self._look = []
        for layer, norm, largest in zip(
            layers, _sizes(grads, 2), _sizes(grads, math.inf), strict=True
        ):
            if self._updates > 1 and self._is_trained(layer):
                layer.updates += self._interval
            dtype = layer.weights[0].dtype
            half = in_float16 or dtype == torch.float16
            if not 0 < largest < (_LEAST_IN_FLOAT16 if half else torch.finfo(dtype).tiny):
                layer.underflows_since = None
            elif layer.underflows_since is None:
                layer.underflows_since = layer.updates
            if largest or layer.unseen:
                layer.had_gradient, layer.idle_for, layer.unseen = True, None, None
            if not largest and layer.idle_for is None:
                layer.idle_for = 0
            self._look.append((layer, [weight.clone() for weight in layer.weights], norm / scale))

    @torch.no_grad()
    def _after(self, *args: Any, **kwargs: Any) -> None:
        look, self._look = self._look, []
        if not look:
            return
        with hook_overhead(waits_for_gpu=True):
            sizes = _sizes([before for _, before, _ in look], 2)
            for layer, before, _ in look:
                first = layer.first_weights or before
                if layer.moved or not all(map(torch.equal, first, layer.weights)):
                    layer.moved, layer.first_weights = True, None
                elif layer.first_weights is None:
                    layer.first_weights = [weight.clone() for weight in before]
                torch._foreach_sub_(before, layer.weights)
            steps = _sizes([change for _, change, _ in look], 2)
            records = (
                {
                    "layer": layer.name,
                    "grad_norm": norm,
                    "weight_norm": size,
                    "update_ratio": step / size if size else None,
                }
                for (layer, _, norm), size, step in zip(look, sizes, steps, strict=True)
            )
            self._journal.write("layer_updates", records)
            self._judge([layer for layer, _, _ in look])

    def _judge(self, layers: list[_Layer]) -> None:
        learning = {_family(layer.name) for layer in layers if layer.had_gradient}
        found: defaultdict[str, dict[str, int]] = defaultdict(dict)
        for layer in layers:
            rate, earlier = sum(float(rate or 0) for rate in self._rates(layer)), layer.rate
            layer.rate = rate
            lasted = {}
            if layer.underflows_since is not None:
                lasted["underflow"] = layer.updates - layer.underflows_since
            elif layer.idle_for is None:
                # While the rate warms up, steps may be too small.
                lasted["stuck"] = layer.updates * (not layer.moved and rate <= earlier)
            elif layer.unseen is None:
                lasted["cut off"] = layer.idle_for
            elif "head" not in layer.name or _family(layer.name) not in learning:
                # Otherwise it is one level of a head, which may have had no positives.
                lasted["zero"] = layer.idle_for
            for fault, updates in lasted.items():
                if updates >= PATIENCE and (fault, layer.name) not in self._warned:
                    self._warned.add((fault, layer.name))
                    found[fault][layer.name] = updates
        for fault, names in found.items():
            _warn(self._journal, fault, list(names), min(names.values()))


def warn_of_layers_left_out(model: torch.nn.Module, wrappers: list[Any], journal: Journal) -> None:
    """Warn of trainable weights that none of the optimisers has."""
    held = {w for one in wrappers for group in one.optimizer.param_groups for w in group["params"]}
    names = {weight: name.rpartition(".")[0] for name, weight in model.named_parameters()}
    if held <= names.keys():  # Else an optimiser works on copies or shards.
        left = {name: 0 for w, name in names.items() if w.requires_grad and w not in held}
        if left:
            _warn(journal, "left out", list(left), 0)


def _warn(journal: Journal, fault: str, names: list[str], updates: int) -> None:
    """The event's ``layer`` is the last one, which is usually the nearest to the cause."""
    kind, words = _FAULTS[fault]
    layers = ", ".join(name or "the model" for name in names[-_NAMED:])
    if len(names) > _NAMED:
        layers += f" and {len(names) - _NAMED} earlier layer(s)"
    journal.event(kind, words.format(layers=layers, updates=updates), layer=names[-1], layers=names)


def _family(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _norms(tensors: list[Tensor], order: float) -> list[Tensor]:
    filled = [tensor if tensor.numel() else tensor.new_zeros(1) for tensor in tensors]
    if order == math.inf and filled[0].is_cpu:  # There that norm is many times slower.
        return [tensor.abs().max() for tensor in filled]
    return list(torch._foreach_norm(filled, order))


def _sizes(layers: list[list[Tensor]], order: float) -> list[float]:
    """The norm of each list of tensors, read in one wait."""
    tensors = [tensor for layer in layers for tensor in layer]
    norms = _norms(tensors, order) if tensors else []
    values = iter(torch.stack([n.to(norms[0].device) for n in norms]).tolist() if norms else ())
    each = ([next(values) for _ in layer] for layer in layers)
    return [math.hypot(*own) if order == 2 else max(own, default=0.0) for own in each]
