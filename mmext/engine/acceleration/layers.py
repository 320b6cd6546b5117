"""The measures on layers, which serve any convolutional network."""

from typing import Any

import torch
from mmengine.model import BaseModel
from torch import Tensor, nn

from mmext.models import cpu_layers
from mmext.models.layers.cpu.methods import is_fast_on_this_cpu
from mmext.models.layout import narrow_layer

from .measure import Edits, Measure
from .stock import keep_mmcv_contiguous


def convert_in_place(layer: nn.Module, rule: cpu_layers.Rule, edits: Edits) -> bool:
    """Apply one of :mod:`~mmext.models.cpu_layers`' rules, and say whether it changed the layer."""
    kind, option = rule(layer) or (None, None)
    if kind is None or (option and getattr(layer, option, False)):
        return False
    if kind is not type(layer):
        edits.set(layer, "__class__", kind)
    if option:
        edits.set(layer, option, True)
    return True


def _channels_last(model: nn.Module, edits: Edits) -> int:
    # Every layer keeps its input's layout, so the weights stay as they are.
    firsts = [
        first
        for first in _backbones(model) or [model]
        if any(isinstance(layer, nn.Conv2d) for layer in first.modules())
    ]
    if firsts:
        convert = _without_gradient if narrow_layer(model) else _always
        for first in firsts:
            edits.wrap(first, "forward", convert)
        keep_mmcv_contiguous(model, edits)
    return len(firsts)


def _backbones(model: nn.Module) -> list[nn.Module]:
    """A detector's backbone, or those of the detectors in it, such as a student and a teacher."""
    if isinstance(backbone := getattr(model, "backbone", None), nn.Module):
        return [backbone]
    parts = (part for part in model.children() if isinstance(part, BaseModel))
    return [backbone for part in parts for backbone in _backbones(part)]


def _always(module: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], Tensor) and args[0].dim() == 4 and args[0].is_cpu:
        args = args[0].contiguous(memory_format=torch.channels_last), *args[1:]
    return forward(*args, **kwargs)


def _without_gradient(module: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return _always(module, forward, *args, **kwargs)


def _by_rule(name: str, rule: cpu_layers.Rule) -> Measure:
    def apply(model: nn.Module, edits: Edits) -> int:
        if not is_fast_on_this_cpu():
            return 0
        return sum(convert_in_place(layer, rule, edits) for layer in model.modules())

    return Measure(name, apply)


LAYER_MEASURES = (
    Measure("channels_last", _channels_last),
    _by_rule("winograd", cpu_layers.for_winograd),
    _by_rule("direct_kernels", cpu_layers.for_direct_kernels),
    _by_rule("fused_layers", cpu_layers.for_fusion),
)
