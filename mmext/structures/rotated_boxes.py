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

    Example:
        >>> boxes = RotatedBoxes([[50, 30, 40, 10, 0]])
        >>> boxes.translate_((5, 0))
        >>> boxes.convert_to("hbox").tensor
        tensor([[35., 25., 75., 35.]])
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
        """Flip the boxes with their image, in place.

        Args:
            img_shape: The image's ``(height, width)``.
            direction: ``'horizontal'``, ``'vertical'``, or ``'diagonal'`` for both.
        """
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
        """Move the boxes, in place.

        Args:
            distances: ``(dx, dy)`` in pixels.
        """
        self.tensor[..., :2] += self._pair(distances, "distances")

    def clip_(self, img_shape: tuple[int, int]) -> None:
        """Leave the boxes whole, since a rotated rectangle cut by a border is no rectangle.

        MMDetection's transforms call this and then drop what :meth:`is_inside` refuses.

        Args:
            img_shape: The image's ``(height, width)``, which is not used.
        """

    def rotate_(self, center: tuple[float, float], angle: float) -> None:
        """Rotate the boxes about a point, in place.

        Args:
            center: The point ``(x, y)``.
            angle: In *degrees* clockwise, as MMDetection's transforms give it.
        """
        pivot = self._pair(center, "center")
        turn = math.radians(angle)
        cos, sin = math.cos(turn), math.sin(turn)
        x, y = (self.centers - pivot).unbind(-1)
        self.tensor[..., :2] = pivot + torch.stack([cos * x - sin * y, sin * x + cos * y], dim=-1)
        self.tensor[..., 4] += turn

    def project_(self, homography_matrix: Tensor | np.ndarray) -> None:
        """Map the corners through a homography and fit minimum-area rectangles, in place.

        Args:
            homography_matrix: ``[3, 3]``.
        """
        boxes = corners_to_boxes(self._projected_corners(homography_matrix))
        self.tensor = boxes.to(self.dtype).to(self.device)

    def _projected_corners(self, homography_matrix: Tensor | np.ndarray) -> Tensor:
        boxes = to_float64(self.tensor)
        matrix = torch.as_tensor(homography_matrix, dtype=torch.float64, device=boxes.device)
        if matrix.shape != (3, 3):
            raise ValueError(f"homography_matrix must be [3, 3], got {list(matrix.shape)}.")
        points = boxes_to_corners(boxes) @ matrix[:, :2].T + matrix[:, 2]
        return points[..., :2] / points[..., 2:]

    def rescale_(self, scale_factor: tuple[float, float]) -> None:
        """Scale the boxes with their image, in place.

        Unequal factors make a parallelogram of a slanted box. The result has that shape's centre,
        its area, and the length and direction of what was the longer side. MMRotate follows the
        direction of ``h`` instead, which turns a long box away from its object.

        Args:
            scale_factor: The image's factors ``(sx, sy)``.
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
        """Scale the sides of the boxes, in place. Centres and angles stay.

        Args:
            scale_factor: The factors of ``w`` and ``h``.
        """
        self.tensor[..., 2:4] *= self._pair(scale_factor, "scale_factor")

    def is_inside(
        self, img_shape: tuple[int, int], all_inside: bool = False, allowed_border: int = 0
    ) -> Tensor:
        """Find the boxes that lie on an image.

        Args:
            img_shape: The image's ``(height, width)``.
            all_inside: Require all four corners to be on it, and not only the centre.
            allowed_border: The pixels by which the image is grown on each side.

        Returns:
            A bool ``[...]`` mask.
        """
        points = boxes_to_corners(self.tensor) if all_inside else self.centers.unsqueeze(-2)
        (x, y), (height, width) = points.unbind(-1), img_shape[:2]
        within = (x <= width + allowed_border) & (y <= height + allowed_border)
        return (within & (x >= -allowed_border) & (y >= -allowed_border)).all(dim=-1)

    def find_inside_points(
        self, points: Tensor, is_aligned: bool = False, eps: float = 0.0
    ) -> Tensor:
        """Find which points lie in which of ``[N, 5]`` boxes, or on their border.

        Args:
            points: ``[M, 2]`` as ``(x, y)``.
            is_aligned: Pair point ``i`` with box ``i`` only. M must equal N.
            eps: How far inside the border a point must lie, in pixels.

        Returns:
            A bool ``[M, N]`` mask, or ``[M]`` if aligned.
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
        return (along.abs() <= self.widths / 2 - eps) & (across.abs() <= self.heights / 2 - eps)

    @staticmethod
    def overlaps(
        boxes1: BaseBoxes,
        boxes2: BaseBoxes,
        mode: str = "iou",
        is_aligned: bool = False,
        eps: float = 1e-6,
    ) -> Tensor:
        """Compute the IoU or IoF of rotated or horizontal boxes.

        Args:
            boxes1: M boxes.
            boxes2: N boxes.
            mode: ``'iou'``, or ``'iof'`` for the intersection over the area of the first box.
            is_aligned: Pair box ``i`` with box ``i`` only. M must equal N.
            eps: Part of MMDetection's interface, with no effect: a box without area gives 0.

        Returns:
            ``[M, N]``, or ``[M]`` if aligned.
        """
        first, second = boxes1.convert_to(RotatedBoxes), boxes2.convert_to(RotatedBoxes)
        return ops.box_iou_rotated(first.tensor, second.tensor, mode, is_aligned)

    @staticmethod
    def from_instance_masks(masks: BitmapMasks | PolygonMasks) -> "RotatedBoxes":
        """Fit the minimum-area rectangle around each mask.

        Args:
            masks: N masks.

        Returns:
            ``[N, 5]`` boxes in the ``'le90'`` convention. An empty mask's box has no area.
        """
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
