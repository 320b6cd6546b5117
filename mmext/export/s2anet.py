"""S2ANet from pixels to decoded boxes, as one graph of torch's own operators."""

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from mmext.models.detectors import S2ANet
from mmext.structures import normalize_angle

from .layers import use_standard_operators
from .network import TIE, ExportableDetector, box_distances, every_cell, longer_side


class ExportableS2ANet(ExportableDetector):
    """A copy of an S2ANet, for inference on a CPU, that needs none of mmext's operators.

    It normalises and pads as the model's ``data_preprocessor`` does, and stops before the score
    threshold and NMS, so that no shape depends on the pixels.

    Args:
        model: The detector, which is left as it is.
        with_anchors: Whether each refine head's ``[B, N, 5]`` anchors follow the two results.
    """

    detector = S2ANet

    def __init__(self, model: S2ANet, *, with_anchors: bool = False) -> None:
        super().__init__(model, with_anchors=with_anchors)
        for head in self.model.bbox_head_refine:
            use_standard_operators(head)
        self.requires_grad_(False).eval()

    def _decode(
        self, inputs: Tensor, height: int, width: int
    ) -> tuple[Tensor, Sequence[Tensor], Sequence[Tensor]]:
        logits, deltas, anchors = self.model.last_stage(inputs)
        head = self.model.bbox_head_refine[-1]
        x, y, rest = head.refine_bboxes(deltas, anchors[-1]).split([1, 1, 3], dim=-1)
        boxes = torch.cat([x.clamp(0, width - 1), y.clamp(0, height - 1), rest], dim=-1)
        return boxes, logits, anchors

    @staticmethod
    def output_head(model: Any) -> tuple[Any, str]:
        head = model.bbox_head_refine[-1]
        return head, head.bbox_coder.angle_version

    @staticmethod
    def reference(
        model: Any, images: Tensor, file_anchors: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        heads = [model.bbox_head_init, *model.bbox_head_refine]
        with ExitStack() as hooks:
            for head, next_head, theirs in zip(heads, heads[1:], file_anchors, strict=False):
                align = functools.partial(_align_tied_anchors, head.bbox_coder, theirs)
                hooks.enter_context(next_head.feat_refine_module.register_forward_pre_hook(align))
            inputs = model.data_preprocessor({"inputs": list(images)})["inputs"]
            logits, deltas, anchors = model.last_stage(inputs)
        boxes, scores = every_cell(heads[-1], images, logits, deltas, rois=anchors[-1])
        return boxes, scores, torch.maximum(longer_side(boxes), longer_side(anchors[-1]))


def _align_tied_anchors(coder: Any, theirs: Tensor, module: Any, args: tuple[Any, Tensor]) -> None:
    """A forward pre-hook that takes over the file's anchors where rounding decides their form.

    An anchor whose angle is at the end of its range may gain a half turn, and a square one may
    swap its sides. It is the same rectangle, but AlignConv's taps come in another order, and so
    the cells around it get other results.
    """
    ours = args[1]
    _, _, w, h, angle = ours.unbind(-1)
    below, above = (normalize_angle(angle + step, coder.angle_version) for step in (-TIE, TIE))
    tied = below > above
    if coder.edge_swap:
        tied |= (w - h).abs() <= TIE * w
    tied &= box_distances(ours, theirs) <= TIE * longer_side(ours)
    ours[tied] = theirs[tied]
