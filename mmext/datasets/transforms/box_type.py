"""Handing mmext's boxes to another package's detector."""

from typing import Any

from mmcv.transforms import BaseTransform
from mmdet.structures.bbox import get_box_type

from mmext.registry import TRANSFORMS
from mmext.structures import boxes_to_corners
from mmext.utils.arguments import Arguments

from .warp import rotated_boxes


@TRANSFORMS.register_module()
class ConvertRotatedBoxType(BaseTransform):
    """Turn ``gt_bboxes`` into another package's type, after mmext's crops and rotations.

    Args:
        box_type: MMDetection's ``'hbox'``, for the upright box round each, or MMRotate's ``'rbox'``
            or ``'qbox'``.
    """

    def __init__(self, box_type: str) -> None:
        self.box_type = Arguments(self).choice("box_type", box_type, "hbox", "rbox", "qbox")

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        """Convert the boxes.

        Args:
            results: The pipeline's dict, whose ``gt_bboxes`` are ``RotatedBoxes``, if it has any.

        Returns:
            The same dict, with ``gt_bboxes`` of the other type.
        """
        boxes = rotated_boxes(results)
        if boxes is None:
            return results
        if self.box_type == "hbox":
            results["gt_bboxes"] = boxes.convert_to("hbox")
            return results
        import mmrotate.structures  # noqa: F401 - It registers its types.

        rows = (
            boxes.tensor if self.box_type == "rbox" else boxes_to_corners(boxes.tensor).flatten(1)
        )
        results["gt_bboxes"] = get_box_type(self.box_type)[1](rows)
        return results
