"""S2ANet from pixels to decoded boxes, as one graph of torch's own operators."""

import copy
from typing import Any

import torch
from mmengine.model import ImgDataPreprocessor
from torch import Tensor, nn
from torch.nn import functional as F

from mmext.models.detectors import S2ANet
from mmext.models.multiband import swap_first_and_third
from mmext.structures import regularize_boxes
from mmext.utils import UserError

from .layers import use_standard_operators


class ExportableS2ANet(nn.Module):
    """A copy of an S2ANet, for inference on a CPU, that needs none of mmext's operators.

    It normalises and pads as the model's ``data_preprocessor`` does, and stops before the score
    threshold and NMS, so that no shape depends on the pixels.

    Args:
        model: The detector, which is left as it is.
        with_anchors: Whether each refine head's ``[B, N, 5]`` anchors follow the two results.
    """

    def __init__(self, model: S2ANet, *, with_anchors: bool = False) -> None:
        super().__init__()
        if not isinstance(model.data_preprocessor, ImgDataPreprocessor):
            raise UserError(
                f"Cannot export the data preprocessor {type(model.data_preprocessor).__name__}. "
                "Set model.data_preprocessor.type='mmdet.DetDataPreprocessor'."
            )
        self.model = copy.deepcopy(model).cpu().float()
        for head in self.model.bbox_head_refine:
            use_standard_operators(head)
        self.with_anchors = with_anchors
        self.requires_grad_(False)
        self.eval()
        self._reverses_channels = _reverses_channels(self.model.data_preprocessor)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Give a box and the classes' scores for each cell, by level, row and column.

        Args:
            images: ``[B, C, H, W]`` float32, as the test pipeline gives them: BGR, from 0 to 255.

        Returns:
            ``[B, N, 5]`` boxes, in the input's pixels and the last head's convention, and
            ``[B, N, classes]`` scores from 0 to 1.
        """
        height, width = images.shape[2:]
        logits, deltas, anchors = self.model.last_stage(self._preprocess(images))
        head = self.model.bbox_head_refine[-1]
        x, y, rest = head.refine_bboxes(deltas, anchors[-1]).split([1, 1, 3], dim=-1)
        boxes = torch.cat([x.clamp(0, width - 1), y.clamp(0, height - 1), rest], dim=-1)
        boxes = regularize_boxes(boxes, head.bbox_coder.angle_version)
        scores = torch.cat([level.flatten(2) for level in logits], dim=2).transpose(1, 2).sigmoid()
        return (boxes, scores, *anchors) if self.with_anchors else (boxes, scores)

    def pad_colour(self, channels: int) -> list[float]:
        """Find the input pixel that the preprocessor turns into its padding value.

        Args:
            channels: The number of the input's channels.

        Returns:
            A value for each channel, in the input's order.
        """
        preprocessor: Any = self.model.data_preprocessor
        colour = torch.full((channels,), float(preprocessor.pad_value))
        if hasattr(preprocessor, "mean"):
            colour = colour * preprocessor.std.flatten() + preprocessor.mean.flatten()
        if self._reverses_channels:
            colour = swap_first_and_third(colour.view(-1, 1, 1))
        return colour.flatten().tolist()

    def _preprocess(self, images: Tensor) -> Tensor:
        preprocessor: Any = self.model.data_preprocessor
        if self._reverses_channels:
            images = swap_first_and_third(images)
        if hasattr(preprocessor, "mean"):
            images = (images - preprocessor.mean) / preprocessor.std
        below, right = (-side % preprocessor.pad_size_divisor for side in images.shape[2:])
        if below or right:
            images = F.pad(images, (0, right, 0, below), value=preprocessor.pad_value)
        return images


def _reverses_channels(preprocessor: nn.Module) -> bool:
    """Whether ``bgr_to_rgb`` or ``rgb_to_bgr`` is on. Neither is a public attribute, so try it."""
    pixels = torch.zeros(2, max(len(getattr(preprocessor, "mean", ())), 3), 1, 1)
    pixels[1, 0] = 255
    black, blue = preprocessor({"inputs": list(pixels)})["inputs"][..., 0, 0]
    return bool((blue - black).abs().argmax() == 2)
