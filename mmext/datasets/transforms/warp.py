"""Moving an image and its rotated boxes together.

Coordinates are continuous, as in MMDetection: pixel ``(i, j)`` covers ``[i, i+1] x [j, j+1]``.
"""

import math
from typing import Any

import cv2
import numpy as np
import torch

from mmext import ops
from mmext.structures import HeadedBoxes, RotatedBoxes, boxes_to_corners
from mmext.structures.heading import face_towards
from mmext.utils import UserError


def rotation(degrees: float) -> np.ndarray:
    """Return the ``[2, 2]`` matrix of a clockwise turn on screen, exact for quarter turns."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    matrix = np.array([[cos, -sin], [sin, cos]])
    return matrix.round() if degrees % 90 == 0 else matrix


def rotated_boxes(results: dict[str, Any]) -> RotatedBoxes | None:
    """Return the sample's boxes, if it has any, after checking that it can be warped."""
    boxes = results.get("gt_bboxes")
    if boxes is not None and not isinstance(boxes, RotatedBoxes):
        raise UserError(
            f"Rotating an image needs gt_bboxes as mmext's RotatedBoxes, got "
            f"{type(boxes).__name__}. Load them with mmext.LoadRotatedAnnotations."
        )
    for key in ("gt_masks", "gt_seg_map"):
        if results.get(key) is not None:
            raise UserError(f"mmext's rotations do not move {key}. Do not load it in the pipeline.")
    return boxes


def warp_sample(
    results: dict[str, Any],
    linear: np.ndarray,
    centre: np.ndarray,
    size: tuple[int, int],
    border_value: float,
    min_visible: float,
    upright_below: float = 0.0,
) -> None:
    """Replace the sample's image by a view of it, and move its boxes along.

    Objects wholly outside the view are dropped. Those with their centre outside, or with less
    than ``min_visible`` of their area inside, become ignored.

    Args:
        results: The pipeline's dict.
        linear: ``[2, 2]``, a product of a turn, a flip and one scale for both axes.
        centre: ``(x, y)``, the point of the image that goes to the middle of the view.
        size: The view's ``(width, height)``.
        border_value: The value of every channel where the view leaves the image.
        min_visible: A share of an object's area.
        upright_below: An object with less than this share inside gets the upright box round that
            part. Its centre then no longer decides whether it is ignored.
    """
    boxes = rotated_boxes(results)
    shift = np.array(size) / 2 - linear @ centre
    if np.array_equal(linear, linear.round()):
        # Moving the view by under a pixel puts it on the image's grid, so nothing is blurred.
        shift = shift.round()
    results["img"] = _warp_image(results["img"], linear, shift, size, border_value)
    results["img_shape"] = size[::-1]

    homography = np.eye(3, dtype=np.float32)
    homography[:2] = np.column_stack([linear, shift])
    earlier = results.get("homography_matrix")
    results["homography_matrix"] = homography if earlier is None else homography @ earlier

    if boxes is None:
        return
    moved = torch.from_numpy(_move_boxes(boxes.tensor.numpy(), linear, shift))
    view = moved.new_tensor([[size[0] / 2, size[1] / 2, *size, 0]])
    visible = ops.box_iou_rotated(moved, view, mode="iof")[:, 0].numpy()
    keep = visible > 1e-4
    # The margin covers the IoU's rounding, so that a share of 1 spares whole objects.
    for index in np.flatnonzero(keep & (visible < upright_below - 1e-4)):
        moved[index] = _upright_part(moved[index], view[0])
    if isinstance(boxes, HeadedBoxes):
        angles = boxes.tensor[:, 4].numpy()
        x, y = linear @ np.stack([np.sin(angles), -np.cos(angles)])
        moved = face_towards(moved, moved.new_tensor(np.arctan2(x, -y)))
    centres = moved[:, :2].numpy()
    cut = (visible < min_visible - 1e-4) | ((centres < 0) | (centres > size)).any(axis=1)
    results["gt_bboxes"] = type(boxes)(moved[torch.from_numpy(keep)])
    results["gt_ignore_flags"] = np.logical_or(results.get("gt_ignore_flags", False), cut)[keep]
    for key in ("gt_bboxes_labels", "gt_instances_ids"):
        if key in results:
            results[key] = results[key][keep]


def _upright_part(box: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    """The upright box round the part of ``box`` that lies in ``view``."""
    polygons = boxes_to_corners(torch.stack([box, view])).numpy()
    _, points = cv2.intersectConvexConvex(polygons[0], polygons[1])
    if points is None:  # OpenCV finds nothing in a sliver.
        points = polygons[0].clip(0, polygons[1].max(axis=0))
    low, high = points.reshape(-1, 2).min(axis=0), points.reshape(-1, 2).max(axis=0)
    return box.new_tensor([*(low + high) / 2, *(high - low), 0])


def _scale(linear: np.ndarray) -> float:
    return math.hypot(*linear[0])


def _move_boxes(boxes: np.ndarray, linear: np.ndarray, shift: np.ndarray) -> np.ndarray:
    along = linear @ np.stack([np.cos(boxes[:, 4]), np.sin(boxes[:, 4])])
    angles = (np.arctan2(along[1], along[0]) + np.pi / 2) % np.pi - np.pi / 2
    centres = boxes[:, :2] @ linear.T + shift
    return np.column_stack([centres, boxes[:, 2:4] * _scale(linear), angles]).astype(np.float32)


def _warp_image(
    image: np.ndarray, linear: np.ndarray, shift: np.ndarray, size: tuple[int, int], border: float
) -> np.ndarray:
    # Only the part under the view is filtered, so the cost does not grow with the image.
    footprint = 1 / _scale(linear)
    corners = np.array([[0, 0], [1, 0], [0, 1], [1, 1]]) * size
    sources = (corners - shift) @ np.linalg.inv(linear).T
    extent = np.array(image.shape[1::-1])
    low = np.floor(sources.min(axis=0) - footprint - 2).clip(0, extent - 1).astype(int)
    high = np.ceil(sources.max(axis=0) + footprint + 2).clip(low + 1, extent).astype(int)
    part = np.ascontiguousarray(image[low[1] : high[1], low[0] : high[0]])

    if footprint > 1.001:
        # warpAffine has no area mode: it skips pixels as it shrinks. So average over an output
        # pixel's footprint first, with each tap weighted by the share of it that is covered.
        reach = math.ceil(footprint / 2 - 0.5)
        taps = np.minimum(footprint / 2 + 0.5 - np.abs(np.arange(-reach, reach + 1)), 1)
        part = cv2.sepFilter2D(part, -1, taps / taps.sum(), taps / taps.sum())

    # OpenCV puts whole coordinates at pixel centres.
    matrix = np.column_stack([linear, shift + linear @ (low + 0.5) - 0.5])
    view = cv2.warpAffine(part, matrix, size, flags=cv2.INTER_LINEAR, borderValue=(border,) * 4)
    return view.reshape(size[1], size[0], *image.shape[2:])
