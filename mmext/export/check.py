"""Comparing an exported file with the model that it came from, at every cell."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from mmengine import ConfigDict
from torch import Tensor, nn
from torch.nn import functional as F

from mmext.engine.any_boxes import rotated
from mmext.models.dense_prediction import DensePrediction
from mmext.structures import boxes_to_corners
from mmext.structures.angles import angle_range
from mmext.utils import UserError

from .formats import Run
from .network import HEADING, HORIZONTAL, aligning_layers, convention_of, file_boxes, file_scores
from .protocol import (
    GIVE_A_METHOD,
    dense_module,
    postprocess_of,
    predict_dense,
    require_fitting_shapes,
)

# Both differ from the batch size of 2 that the graph is traced with.
BATCH_SIZES = (1, 3)
TOLERANCE = 2e-3
# Most scores are near 0, so their errors are relative. Below this they are absolute, since runtimes
# approximate the sigmoid's tail.
_SCORE_FLOOR = 1e-3
# Rounding can flip a comparison of angles (in radians) or of sides (relative) that is this close.
TIE = 1e-3
# With this, every level of a model gives detections in any image.
_NO_THRESHOLD = {"score_thr": -1, "nms_pre": 50, "max_per_img": 250}


class MaxErrors(NamedTuple):
    """The greatest differences between a file and its model.

    Attributes:
        box: How far a corner is off, as a share of the longest side of the box and its anchor.
        score: How far a score is off, as a share of that score.
    """

    box: float
    score: float


def check_export(
    model: nn.Module,
    shape: Sequence[int],
    run: Run,
    run_with_anchors: Callable[[], Run],
    other_shape: Sequence[int] | None = None,
) -> MaxErrors:
    """Raise :class:`UserError` unless a file gives the model's boxes and scores.

    Args:
        model: The ordinary model, in evaluation mode.
        shape: ``[C, H, W]`` of an image.
        run: Runs the exported file.
        run_with_anchors: Exports a second file that also returns its anchors. It is called only
            if the first comparison fails: see :func:`_align_tied_anchors`.
        other_shape: That of the second batch, if the file takes any size.
    """
    run_with_anchors = functools.cache(run_with_anchors)
    found = []
    for batch, sides in zip(BATCH_SIZES, (shape, other_shape or shape), strict=True):
        images = generated_images(batch, sides)
        outputs = run(images)
        errors = _max_errors(model, images, outputs)
        if max(errors) > TOLERANCE and aligning_layers(model):
            errors = _max_errors(model, images, outputs, run_with_anchors()(images)[2:])
        if max(errors) > TOLERANCE:
            raise mismatch(
                f"for a batch of {batch}, boxes differ by up to {errors.box:.2g} of their size and "
                f"scores by {errors.score:.2g} of theirs, and {TOLERANCE} is allowed"
            )
        found.append(errors)
    return MaxErrors(*map(max, zip(*found, strict=True)))


def generated_images(batch: int, shape: Sequence[int]) -> Tensor:
    """Draw seeded images with detail at every scale, and other detail in each channel."""
    generator = torch.Generator().manual_seed(batch)
    channels, *size = shape
    images = torch.full((batch, *shape), 128.0)
    for grain in (1, 4, 16, 64):
        cells = [math.ceil(side / grain) for side in size]
        noise = torch.randn(batch, channels, *cells, generator=generator)
        images += 30 * F.interpolate(noise, size)
    return images.clamp(0, 255).round()


@torch.no_grad()
def reference(model: Any, images: Tensor) -> DensePrediction:
    """Run the ordinary model on a file's input, with its own preprocessor and layers."""
    inputs = model.data_preprocessor({"inputs": list(images)})["inputs"]
    dense = predict_dense(model, inputs, (images.size(2), images.size(3)))
    require_fitting_shapes(model, dense, len(images))
    if not (dense.boxes.isfinite().all() and dense.scores.isfinite().all()):
        raise UserError(
            "The torch model itself gives NaN or infinite results, so its training has probably "
            "diverged. Export an earlier checkpoint."
        )
    return dense


