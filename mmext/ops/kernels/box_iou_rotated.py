"""The overlap of rotated boxes."""

from torch import Tensor

from ..runtime.checks import bad_value, expect_choice, expect_rows
from ..runtime.dispatch import define
from ..runtime.library import Entry, on_gpu
from ..runtime.tensors import compute_type, dense, new_tensor

_IOU = Entry("box_iou_rotated")
BOX_FIELDS = "cx, cy, w, h, angle"
FRAME_FIELDS = 7  # of Frame in csrc/common/geometry.h


@define(
    "box_iou_rotated(Tensor bboxes1, Tensor bboxes2, str mode='iou', bool aligned=False, "
    "bool clockwise=True) -> Tensor"
)
def iou(bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool, clockwise: bool) -> Tensor:
    rows = expect_rows("bboxes1", bboxes1, 5, BOX_FIELDS)
    columns = expect_rows("bboxes2", bboxes2, 5, BOX_FIELDS)
    expect_choice("mode", mode, "iou", "iof")
    if aligned and rows != columns:
        raise bad_value("bboxes2", f"as long as bboxes1 ({rows}) when aligned", columns)

    dtype = compute_type(bboxes1, bboxes2)
    first, second = dense(bboxes1, dtype), dense(bboxes2, dtype)
    result = new_tensor(first, rows) if aligned else new_tensor(first, rows, columns)
    if rows and columns:
        needs_frames = on_gpu(first) and not aligned
        frames = new_tensor(first, rows + columns, FRAME_FIELDS) if needs_frames else None
        _IOU(first, first, second, rows, columns, clockwise, mode == "iof", aligned, result, frames)
    return result
