"""What a one-stage detector, or its head, supplies to be exported."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class DensePrediction:
    """All that a one-stage detector predicts, before the score threshold and NMS.

    ``mmext export`` takes any detector with a method ``predict_dense(batch_inputs, img_shape)``
    that returns this, or whose ``bbox_head`` has a method ``predict_dense(x, img_shape)``. It is
    traced, so it must not branch on a tensor's values.

    Attributes:
        boxes: ``[B, N, 5]`` as ``(cx, cy, w, h, angle)``, with any angle, or ``[B, N, 4]`` as
            ``(x1, y1, x2, y2)``. They are in the input's pixels, and in order of level.
        scores: ``[B, N, classes]``, from 0 to 1.
        level_sizes: How many of the N boxes each level has.
        strides: Pixels per cell, for each level.
        angle_version: The convention that the file writes rotated boxes in.
        heading_labels: The classes that have a front. With any, all boxes must be written as in
            ``HeadedBoxes``.
        score_factors: ``[B, N, 1]``, such as centreness, which multiply the scores that pass the
            score threshold.
        error_scales: ``[N]`` or ``[B, N]`` lengths, such as the anchors' sides. The file's check
            measures a box's error by this or by its longer side, whichever is more. By default
            four strides.
    """

    boxes: Tensor
    scores: Tensor
    level_sizes: Sequence[int]
    strides: Sequence[int]
    angle_version: str = "le90"
    heading_labels: Sequence[int] = ()
    score_factors: Tensor | None = None
    error_scales: Tensor | None = None
