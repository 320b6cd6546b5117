"""One image's detections and ground truth, as NumPy arrays."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Detections:
    """What a model found in one image.

    Attributes:
        boxes: float32 ``[N, 5]`` as ``(cx, cy, w, h, angle)``, in the original image's pixels and
            in radians, clockwise.
        labels: int64 ``[N]`` class indices.
        scores: ``[N]``.
    """

    boxes: np.ndarray
    labels: np.ndarray
    scores: np.ndarray


@dataclass(frozen=True)
class GroundTruth:
    """The labelled objects of one image.

    Attributes:
        boxes: float32 ``[N, 5]`` as ``(cx, cy, w, h, angle)``, in the original image's pixels and
            in radians, clockwise.
        labels: int64 ``[N]`` class indices.
        ignored: bool ``[N]``, true for difficult objects, which need not be found.
    """

    boxes: np.ndarray
    labels: np.ndarray
    ignored: np.ndarray
