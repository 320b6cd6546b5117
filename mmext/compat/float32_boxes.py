"""Keeping the box arithmetic of MMDetection's and MMRotate's models in float32, under bfloat16.

bfloat16 has 8 bits of precision, so a coordinate of 1000 is off by up to 2. NumPy, which MMRotate
decodes boxes with, and a compiled MMCV's CPU kernels do not take it at all.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from mmengine.device import get_device
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .patching import apply_patch

# What a head does with its network's outputs.
_HEAD_METHODS = (
    "loss_by_feat",
    "loss_and_target",
    "predict_by_feat",
    "filter_bboxes",
    "refine_bboxes",
)


def keep_boxes_in_float32(model: nn.Module) -> None:
    """Have the classes of a model's heads and RoI extractors step out of bfloat16 autocast."""
    for kind in {type(module) for module in model.modules()}:
        if kind.__module__.startswith(("mmext.", "torch.")):
            continue
        # An extractor casts the RoIs to the type of its maps.
        names = ("forward",) if hasattr(kind, "build_roi_layers") else _HEAD_METHODS
        methods = {name: getattr(kind, name) for name in names if _is_method(kind, name)}
        if methods:
            apply_patch("float32_boxes", kind, **{n: _in_float32(m) for n, m in methods.items()})


def _is_method(kind: type, name: str) -> bool:
    return inspect.isfunction(inspect.getattr_static(kind, name, None))


def _in_float32(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def widened(*args: Any, **kwargs: Any) -> Any:
        device = get_device()
        on = torch.is_autocast_enabled(device)
        if not on or torch.get_autocast_dtype(device) != torch.bfloat16:
            return method(*args, **kwargs)
        args, kwargs = tree_map_only(Tensor, _widen, (args, kwargs))
        with torch.autocast(device, enabled=False):
            return method(*args, **kwargs)

    return widened


def _widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor
