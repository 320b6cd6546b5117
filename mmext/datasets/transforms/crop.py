"""A training crop, cut at a random place, scale, angle and flip."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform

from mmext.registry import TRANSFORMS
from mmext.utils.arguments import Arguments, are_numbers

from .warp import rotated_boxes, rotation, warp_sample


@TRANSFORMS.register_module()
class RandomRotatedCrop(BaseTransform):
    """Cut a crop of a fixed size in one resampling, in place of resize, flip, rotate and crop.

    Small crops that mostly show objects make a training step cheap. The crop stays on the
    image as far as it can while showing its chosen object whole. It may hold no object at all.

    Args:
        crop_size: The crop's ``(width, height)`` in pixels, or one number for a square.
        scale_range: The magnification is log-uniform in ``(low, high)``; 0.5 halves the objects.
            The image is averaged before it is shrunk, so fine patterns do not alias.
        rotate_prob: The chance of an angle from ``angle_range``. Otherwise the crop gets 0 to 3
            quarter turns, or none: see ``quarter_turns``.
        angle_range: ``(low, high)`` in degrees, clockwise; a number ``a`` means ``(-a, a)``.
        flip_prob: The chance of mirroring.
        object_prob: The chance of cutting round an object. Otherwise the place is uniform.
        class_weights: One weight per class. A class is drawn by these among those in the image
            (equally by default), and then one of its objects. Ignored objects are never drawn.
        min_visible: An object with less than this share of its area in the crop, or with its
            centre outside, becomes ignored. One wholly outside is dropped.
        border_value: The value of the pixels that come from outside the image.
        upright_below: An object with less than this share in the crop gets the upright box round
            that part, wherever its centre was. Use it if the labels treat the image's edge so.
        quarter_turns: Whether a crop that gets no angle gets quarter turns. Turn it off for images
            that have a top, as those of a tilted camera do.

    Example:
        >>> import numpy as np
        >>> crop = RandomRotatedCrop(crop_size=(64, 32), scale_range=(0.5, 1.0))
        >>> crop(dict(img=np.zeros((200, 300, 3), np.uint8)))["img"].shape
        (32, 64, 3)
    """

    def __init__(
        self,
        crop_size: int | Sequence[int],
        scale_range: Sequence[float] = (1.0, 1.0),
        rotate_prob: float = 0.5,
        angle_range: float | Sequence[float] = 180,
        flip_prob: float = 0.5,
        object_prob: float = 0.8,
        class_weights: Sequence[float] | None = None,
        min_visible: float = 0.5,
        border_value: float = 0,
        upright_below: float = 0.0,
        quarter_turns: bool = True,
    ) -> None:
        valid = Arguments(self)
        size = tuple(crop_size) if isinstance(crop_size, Sequence) else (crop_size, crop_size)
        if len(size) != 2 or not all(isinstance(side, int) and side > 0 for side in size):
            raise valid.error("crop_size", "a positive integer or (width, height)", crop_size)
        self.crop_size = (size[0], size[1])
        self.scale_range = valid.interval("scale_range", scale_range)
        if self.scale_range[0] <= 0:
            raise valid.error("scale_range", "above 0", scale_range)
        if class_weights is not None and not (
            are_numbers(class_weights) and min(class_weights) >= 0 and max(class_weights) > 0
        ):
            raise valid.error(
                "class_weights", "a list of weights of 0 or more, not all 0", class_weights
            )
        self.class_weights = None if class_weights is None else tuple(class_weights)
        self.rotate_prob = valid.fraction("rotate_prob", rotate_prob)
        self.angle_range = valid.angle_interval("angle_range", angle_range)
        self.flip_prob = valid.fraction("flip_prob", flip_prob)
        self.object_prob = valid.fraction("object_prob", object_prob)
        self.min_visible = valid.fraction("min_visible", min_visible)
        self.border_value = border_value
        self.upright_below = valid.fraction("upright_below", upright_below)
        self.quarter_turns = valid.boolean("quarter_turns", quarter_turns)

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        """Replace the sample by one crop of it.

        Args:
            results: The pipeline's dict, with ``img`` (``[H, W, C]``) and, if it is labelled,
                ``gt_bboxes`` (``[N, 5]``) and ``gt_bboxes_labels`` (``[N]``).

        Returns:
            The same dict, with an ``img`` of ``crop_size``, the M <= N objects
            that remain, their ``gt_ignore_flags``, and ``homography_matrix`` (``[3, 3]``).
        """
        linear = self._sample_matrix()
        target = self._sample_object(results) if np.random.rand() < self.object_prob else None
        centre = self._sample_centre(linear, np.array(results["img"].shape[1::-1]), target)
        shares = self.min_visible, self.upright_below
        warp_sample(results, linear, centre, self.crop_size, self.border_value, *shares)
        return results

    def _sample_matrix(self) -> np.ndarray:
        low, high = self.scale_range
        scale = low * (high / low) ** np.random.rand()
        if np.random.rand() < self.rotate_prob:
            degrees = np.random.uniform(*self.angle_range)
        else:
            degrees = 90 * np.random.randint(4) if self.quarter_turns else 0
        mirror = np.diag([-1 if np.random.rand() < self.flip_prob else 1, 1])
        return scale * rotation(degrees) @ mirror

    def _sample_object(self, results: dict[str, Any]) -> np.ndarray | None:
        """Return an object's box, or None if there is none to choose."""
        boxes = rotated_boxes(results)
        if boxes is None:
            return None
        labels = results["gt_bboxes_labels"]
        usable = np.logical_not(results.get("gt_ignore_flags", np.zeros(len(labels))))
        present = np.unique(labels[usable])
        weights = np.ones(len(present))
        if self.class_weights is not None and len(present):
            if present[-1] >= len(self.class_weights):
                expected = f"one weight per class, and the data has a class of index {present[-1]}"
                raise Arguments(self).error("class_weights", expected, self.class_weights)
            weights = np.array(self.class_weights)[present]
        if not weights.any():
            return None
        label = np.random.choice(present, p=weights / weights.sum())
        return boxes.tensor.numpy()[np.random.choice(np.flatnonzero(usable & (labels == label)))]

    def _sample_centre(
        self, linear: np.ndarray, extent: np.ndarray, target: np.ndarray | None
    ) -> np.ndarray:
        """Return the point of an image of ``extent`` (width, height) in the crop's middle."""
        inverse = np.linalg.inv(linear)
        half = np.array(self.crop_size) / 2
        reach = np.abs(inverse) @ half
        # Between these the crop lies on the image or, if it is the larger, covers the image.
        low, high = np.minimum(reach, extent - reach), np.maximum(reach, extent - reach)
        if target is None:
            return np.random.uniform(low, high)

        sides = linear @ rotation(np.degrees(target[4])) * target[2:4]
        # Leave half a pixel, as warp_sample may move the crop that far to align it with the grid.
        room = np.maximum(half - np.abs(sides).sum(axis=1) / 2 - 0.5, 0)
        centre = (target[:2] - inverse @ np.random.uniform(-room, room)).clip(low, high)
        # Showing the object whole takes priority over keeping the crop on the image.
        offset = (linear @ (target[:2] - centre)).clip(-room, room)
        return target[:2] - inverse @ offset
