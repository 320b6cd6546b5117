"""Rotation of a whole image."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform

from mmext.registry import TRANSFORMS
from mmext.utils.arguments import Arguments, are_numbers

from .warp import rotation, warp_sample


@TRANSFORMS.register_module()
class RandomRotate(BaseTransform):
    """Rotate the image and its boxes about the centre, keeping the image's size.

    Quarter turns copy pixels exactly. An object whose centre leaves the image becomes ignored,
    and one that leaves it wholly is dropped. Angles are in degrees, clockwise on screen.

    Args:
        prob: The chance of rotating.
        angle_range: The angle is uniform in ``(low, high)``; a number ``a`` means ``(-a, a)``.
            Without this and ``angles``, it is uniform over the whole circle.
        angles: The angle is one of these. With ``angle_range`` too, the two draws are added.
        border_value: The value of the pixels that come from outside the image.

    Example:
        >>> import numpy as np
        >>> image = np.array([[1, 2], [3, 4]], np.uint8)
        >>> RandomRotate(prob=1, angles=[90])(dict(img=image))["img"].tolist()
        [[3, 1], [4, 2]]
    """

    def __init__(
        self,
        prob: float = 0.5,
        angle_range: float | Sequence[float] | None = None,
        angles: Sequence[float] | None = None,
        border_value: float = 0,
    ) -> None:
        valid = Arguments(self)
        if angles is not None and not are_numbers(angles):
            raise valid.error("angles", "a list of degrees, such as [90, 180, 270]", angles)
        if angle_range is None:
            angle_range = 180 if angles is None else 0
        self.prob = valid.fraction("prob", prob)
        self.angle_range = valid.angle_interval("angle_range", angle_range)
        self.angles = (0.0,) if angles is None else tuple(angles)
        self.border_value = border_value

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        """Rotate the sample with the chance ``prob``; otherwise leave it unchanged.

        Args:
            results: The pipeline's dict, with ``img`` (``[H, W, C]``) and, if it is labelled,
                ``gt_bboxes`` (``[N, 5]``) and ``gt_bboxes_labels`` (``[N]``).

        Returns:
            The same dict, with a rotated ``img`` of the same shape, the M <= N objects
            that remain, their ``gt_ignore_flags``, and ``homography_matrix`` (``[3, 3]``).
        """
        if np.random.rand() < self.prob:
            degrees = np.random.choice(self.angles) + np.random.uniform(*self.angle_range)
            height, width = results["img"].shape[:2]
            middle = np.array([width, height]) / 2
            warp_sample(results, rotation(degrees), middle, (width, height), self.border_value, 0)
        return results
