"""Checking heads' strides against the feature maps that they are given."""

import logging
import math
from collections.abc import Sequence

from mmengine.logging import print_log
from torch import Tensor, nn

from ..tracing import is_traced

_FINDING = "_wrong_strides"


def warn_of_wrong_strides(model: nn.Module, images: Tensor, maps: Sequence[Tensor]) -> None:
    """Log what :func:`find_wrong_strides` finds, at a model's first training step."""
    if not model.training or _FINDING in vars(model) or is_traced():
        return
    message = vars(model)[_FINDING] = find_wrong_strides(model, images, maps)
    if message:
        print_log(message, "current", logging.WARNING)


def has_warned_of_strides(model: nn.Module) -> bool:
    """Whether :func:`warn_of_wrong_strides` has logged a finding for this model."""
    return bool(vars(model).get(_FINDING))


def find_wrong_strides(model: nn.Module, images: Tensor, maps: Sequence[Tensor]) -> str | None:
    """A diagnosis if a head lays its anchors or points out of step with the maps of ``images``."""
    if not all(isinstance(level, Tensor) and level.dim() == 4 for level in maps):
        return None
    width, columns = images.size(-1), [level.size(-1) for level in maps]
    for name, strides in head_strides(model).items():
        if len(strides) != len(columns):
            continue  # The head picks or makes its own levels.
        # A map's size is rounded, and SSD's last strides are only near the truth.
        fits = [abs(n - width / s) <= max(1, n / 4) for s, n in zip(strides, columns, strict=True)]
        if not all(fits):
            return (
                f"The anchor strides do not match the feature maps: {name} has strides {strides}, "
                f"but an image {width} pixels wide gives maps {columns} cells wide, which are "
                f"strides {_true_strides(width, columns)}. Give the head those, or change the "
                "neck's start_level."
            )
    return None


def head_strides(model: nn.Module) -> dict[str, list[int]]:
    """Give the horizontal strides of each head that has a prior generator, by its path."""
    return {
        name: [pair[0] for pair in strides]
        for name, module in model.named_modules()
        if (strides := getattr(getattr(module, "prior_generator", None), "strides", None))
    }


def _true_strides(width: int, columns: list[int]) -> list[int]:
    """Powers of two. A level that halves the one before doubles its stride, however it rounds."""
    strides: list[int] = []
    for level, cells in enumerate(columns):
        halved = level and cells == math.ceil(columns[level - 1] / 2)
        strides.append(2 * strides[-1] if halved else 2 ** round(math.log2(width / cells)))
    return strides
