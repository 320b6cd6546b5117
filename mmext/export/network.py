"""What a detector must supply to be exported: a graph from pixels to boxes, and its reference."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from mmengine.model import ImgDataPreprocessor
from torch import Tensor, nn
from torch.nn import functional as F

from mmext.models.multiband import swap_first_and_third
from mmext.structures import boxes_to_corners, regularize_boxes
from mmext.structures.angles import angle_range
from mmext.utils import UserError

# Rounding can flip a comparison of angles (in radians) or of sides (relative) that is this close.
TIE = 1e-3
# The convention of a model with a heading: every box is written as in HeadedBoxes.
HEADING = "heading"
_KEEP_ALL_CFG = {"score_thr": -1, "nms_pre": -1, "min_bbox_size": -1}


class ExportableDetector(nn.Module, ABC):
    """A copy of a detector, for inference on a CPU, that needs none of mmext's operators.

    It normalises and pads as the model's ``data_preprocessor`` does, and stops before the score
    threshold and NMS, so that no shape depends on the pixels.

    Args:
        model: The detector, which is left as it is.
        with_anchors: Whether the ``[B, N, 5]`` anchors that it predicts follow the two results.
    """

    # The class of the detectors that a subclass takes.
    detector: ClassVar[type[nn.Module]]

    def __init__(self, model: Any, *, with_anchors: bool = False) -> None:
        super().__init__()
        if not isinstance(model.data_preprocessor, ImgDataPreprocessor):
            raise UserError(
                f"Cannot export the data preprocessor {type(model.data_preprocessor).__name__}. "
                "Set model.data_preprocessor.type='mmdet.DetDataPreprocessor'."
            )
        self.model = copy.deepcopy(model).cpu().float()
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
        boxes, logits, anchors = self._decode(self._preprocess(images), *images.shape[2:])
        if (convention := self.output_head(self.model)[1]) != HEADING:
            boxes = regularize_boxes(boxes, convention)
        scores = torch.cat([level.flatten(2) for level in logits], dim=2).transpose(1, 2).sigmoid()
        return (boxes, scores, *anchors) if self.with_anchors else (boxes, scores)

    @abstractmethod
    def _decode(
        self, inputs: Tensor, height: int, width: int
    ) -> tuple[Tensor, Sequence[Tensor], Sequence[Tensor]]:
        """Give the ``[B, N, 5]`` boxes, the logits by level, and any predicted anchors."""

    @staticmethod
    @abstractmethod
    def output_head(model: Any) -> tuple[Any, str]:
        """Give the head whose boxes are the detections, and their convention.

        Args:
            model: The ordinary model.

        Returns:
            That head, and the convention's name.
        """

    @staticmethod
    @abstractmethod
    def reference(
        model: Any, images: Tensor, file_anchors: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Run the ordinary model, with its own preprocessor, layers and decoding.

        Args:
            model: The ordinary model.
            images: ``[B, C, H, W]``, the file's input.
            file_anchors: The anchors that the file predicted, if they are to settle ties.

        Returns:
            Every cell's box and scores, and the ``[B, N]`` lengths to measure boxes' errors by.
        """

    @staticmethod
    def in_convention(model: Any, images: Tensor, boxes: Tensor, convention: str) -> bool:
        """Check how a file writes its boxes.

        Args:
            model: The ordinary model.
            images: ``[B, C, H, W]``, the file's input.
            boxes: ``[B, N, 5]``, its output.
            convention: As :meth:`output_head` gives it.

        Returns:
            Whether every box is in that convention.
        """
        _, _, w, h, angle = boxes.unbind(-1)
        low, high = angle_range(convention)
        in_range = (angle >= low - TIE) & (angle <= high + TIE)
        return bool(in_range.all() and (convention == "oc" or (w >= h).all()))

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


def every_cell(head: Any, images: Tensor, *maps: Any, **more: Any) -> tuple[Tensor, Tensor]:
    """Give the boxes and scores that a head's ``predict_by_feat`` finds when it drops nothing."""
    metas = [{"img_shape": tuple(images.shape[2:])}] * len(images)
    results = head.predict_by_feat(
        *maps, batch_img_metas=metas, cfg=_KEEP_ALL_CFG, with_nms=False, **more
    )
    cells, classes = sum(level.shape[2:].numel() for level in maps[0]), head.num_classes
    boxes = images.new_full((len(images), cells, 5), math.nan)
    scores = boxes.new_full((len(images), cells, classes), math.nan)
    for index, result in enumerate(results):
        # A NaN passes no threshold, so its cell would be missing.
        if len(result) == cells * classes:
            boxes[index], scores[index] = result.bboxes[::classes], result.scores.view(cells, -1)
    return boxes, scores


def box_distances(first: Tensor, second: Tensor) -> Tensor:
    """The greatest distance between two ``[..., 5]`` boxes' corners, in any angle convention."""
    ours, theirs = boxes_to_corners(first.double()), boxes_to_corners(second.double())
    turns = [(ours - theirs.roll(turn, dims=-2)).norm(dim=-1).amax(dim=-1) for turn in range(4)]
    return torch.stack(turns).amin(dim=0)


def longer_side(boxes: Tensor) -> Tensor:
    """The longer side of each of ``[..., 5]`` boxes."""
    return boxes[..., 2:4].amax(dim=-1)