@torch.no_grad()
def check_dense_prediction(model: Any, images: Tensor, dense: DensePrediction) -> None:
    """Raise :class:`UserError` unless what a model detects in one image is all among ``dense``."""
    sample = DetDataSample(metainfo={"img_shape": images.shape[2:], "scale_factor": (1.0, 1.0)})
    with ExitStack() as restore:
        for module in model.modules():
            if hasattr(module, "test_cfg"):
                restore.callback(setattr, module, "test_cfg", module.test_cfg)
                module.test_cfg = ConfigDict({**(module.test_cfg or {}), **_NO_THRESHOLD})
        (sample,) = model.test_step({"inputs": list(images), "data_samples": [sample]})
    found = sample.pred_instances
    boxes, scores = file_boxes(dense)[0], file_scores(dense, -1)[0].T.contiguous()
    detections = rotated(get_box_tensor(found.bboxes)), found.scores, found.labels
    for box, score, label in zip(*detections, strict=True):
        alike = boxes[(scores[label] - score).abs() <= 1e-5 * score]
        if not (box_distances(alike, box) <= TOLERANCE * longer_side(box).clamp(min=1)).any():
            raise UserError(
                f"{type(dense_module(model)).__name__} detects boxes or scores that are not among "
                f"those which would be exported, so it decodes in another way. {GIVE_A_METHOD}"
            )


def _max_errors(
    model: nn.Module, images: Tensor, outputs: Sequence[Tensor], file_anchors: Sequence[Tensor] = ()
) -> MaxErrors:
    with ExitStack() as hooks:
        for layer, theirs in zip(aligning_layers(model), file_anchors, strict=False):
            align = functools.partial(_align_tied_anchors, theirs)
            hooks.enter_context(layer.register_forward_pre_hook(align))
        dense = reference(model, images)
    threshold = postprocess_of(model).score_thr
    boxes, scores = file_boxes(dense), file_scores(dense, threshold)
    shapes, expected = ([list(x.shape) for x in pair] for pair in (outputs, (boxes, scores)))
    if shapes != expected:
        raise mismatch(f"its outputs have the shapes {shapes}, not {expected}")
    if not all(output.isfinite().all() for output in outputs):
        raise mismatch("it gives NaN or infinite results")
    if not _in_convention(outputs[0], boxes, convention := convention_of(dense)):
        raise mismatch(f"its boxes are not in the {convention} convention")
    scales = dense.error_scales
    if scales is None:
        scales = 4 * torch.tensor(dense.strides).repeat_interleave(torch.tensor(dense.level_sizes))
    score_errors = (outputs[1] - scores).abs() / scores.clamp(min=_SCORE_FLOOR)
    if dense.score_factors is not None:  # The file has the threshold, which rounding may cross.
        score_errors[(dense.scores - threshold).abs() <= TOLERANCE * threshold] = 0
    return MaxErrors(
        (box_distances(outputs[0], boxes) / longer_side(boxes).maximum(scales)).max().item(),
        score_errors.max().item(),
    )


def _in_convention(boxes: Tensor, expected: Tensor, convention: str) -> bool:
    _, _, w, h, angle = boxes.unbind(-1)
    if convention == HORIZONTAL:
        return not angle.any()
    if convention == HEADING:
        # Where two sides score alike, rounding may pick either as the front. That is rare.
        turned = (angle - expected[..., 4]).cos() < math.cos(math.pi / 4)
        return bool(turned.sum() <= math.ceil(TIE * turned.numel()))
    low, high = angle_range(convention)
    in_range = (angle >= low - TIE) & (angle <= high + TIE)
    return bool(in_range.all() and (convention == "oc" or (w >= h).all()))


def _align_tied_anchors(theirs: Tensor, module: Any, args: tuple[Any, Tensor]) -> None:
    """A forward pre-hook that takes over the file's anchors where rounding decides their form.

    An anchor whose angle is at the end of its range may gain a half turn, and a square one may
    swap its sides. It is the same rectangle, but AlignConv's taps come in another order, and so
    the cells around it get other results.
    """
    ours = args[1]
    _, _, w, h, angle = ours.unbind(-1)
    # Every convention's range ends at a multiple of pi/4.
    tied = ((4 * angle).sin().abs() <= 4 * TIE) | ((w - h).abs() <= TIE * w)
    tied &= box_distances(ours, theirs) <= TIE * longer_side(ours)
    ours[tied] = theirs[tied]


def box_distances(first: Tensor, second: Tensor) -> Tensor:
    """The greatest distance between two ``[..., 5]`` boxes' corners, in any angle convention."""
    ours, theirs = boxes_to_corners(first.double()), boxes_to_corners(second.double())
    turns = [(ours - theirs.roll(turn, dims=-2)).norm(dim=-1).amax(dim=-1) for turn in range(4)]
    return torch.stack(turns).amin(dim=0)


def longer_side(boxes: Tensor) -> Tensor:
    """The longer side of each of ``[..., 5]`` boxes."""
    return boxes[..., 2:4].amax(dim=-1)


def mismatch(how: str) -> UserError:
    """The refusal of a file that differs from its model."""
    return UserError(
        f"The exported file differs from the torch model, so it was not kept: {how}. A layer or "
        "preprocessor of your own may act differently when it is traced. If the model has none, "
        "try another release of torch or of the runtime."
    )
