"""One image's detections and ground truth, as NumPy arrays.

Boxes are float32 ``[N, 5]``: ``(cx, cy, w, h, angle)`` in the original image's pixels and in
radians, clockwise. Labels are int64 ``[N]``.
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Detections:
    """What a model found in one image. ``scores`` is ``[N]``."""

    boxes: np.ndarray
    labels: np.ndarray
    scores: np.ndarray


@dataclass(frozen=True)
class GroundTruth:
    """The objects of one image. ``ignored`` is bool ``[N]``, true for difficult objects."""

    boxes: np.ndarray
    labels: np.ndarray
    ignored: np.ndarray
