"""What a pipeline does to the size of an image, and whether the boxes follow."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mmext.engine.eval_context import random_state_kept

from .findings import cause

_PACKAGES = ("mmext", "mmcv", "mmdet", "mmengine", "mmrotate")
_LOADS_LABELS = ("LoadAnnotations", "LoadRotatedAnnotations")
_RESIZES = ("Resize", "RandomResize", "RandomChoiceResize", "ResizeShortestEdge")
# These scale an image by amounts that depend on its boxes, on other images or on inner steps.
_SCALE_OTHERWISE = (
    *("Expand", "MinIoURandomCrop", "RandomCenterCropPad", "RandomAffine", "Albu"),
    *("Mosaic", "MixUp", "CachedMixUp", "Compose", "RandomChoice", "RandomApply", "KeyMapper"),
    "MultiBranch",
)
_DRAWS = 15


class StepFailed(Exception):
    """A step that sizes images cannot run."""


def is_a(thing: Any, *names: str) -> bool:
    """Whether ``thing`` is of a class with one of these names, in whichever package."""
    return any(base.__name__ in names for base in type(thing).__mro__)


def own_steps(steps: Sequence[Any]) -> list[str]:
    """Name the steps or data sets that are the user's own, and so may do anything to labels."""
    return [
        getattr(step, "__name__", type(step).__name__)
        for step in steps
        if type(step).__module__.partition(".")[0] not in _PACKAGES
    ]


def unfollowed_steps(steps: Sequence[Any]) -> list[str]:
    """Name the steps whose effect on the scale :class:`Scaling` leaves out."""
    known = [type(step).__name__ for step in steps if is_a(step, *_SCALE_OTHERWISE)]
    return list(dict.fromkeys(known + own_steps(steps)))


def reads_local_images(steps: Sequence[Any]) -> bool:
    """Whether the pipeline opens ``img_path`` as an ordinary image file on this machine."""
    return any(
        type(step).__name__ in ("LoadImage", "LoadImageFromFile")
        and not getattr(step, "backend_args", None)
        for step in steps
    )


def around_labels(steps: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]] | None:
    """Return the steps before and after the one that loads the labels, if there is one."""
    for index, step in enumerate(steps):
        if is_a(step, *_LOADS_LABELS):
            return steps[:index], steps[index + 1 :]
    return None


class Scaling:
    """The factor by which some steps scale an image, from running copies of them on a blank one.

    For a random step it is the median.
    """

    def __init__(self, steps: Sequence[Any]) -> None:
        sizing = (*_RESIZES, "RandomCrop", "RandomRotatedCrop")
        self._steps = [
            copy.deepcopy(step) for step in steps if is_a(step, *sizing) and not own_steps([step])
        ]
        self._known: dict[tuple[int, int], np.ndarray] = {}

    def of(self, size: Sequence[float]) -> np.ndarray:
        """Return the factors ``(x, y)`` for an image of ``(width, height)``."""
        shape = (int(size[1]), int(size[0]))
        if shape not in self._known:
            with random_state_kept():
                np.random.seed(0)
                self._known[shape] = self._follow(shape)
        return self._known[shape]

    def _follow(self, shape: tuple[int, ...]) -> np.ndarray:
        factors = np.ones(2)
        for step in self._steps:
            if is_a(step, "RandomRotatedCrop"):
                factors, shape = factors * math.prod(step.scale_range) ** 0.5, step.crop_size[::-1]
                continue
            draws = _DRAWS if "Random" in type(step).__name__ else 1
            outcomes = sorted(_on_blank(step, shape) for _ in range(draws))
            factor, shape = outcomes[draws // 2]
            factors = factors * factor
        return factors


def _on_blank(step: Any, shape: tuple[int, ...]) -> tuple[tuple[float, ...], tuple[int, ...]]:
    try:
        results = step({"img": np.zeros(shape, np.uint8), "img_shape": shape})
    except Exception as failure:  # MMCV checks a step's arguments only when it runs.
        raise StepFailed(
            f"The pipeline's {type(step).__name__} fails on an image of {shape[1]}x{shape[0]}: "
            f"{cause(failure)}. Correct its arguments."
        ) from failure
    return tuple(results.get("scale_factor", (1.0, 1.0))), results["img"].shape[:2]
