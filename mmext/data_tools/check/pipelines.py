"""Inspecting a pipeline's transforms: what they are, and by how much they resize an image."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mmext.engine.eval_context import random_state_kept

from .problems import exception_text

_PACKAGES = ("mmext", "mmcv", "mmdet", "mmengine", "mmrotate")
_LOADS_LABELS = ("LoadAnnotations", "LoadRotatedAnnotations")
_RESIZES = ("Resize", "RandomResize", "RandomChoiceResize", "ResizeShortestEdge")
# These scale an image by amounts that depend on its boxes, on other images or on inner steps.
_UNTRACKED = (
    *("Expand", "MinIoURandomCrop", "RandomCenterCropPad", "RandomAffine", "Albu"),
    *("Mosaic", "MixUp", "CachedMixUp", "Compose", "RandomChoice", "RandomApply", "KeyMapper"),
    "MultiBranch",
)
_RANDOM_DRAWS = 15


class TransformError(Exception):
    """A transform that resizes or crops images raised an exception."""


def has_class_name(instance: Any, *names: str) -> bool:
    """Whether ``instance`` is of a class with one of these names, in whichever package."""
    return any(base.__name__ in names for base in type(instance).__mro__)


def custom_steps(steps: Sequence[Any]) -> list[str]:
    """Name the steps or data sets that are the user's own, and so may do anything to labels."""
    return [
        getattr(step, "__name__", type(step).__name__)
        for step in steps
        if type(step).__module__.partition(".")[0] not in _PACKAGES
    ]


def untracked_steps(steps: Sequence[Any]) -> list[str]:
    """Name the steps whose effect on the scale :class:`PipelineScale` leaves out."""
    known = [type(step).__name__ for step in steps if has_class_name(step, *_UNTRACKED)]
    return list(dict.fromkeys(known + custom_steps(steps)))


def reads_local_images(steps: Sequence[Any]) -> bool:
    """Whether the pipeline opens ``img_path`` as an ordinary image file on this machine."""
    return any(
        type(step).__name__ in ("LoadImage", "LoadImageFromFile")
        and not getattr(step, "backend_args", None)
        for step in steps
    )


def split_at_annotations(steps: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]] | None:
    """Return the steps before and after the one that loads the labels, if there is one."""
    for index, step in enumerate(steps):
        if has_class_name(step, *_LOADS_LABELS):
            return steps[:index], steps[index + 1 :]
    return None


class PipelineScale:
    """The factor by which a pipeline resizes an image, measured on a blank one.

    For a random transform it is the median of several draws.
    """

    def __init__(self, steps: Sequence[Any]) -> None:
        sizing = (*_RESIZES, "RandomCrop", "RandomRotatedCrop")
        self._steps = [
            copy.deepcopy(step)
            for step in steps
            if has_class_name(step, *sizing) and not custom_steps([step])
        ]
        self._cache: dict[tuple[int, int], np.ndarray] = {}

    def factors(self, size: Sequence[float]) -> np.ndarray:
        """Return the factors ``(x, y)`` for an image of ``(width, height)``."""
        shape = (int(size[1]), int(size[0]))
        if shape not in self._cache:
            with random_state_kept():
                np.random.seed(0)
                self._cache[shape] = self._measure(shape)
        return self._cache[shape]

    def _measure(self, shape: tuple[int, ...]) -> np.ndarray:
        factors = np.ones(2)
        for step in self._steps:
            if has_class_name(step, "RandomRotatedCrop"):
                factors, shape = factors * math.prod(step.scale_range) ** 0.5, step.crop_size[::-1]
                continue
            draws = _RANDOM_DRAWS if "Random" in type(step).__name__ else 1
            outcomes = sorted(_run_on_blank(step, shape) for _ in range(draws))
            factor, shape = outcomes[draws // 2]
            factors = factors * factor
        return factors


def _run_on_blank(step: Any, shape: tuple[int, ...]) -> tuple[tuple[float, ...], tuple[int, ...]]:
    try:
        results = step({"img": np.zeros(shape, np.uint8), "img_shape": shape})
    except Exception as failure:  # MMCV checks a step's arguments only when it runs.
        raise TransformError(
            f"The pipeline's {type(step).__name__} fails on an image of {shape[1]}x{shape[0]}: "
            f"{exception_text(failure)}. Correct its arguments."
        ) from failure
    return tuple(results.get("scale_factor", (1.0, 1.0))), results["img"].shape[:2]
