"""Trying a run's slowest convolutions and linear layers in another layout or precision."""

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from mmext.ops.runtime.timer import Timer

from ..layer_tree import Layer

_PICKS, _REPEATS = 6, 3


class Form(NamedTuple):
    """How a layer runs: its input's layout, and autocast's type or ``None``."""

    channels_last: bool
    autocast: torch.dtype | None


def time_saved(model: nn.Module, tree: Layer, batch_size: int, now: Form, other: Form) -> float:
    """Estimate the milliseconds of a step that ``other`` would save in those layers.

    A few are picked in proportion to their time, and each is timed both ways on an input that
    gives it the run's arithmetic. No weight, gradient or shared random state is touched.
    """
    modules = dict(model.named_modules())
    layers = [one for one in tree.walk() if one.flops and _can_try(modules.get(one.name))]
    if not layers:
        return 0.0
    ends = np.cumsum([layer.ms for layer in layers])
    picks = np.searchsorted(ends, (np.arange(_PICKS) + 0.5) / _PICKS * ends[-1])
    saved = 0.0
    for index, count in Counter(picks.tolist()).items():
        module, layer = modules[layers[index].name], layers[index]
        # Taking turns shares out the machine's noise, and the first turn warms up.
        turns = [
            [_run(module, layer, batch_size, form) for form in (now, other)]
            for _ in range(_REPEATS + 1)
        ]
        before, after = np.min(turns[1:], axis=0)
        saved += count / _PICKS * (1 - after / before)
    return float(saved * ends[-1])


def _can_try(module: Any) -> bool:
    if isinstance(module, nn.Conv2d):
        return module.weight.dim() == 4 and module.weight.dtype == torch.float32
    return isinstance(module, nn.Linear) and module.weight.dtype == torch.float32


def _run(module: Any, layer: Layer, batch_size: int, form: Form) -> float:
    trained = module.weight.requires_grad
    weight = module.weight.detach().requires_grad_(trained)
    # The backward pass has twice the forward's arithmetic, and a multiply-add counts as two.
    outputs = math.ceil(layer.flops / (6 if trained else 2) / weight.numel())
    if isinstance(module, nn.Conv2d):
        side = math.ceil(math.sqrt(outputs / batch_size))
        geometry = zip(module.stride, module.dilation, weight.shape[2:], strict=True)
        sides = [max(side * stride, dilation * size) for stride, dilation, size in geometry]
        shape = [batch_size, weight.size(1) * module.groups, *sides]
    else:
        shape = [outputs, weight.size(1)]
    layout = torch.channels_last if form.channels_last and len(shape) == 4 else None
    x = torch.empty(shape, dtype=form.autocast, device=weight.device, memory_format=layout)
    x.fill_(0.5).requires_grad_(trained)
    timer = Timer(weight.device)
    timer.mark()
    with torch.autocast(weight.device.type, form.autocast, enabled=form.autocast is not None):
        y = module._conv_forward(x, weight, None) if x.dim() == 4 else x @ weight.T
    if trained:
        torch.autograd.grad(y, (x, weight), y.detach())
    timer.mark()
    return timer.ms()
