"""The box type through which MMDetection's transforms move rotated boxes."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
import torch
from mmdet.structures.bbox import BaseBoxes, HorizontalBoxes, register_box, register_box_converter
from mmdet.structures.mask import BitmapMasks, PolygonMasks
from torch import Tensor

from mmext import ops
from mmext.utils.devices import to_float64

from .angles import regularize_boxes
from .corners import boxes_to_corners, corners_to_boxes


@register_box("mmext_rbox")
class RotatedBoxes(BaseBoxes):
    """Boxes ``(cx, cy, w, h, angle)``, in pixels and radians, clockwise on screen.

    Angles may lie in any range, and the transforms keep to no convention: see
    :func:`regularize_boxes`. The box type's name in configs is ``'mmext_rbox'``, which leaves
    ``'rbox'`` to MMRotate. It converts to and from ``'hbox'``.

    Args:
        data: ``[..., 5]``, with two dimensions or more, or empty. Integers become float32.
        dtype: The type to convert to.
        device: The device to move to.
        clone: Whether to copy ``data``.
    """

    box_dim = 5
    tensor: Tensor

    def __init__(
        self,
        data: Tensor | np.ndarray | Sequence,
        dtype: torch.dtype | None = None,
        device: str | torch.device | None = None,
        clone: bool = True,
    ) -> None:
        data = torch.as_tensor(data)
        if data.numel() and (data.dim() < 2 or data.size(-1) != 5):
            raise ValueError(
                f"RotatedBoxes: data must be [N, 5] as (cx, cy, w, h, angle), got "
                f"{list(data.shape)}. corners_to_boxes converts corner points."
            )
        if dtype is None and not data.is_floating_point():
            dtype = torch.float32
        super().__init__(data, dtype=dtype, device=device, clone=clone)

    @property
    def centers(self) -> Tensor:
        """``[..., 2]`` centres ``(x, y)``."""
        return self.tensor[..., :2]

    @property
    def areas(self) -> Tensor:
        """``[...]`` areas."""
        return self.widths * self.heights

    @property
    def widths(self) -> Tensor:
        """``[...]`` lengths of the side that the angle points along."""
        return self.tensor[..., 2]

    @property
    def heights(self) -> Tensor:
        """``[...]`` lengths of the other side."""
        return self.tensor[..., 3]

    def flip_(self, img_shape: tuple[int, int], direction: str = "horizontal") -> None:
        """Mirror the boxes with an image of ``(height, width)``; ``'diagonal'`` is both ways."""
        if direction not in ("horizontal", "vertical", "diagonal"):
            raise ValueError(
                f"direction must be 'horizontal', 'vertical' or 'diagonal', got {direction!r}."
            )
        if direction != "vertical":
            self.tensor[..., 0] = img_shape[1] - self.tensor[..., 0]
        if direction != "horizontal":
            self.tensor[..., 1] = img_shape[0] - self.tensor[..., 1]
        if direction != "diagonal":
            self.tensor[..., 4] = -self.tensor[..., 4]

    def translate_(self, distances: tuple[float, float]) -> None:
        """Move the boxes by ``(dx, dy)`` pixels."""
        self.tensor[..., :2] += self._pair(distances, "distances")

    def clip_(self, img_shape: tuple[int, int]) -> None:
        """Leave the boxes whole, since a rotated rectangle cut by a border is no rectangle.

        MMDetection's transforms call this and then drop what :meth:`is_inside` refuses.
        """

    def rotate_(self, center: tuple[float, float], angle: float) -> None:
        """Turn the boxes about ``(x, y)`` by ``angle`` *degrees* clockwise, as MMDetection asks."""
        pivot = self._pair(center, "center")
        turn = math.radians(angle)
        cos, sin = math.cos(turn), math.sin(turn)
        x, y = (self.centers - pivot).unbind(-1)
        self.tensor[..., :2] = pivot + torch.stack([cos * x - sin * y, sin * x + cos * y], dim=-1)
        self.tensor[..., 4] += turn

    def project_(self, homography_matrix: Tensor | np.ndarray) -> None:
        """Map the corners through a ``[3, 3]`` matrix, and fit the least rectangle around them."""
        boxes = to_float64(self.tensor)
        matrix = torch.as_tensor(homography_matrix, dtype=torch.float64, device=boxes.device)
        if matrix.shape != (3, 3):
            raise ValueError(f"homography_matrix must be [3, 3], got {list(matrix.shape)}.")
        points = boxes_to_corners(boxes) @ matrix[:, :2].T + matrix[:, 2]
        self.tensor = (
            corners_to_boxes(points[..., :2] / points[..., 2:]).to(self.dtype).to(self.device)
        )

    def rescale_(self, scale_factor: tuple[float, float]) -> None:
        """Follow an image that is scaled by ``(sx, sy)``.

        Unequal factors make a parallelogram of a slanted box. The result has that shape's centre,
        its area, and the length and direction of what was the longer side. MMRotate follows the
        direction of ``h`` instead, which turns a long box away from its object.
        """
        scale = self._pair(scale_factor, "scale_factor")
        sx, sy = scale.unbind()
        if sx == sy:
            self.tensor[..., :4] *= sx
            return
        center, w, h, angle = self.tensor.split([2, 1, 1, 1], dim=-1)
        wide = w >= h
        # The side h is a quarter turn from w, so the two factors change places for it.
        cos = angle.cos() * torch.where(wide, sx, sy)
        sin = angle.sin() * torch.where(wide, sy, sx)
        along = torch.hypot(cos, sin)
        across = sx * sy / along
        w, h = w * torch.where(wide, along, across), h * torch.where(wide, across, along)
        self.tensor = torch.cat([center * scale, w, h, torch.atan2(sin, cos)], dim=-1)

    def resize_(self, scale_factor: tuple[float, float]) -> None:
        """Multiply ``(w, h)`` by two factors. Centres and angles stay."""
        self.tensor[..., 2:4] *= self._pair(scale_factor, "scale_factor")

    def is_inside(
        self, img_shape: tuple[int, int], all_inside: bool = False, allowed_border: int = 0
    ) -> Tensor:
        """Tell which boxes have their centre, or with ``all_inside`` every corner, on the image.

        The image is ``(height, width)``, grown by ``allowed_border`` pixels on each side.
        """
        points = boxes_to_corners(self.tensor) if all_inside else self.centers.unsqueeze(-2)
        (x, y), (height, width) = points.unbind(-1), img_shape[:2]
        within = (x <= width + allowed_border) & (y <= height + allowed_border)
        return (within & (x >= -allowed_border) & (y >= -allowed_border)).all(dim=-1)

    def find_inside_points(self, points: Tensor, is_aligned: bool = False) -> Tensor:
        """Tell which of ``[M, 2]`` points lie in which of ``[N, 5]`` boxes, or on their border.

        The result is ``[M, N]``, or ``[M]`` if ``is_aligned`` pairs each point with one box.
        """
        if self.dim() != 2 or points.dim() != 2 or points.size(1) != 2:
            raise ValueError(
                f"find_inside_points needs [N, 5] boxes and [M, 2] points, got "
                f"{list(self.shape)} and {list(points.shape)}."
            )
        if is_aligned and len(points) != len(self):
            raise ValueError(f"is_aligned needs {len(self)} points, one a box, got {len(points)}.")
        x, y = ((points if is_aligned else points[:, None]) - self.centers).unbind(-1)
        cos, sin = self.tensor[:, 4].cos(), self.tensor[:, 4].sin()
        along, across = cos * x + sin * y, cos * y - sin * x
        return (along.abs() <= self.widths / 2) & (across.abs() <= self.heights / 2)

    @staticmethod
    def overlaps(
        boxes1: BaseBoxes,
        boxes2: BaseBoxes,
        mode: str = "iou",
        is_aligned: bool = False,
        eps: float = 1e-6,
    ) -> Tensor:
        """Give the ``[M, N]`` IoU or IoF of rotated or horizontal boxes; ``[M]`` if aligned.

        ``eps`` belongs to MMDetection's interface and has no effect: a box without area gives 0.
        """
        first, second = boxes1.convert_to(RotatedBoxes), boxes2.convert_to(RotatedBoxes)
        return ops.box_iou_rotated(first.tensor, second.tensor, mode, is_aligned)

    @staticmethod
    def from_instance_masks(masks: BitmapMasks | PolygonMasks) -> "RotatedBoxes":
        """Fit the least rectangle around each mask, in ``'le90'``. An empty mask has no area."""
        if isinstance(masks, BitmapMasks):
            outlines = [_pixel_corners(mask) for mask in masks.masks]
        elif isinstance(masks, PolygonMasks):
            outlines = [np.concatenate([np.empty(0), *parts]) for parts in masks.masks]
        else:
            raise TypeError(f"masks must be BitmapMasks or PolygonMasks, got {type(masks)}.")
        boxes = torch.zeros(len(outlines), 5)
        for box, outline in zip(boxes, outlines, strict=True):
            if outline.size:
                center, size, degrees = cv2.minAreaRect(outline.reshape(-1, 2).astype(np.float32))
                box.copy_(torch.tensor([*center, *size, math.radians(degrees)]))
        return RotatedBoxes(regularize_boxes(boxes, "le90"), clone=False)

    def _pair(self, values: tuple[float, float], name: str) -> Tensor:
        if len(values) != 2:
            raise ValueError(f"{name} must be two numbers (x, y), got {values!r}.")
        return self.tensor.new_tensor([float(value) for value in values])


def _pixel_corners(mask: np.ndarray) -> np.ndarray:
    """Give the corners ``(x, y)`` of the set pixels, each of which covers a unit square."""
    return np.argwhere(mask)[:, None, ::-1] + np.array([[0, 0], [1, 0], [1, 1], [0, 1]])


@register_box_converter(HorizontalBoxes, RotatedBoxes)
def _from_horizontal(boxes: Tensor) -> Tensor:
    near, far = boxes[..., :2], boxes[..., 2:]
    return torch.cat([(near + far) / 2, far - near, torch.zeros_like(boxes[..., :1])], dim=-1)


@register_box_converter(RotatedBoxes, HorizontalBoxes)
def _to_horizontal(boxes: Tensor) -> Tensor:
    return torch.cat(boxes_to_corners(boxes).aminmax(dim=-2), dim=-1)
