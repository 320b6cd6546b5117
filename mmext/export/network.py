"""A one-stage detector as one graph of torch's own operators, from pixels to boxes and scores."""

import copy
from contextlib import ExitStack
from typing import Any

import torch
from mmengine.model import ImgDataPreprocessor
from torch import Tensor, nn
from torch.nn import functional as F

from mmext.models.dense_prediction import DensePrediction
from mmext.models.layers.align_conv import AlignConv
from mmext.models.multiband import swap_first_and_third
from mmext.structures import regularize_boxes
from mmext.utils import UserError

from .layers import use_standard_operators
from .protocol import postprocess_of, predict_dense

# The convention of a model with a heading: every box is written as in HeadedBoxes.
HEADING = "heading"
# That of a model of upright boxes: the angle is 0, and either side may be the longer.
HORIZONTAL = "horizontal"


class ExportableDetector(nn.Module):
    """A copy of a one-stage detector, for inference on a CPU, that needs none of mmext's operators.

    It normalises and pads as the model's ``data_preprocessor`` does, and stops before the score
    threshold and NMS, so that no shape depends on the pixels.

    Args:
        model: The detector, which is left as it is. See :class:`DensePrediction`.
        with_anchors: Whether each ``AlignConv``'s ``[B, N, 5]`` anchors follow the two results.
    """

    def __init__(self, model: Any, *, with_anchors: bool = False) -> None:
        super().__init__()
        if not isinstance(model.data_preprocessor, ImgDataPreprocessor):
            raise UserError(
                f"Cannot export the data preprocessor {type(model.data_preprocessor).__name__}. "
                "Set model.data_preprocessor.type='mmdet.DetDataPreprocessor'."
            )
        self._score_thr = postprocess_of(model).score_thr
        self.model = copy.deepcopy(model).cpu().float()
        use_standard_operators(self.model)
        self.with_anchors = with_anchors
        self.requires_grad_(False)
        self.eval()
        self._reverses_channels = _reverses_channels(self.model.data_preprocessor)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Give a box and the classes' scores for each cell or anchor, by level, row and column.

        Args:
            images: ``[B, C, H, W]`` float32, as the test pipeline gives them: BGR, from 0 to 255.

        Returns:
            ``[B, N, 5]`` boxes, in the input's pixels and the last head's convention, and
            ``[B, N, classes]`` scores from 0 to 1.
        """
        anchors: list[Tensor] = []
        with ExitStack() as hooks:
            for layer in aligning_layers(self.model) if self.with_anchors else ():
                hook = layer.register_forward_pre_hook(lambda _, args: anchors.append(args[1]))
                hooks.enter_context(hook)
            shape = images.size(2), images.size(3)
            dense = predict_dense(self.model, self._preprocess(images), shape)
        return file_boxes(dense), file_scores(dense, self._score_thr), *anchors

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
        if (divisor := preprocessor.pad_size_divisor) == 1:
            return images
        # In this form a tracer can tell that a padded side of any length is a multiple.
        below, right = ((n + divisor - 1) // divisor * divisor - n for n in images.shape[2:])
        return F.pad(images, (0, right, 0, below), value=preprocessor.pad_value)


def _reverses_channels(preprocessor: nn.Module) -> bool:
    """Whether ``bgr_to_rgb`` or ``rgb_to_bgr`` is on. Neither is a public attribute, so try it."""
    pixels = torch.zeros(2, max(len(getattr(preprocessor, "mean", ())), 3), 1, 1)
    pixels[1, 0] = 255
    black, blue = preprocessor({"inputs": list(pixels)})["inputs"][..., 0, 0]
    return bool((blue - black).abs().argmax() == 2)


def aligning_layers(model: nn.Module) -> list[AlignConv]:
    """The layers that read boxes which the model has predicted."""
    return [layer for layer in model.modules() if isinstance(layer, AlignConv)]


def convention_of(dense: DensePrediction) -> str:
    """The name of the convention that :func:`file_boxes` writes boxes in."""
    if dense.boxes.size(-1) == 4:
        return HORIZONTAL
    return HEADING if dense.heading_labels else dense.angle_version


def file_boxes(dense: DensePrediction) -> Tensor:
    """Give the ``[B, N, 5]`` boxes as a file has them."""
    convention = convention_of(dense)
    if convention == HORIZONTAL:
        low, high = dense.boxes[..., :2], dense.boxes[..., 2:]
        return F.pad(torch.cat([(low + high) / 2, high - low], dim=-1), (0, 1))
    return dense.boxes if convention == HEADING else regularize_boxes(dense.boxes, convention)


def file_scores(dense: DensePrediction, score_thr: float) -> Tensor:
    """Give the ``[B, N, classes]`` scores as a file has them."""
    if dense.score_factors is None:
        return dense.scores
    # MMDetection's threshold comes before the factor, so a reader of the product cannot apply it.
    return dense.scores * dense.score_factors * (dense.scores > score_thr)
