"""Checking a head's anchor strides against the feature maps that it is given."""

import copy
import math
from collections.abc import Mapping
from typing import Any

from mmengine.dataset import pseudo_collate
from torch import Tensor

from mmext.engine.eval_context import inference


def diagnose_strides(model: Any, item: Mapping[str, Any]) -> str | None:
    """A diagnosis if a head lays its anchors or points out of step with the maps of ``item``."""
    heads = {
        name: [pair[0] for pair in strides]
        for name, module in model.named_modules()
        if (strides := getattr(getattr(module, "prior_generator", None), "strides", None))
    }
    if not heads or not hasattr(model, "extract_feat"):
        return None
    with inference(model):
        images = model.data_preprocessor(pseudo_collate([copy.deepcopy(item)]), False)["inputs"]
        maps = type(model).extract_feat(model, images)
    if not all(isinstance(level, Tensor) and level.dim() == 4 for level in maps):
        return None
    width, columns = images.size(-1), [level.size(-1) for level in maps]
    for name, strides in heads.items():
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


def _true_strides(width: int, columns: list[int]) -> list[int]:
    """Powers of two. A level that halves the one before doubles its stride, however it rounds."""
    strides: list[int] = []
    for level, cells in enumerate(columns):
        halved = level and cells == math.ceil(columns[level - 1] / 2)
        strides.append(2 * strides[-1] if halved else 2 ** round(math.log2(width / cells)))
    return strides
