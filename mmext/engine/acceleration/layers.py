"""The measures on layers, which serve any convolutional network."""

from typing import Any

import torch
from torch import Tensor, nn

from mmext.models.layers.cpu.conv3x3 import Conv3x3, speed_up
from mmext.models.layers.cpu.winograd import is_fast_on_this_cpu
from mmext.models.layout import narrow_layer

from .measure import Edits, Measure
from .stock import keep_mmcv_contiguous


def set_conv3x3_option(conv: Any, option: str, edits: Edits) -> bool:
    """Turn on an option of :class:`Conv3x3`, and say whether the layer could take it."""
    if getattr(conv, option, False) or not isinstance(speed_up(conv), Conv3x3):
        return False
    if type(conv) is nn.Conv2d:
        edits.set(conv, "__class__", Conv3x3)
    edits.set(conv, option, True)
    return True


def _channels_last(model: nn.Module, edits: Edits) -> int:
    # Every layer keeps its input's layout, so the weights stay as they are.
    first = getattr(model, "backbone", model)
    if not any(isinstance(layer, nn.Conv2d) for layer in first.modules()):
        return 0
    edits.wrap(first, "forward", _without_gradient if narrow_layer(model) else _always)
    keep_mmcv_contiguous(model, edits)
    return 1


def _always(module: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], Tensor) and args[0].dim() == 4 and args[0].is_cpu:
        args = args[0].contiguous(memory_format=torch.channels_last), *args[1:]
    return forward(*args, **kwargs)


def _without_gradient(module: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return _always(module, forward, *args, **kwargs)


def _winograd(model: nn.Module, edits: Edits) -> int:
    if not is_fast_on_this_cpu():
        return 0
    return sum(set_conv3x3_option(layer, "winograd", edits) for layer in model.modules())


LAYER_MEASURES = (Measure("channels_last", _channels_last), Measure("winograd", _winograd))
