"""OBBNet from pixels to decoded boxes. Its layers are all standard."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmext.models.detectors import OBBNet
from mmext.models.heads.anchors import flatten_levels
from mmext.models.heads.heading_code import face_front, side_logits
from mmext.models.heads.obb_code import CODE_SIZE, angle_vector, decode

from .network import HEADING, TIE, ExportableDetector, every_cell, longer_side

# A trained cell's angle vector is about 1 long. Rounding turns one that is far shorter.
_DECIDED = 0.1


class ExportableOBBNet(ExportableDetector):
    """The :class:`ExportableDetector` of an OBBNet, which predicts no anchors."""

    detector = OBBNet

    def _decode(
        self, inputs: Tensor, height: int, width: int
    ) -> tuple[Tensor, Sequence[Tensor], Sequence[Tensor]]:
        logits, codes = self.model(inputs)
        head = self.model.bbox_head
        cells = flatten_levels(codes, head.code_size)
        boxes = decode(head.anchors(codes), cells)
        if head.heading_labels:
            boxes = face_front(boxes, cells[..., CODE_SIZE:])
        return boxes, logits, ()

    @staticmethod
    def output_head(model: Any) -> tuple[Any, str]:
        head = model.bbox_head
        return head, HEADING if head.heading_labels else head.angle_version

    @staticmethod
    def in_convention(model: Any, images: Tensor, boxes: Tensor, convention: str) -> bool:
        if convention != HEADING:
            return ExportableDetector.in_convention(model, images, boxes, convention)
        codes = model(model.data_preprocessor({"inputs": list(images)})["inputs"])[1]
        fronts = flatten_levels(codes, model.bbox_head.code_size)[..., CODE_SIZE:]
        sides = side_logits(fronts, boxes[..., 4])
        # Where two sides score alike, rounding may pick either as the front.
        best = sides.amax(dim=-1)
        return bool((best - sides[..., 0] <= TIE * (1 + best)).all())

    @staticmethod
    def reference(
        model: Any, images: Tensor, file_anchors: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        logits, codes = model(model.data_preprocessor({"inputs": list(images)})["inputs"])
        boxes, scores = every_cell(model.bbox_head, images, logits, codes)
        sizes = torch.maximum(longer_side(boxes), longer_side(model.bbox_head.anchors(codes)))
        length = torch.hypot(*angle_vector(flatten_levels(codes, model.bbox_head.code_size)))
        return boxes, scores, sizes / (length / _DECIDED).clamp(max=1)
