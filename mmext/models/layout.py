"""Running a detector in channels-last layout."""

from typing import Any

import torch
from torch import nn

# In channels-last, torch 2.13's CPU backward pass of a strided 1x1 convolution writes out of
# bounds if it has fewer channels than a vector.
_LEAST_CHANNELS = 16


def feed_channels_last(model: Any) -> str | None:
    """Make the model's ``data_preprocessor`` give channels-last images.

    Every layer keeps its input's layout, so the weights and the checkpoints stay as they are. A
    model that torch cannot train safely in that layout gets it only in evaluation mode, and then
    the result is a note that says so.
    """
    narrow = narrow_layer(model)
    model.data_preprocessor.register_forward_hook(_in_evaluation if narrow else _always)
    if not narrow:
        return None
    return (
        f"channels_last applies to inference only: {narrow} has under {_LEAST_CHANNELS} channels, "
        "and torch's backward pass of such a layer corrupts memory in that layout."
    )


def narrow_layer(model: nn.Module) -> str | None:
    """The name of the first layer that torch cannot train safely in channels-last layout."""
    return next((name for name, layer in model.named_modules() if _is_unsafe(layer)), None)


def _is_unsafe(layer: nn.Module) -> bool:
    if not isinstance(layer, nn.Conv2d) or layer.kernel_size != (1, 1) or layer.stride == (1, 1):
        return False
    return layer.weight.is_cpu and min(layer.weight.shape[:2]) < _LEAST_CHANNELS


def _always(module: nn.Module, args: Any, batch: dict[str, Any]) -> dict[str, Any]:
    return {**batch, "inputs": batch["inputs"].contiguous(memory_format=torch.channels_last)}


def _in_evaluation(module: nn.Module, args: Any, batch: dict[str, Any]) -> dict[str, Any]:
    return batch if module.training else _always(module, args, batch)
