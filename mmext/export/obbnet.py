"""OBBNet from pixels to decoded boxes. Its layers are all standard."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmext.models.detectors import OBBNet
from mmext.models.heads.anchors import flatten_levels
from mmext.models.heads.obb_code import CODE_SIZE, angle_vector, decode

from .network import ExportableDetector, every_cell, longer_side

# A trained cell's angle vector is about 1 long. Rounding turns one that is far shorter.
_DECIDED = 0.1


class ExportableOBBNet(ExportableDetector):
    """The :class:`ExportableDetector` of an OBBNet, which predicts no anchors."""

    detector = OBBNet

    def _decode(
        self, inputs: Tensor, height: int, width: int
    ) -> tuple[Tensor, Sequence[Tensor], Sequence[Tensor]]:
        logits, codes = self.model(inputs)
        anchors = self.model.bbox_head.anchors(codes)
        return decode(anchors, flatten_levels(codes, CODE_SIZE)), logits, ()

    @staticmethod
    def output_head(model: Any) -> tuple[Any, str]:
        return model.bbox_head, model.bbox_head.angle_version

    @staticmethod
    def reference(
        model: Any, images: Tensor, file_anchors: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        logits, codes = model(model.data_preprocessor({"inputs": list(images)})["inputs"])
        boxes, scores = every_cell(model.bbox_head, images, logits, codes)
        sizes = torch.maximum(longer_side(boxes), longer_side(model.bbox_head.anchors(codes)))
        length = torch.hypot(*angle_vector(flatten_levels(codes, CODE_SIZE)))
        return boxes, scores, sizes / (length / _DECIDED).clamp(max=1)
