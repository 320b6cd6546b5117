"""IoU of rotated boxes, for MMDetection's assigners."""

from mmdet.structures.bbox import BaseBoxes, bbox_overlaps, convert_box_type, get_box_tensor
from torch import Tensor

from mmext import ops
from mmext.registry import TASK_UTILS
from mmext.structures import RotatedBoxes

from .precision import to_float32


@TASK_UTILS.register_module()
class RBboxOverlaps2D:
    """The ``iou_calculator`` for rotated boxes."""

    def __call__(
        self,
        bboxes1: Tensor | BaseBoxes,
        bboxes2: Tensor | BaseBoxes,
        mode: str = "iou",
        is_aligned: bool = False,
    ) -> Tensor:
        """Compare two sets of boxes. The result has no gradient.

        Args:
            bboxes1: ``[M, 5]``, or ``[M, 6]`` with a score last, or empty.
            bboxes2: ``[N, 5]``, likewise.
            mode: ``'iou'``, or ``'iof'`` to divide by the area of the first box.
            is_aligned: Whether to compare only the boxes in the same row.

        Returns:
            ``[M, N]``, or ``[M]`` if aligned.
        """
        first, second = as_rotated(bboxes1, "bboxes1"), as_rotated(bboxes2, "bboxes2")
        return ops.box_iou_rotated(first, second, mode, is_aligned)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


@TASK_UTILS.register_module()
class RBbox2HBboxOverlaps2D:
    """The ``iou_calculator`` between rotated boxes and horizontal anchors.

    A rotated box counts as the upright rectangle round it.
    """

    def __call__(
        self,
        bboxes1: Tensor | BaseBoxes,
        bboxes2: Tensor | BaseBoxes,
        mode: str = "iou",
        is_aligned: bool = False,
    ) -> Tensor:
        """Compare the upright rectangles of two sets of boxes. The result has no gradient.

        Args:
            bboxes1: ``[M, 5]`` if rotated, or ``[M, 4]`` if horizontal.
            bboxes2: ``[N, 5]`` or ``[N, 4]``.
            mode: ``'iou'``, or ``'iof'`` to divide by the area of the first box.
            is_aligned: Whether to compare only the boxes in the same row.

        Returns:
            ``[M, N]``, or ``[M]`` if aligned.
        """
        first, second = as_horizontal(bboxes1, "bboxes1"), as_horizontal(bboxes2, "bboxes2")
        return bbox_overlaps(first, second, mode, is_aligned)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def as_horizontal(boxes: Tensor | BaseBoxes, name: str = "boxes") -> Tensor:
    """``[N, 4]``, where a rotated box is the upright rectangle round it."""
    tensor = to_float32(boxes).detach()
    if tensor.shape[:1] == (0,):
        return tensor.new_empty(0, 4)
    if tensor.shape[1:] == (5,):
        return convert_box_type(tensor, src_type=RotatedBoxes, dst_type="hbox")
    if tensor.shape[1:] != (4,):
        raise ValueError(
            f"RBbox2HBboxOverlaps2D: {name} must be [N, 5] if rotated or [N, 4] if horizontal, "
            f"got {list(tensor.shape)}."
        )
    return tensor


def as_rotated(boxes: Tensor | BaseBoxes, name: str = "boxes") -> Tensor:
    """``[N, 5]``, without scores."""
    tensor = get_box_tensor(boxes).detach()
    if tensor.shape[:1] == (0,):
        return tensor.new_empty(0, 5)
    if tensor.dim() != 2 or tensor.size(1) not in (5, 6):
        raise ValueError(
            f"RBboxOverlaps2D: {name} must be [N, 5], or [N, 6] with scores, "
            f"got {list(tensor.shape)}."
        )
    return tensor[:, :5]
