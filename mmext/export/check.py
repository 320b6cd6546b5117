"""Comparing an exported file with the model that it came from, at every cell."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from mmext.models import S2ANet
from mmext.structures import boxes_to_corners, normalize_angle
from mmext.structures.angles import angle_range
from mmext.utils import UserError

from .formats import Run

# Both differ from the batch size of 2 that the graph is traced with.
BATCH_SIZES = (1, 3)
TOLERANCE = 2e-3
# Most scores are near 0, so their errors are relative. Below this they are absolute, since runtimes
# approximate the sigmoid's tail.
_SCORE_FLOOR = 1e-3
# Rounding can flip a comparison of angles (in radians) or of sides (relative) that is this close.
_TIE = 1e-3
_KEEP_ALL_CFG = {"score_thr": -1, "nms_pre": -1, "min_bbox_size": -1}


class MaxErrors(NamedTuple):
    """The greatest differences between a file and its model.

    Attributes:
        box: How far a corner is off, as a share of the longest side of the box and its anchor.
        score: How far a score is off, as a share of that score.
    """

    box: float
    score: float


def check_export(
    model: S2ANet, shape: Sequence[int], run: Run, run_with_anchors: Callable[[], Run]
) -> MaxErrors:
    """Raise :class:`UserError` unless a file gives the model's boxes and scores.

    Args:
        model: The ordinary model, in evaluation mode.
        shape: ``[C, H, W]`` of an image.
        run: Runs the exported file.
        run_with_anchors: Exports a second file that also returns its anchors. It is called only
            if the first comparison fails: see ``_align_tied_anchors``.
    """
    run_with_anchors = functools.cache(run_with_anchors)
    found = []
    for batch in BATCH_SIZES:
        images = _test_images(batch, shape)
        outputs = run(images)
        errors = _max_errors(model, images, outputs)
        if max(errors) > TOLERANCE:
            errors = _max_errors(model, images, outputs, run_with_anchors()(images)[2:])
        if max(errors) > TOLERANCE:
            raise _mismatch(
                f"for a batch of {batch}, boxes differ by up to {errors.box:.2g} of their size and "
                f"scores by {errors.score:.2g} of theirs, and {TOLERANCE} is allowed"
            )
        found.append(errors)
    return MaxErrors(*map(max, zip(*found, strict=True)))


def box_distances(first: Tensor, second: Tensor) -> Tensor:
    """The greatest distance between two ``[..., 5]`` boxes' corners, in any angle convention."""
    ours, theirs = boxes_to_corners(first.double()), boxes_to_corners(second.double())
    turns = [(ours - theirs.roll(turn, dims=-2)).norm(dim=-1).amax(dim=-1) for turn in range(4)]
    return torch.stack(turns).amin(dim=0)


def _test_images(batch: int, shape: Sequence[int]) -> Tensor:
    """Draw seeded images with detail at every scale, and other detail in each channel."""
    generator = torch.Generator().manual_seed(batch)
    channels, *size = shape
    images = torch.full((batch, *shape), 128.0)
    for grain in (1, 4, 16, 64):
        cells = [math.ceil(side / grain) for side in size]
        noise = torch.randn(batch, channels, *cells, generator=generator)
        images += 30 * F.interpolate(noise, size)
    return images.clamp(0, 255).round()


def _max_errors(
    model: S2ANet, images: Tensor, outputs: Sequence[Tensor], file_anchors: Sequence[Tensor] = ()
) -> MaxErrors:
    boxes, scores, anchors = _reference(model, images, file_anchors)
    if not (boxes.isfinite().all() and scores.isfinite().all()):
        raise UserError(
            "The torch model itself gives NaN or infinite results, so its training has probably "
            "diverged. Export an earlier checkpoint."
        )
    shapes, expected = ([list(x.shape) for x in pair] for pair in (outputs, (boxes, scores)))
    if shapes != expected:
        raise _mismatch(f"its outputs have the shapes {shapes}, not {expected}")
    if not all(output.isfinite().all() for output in outputs):
        raise _mismatch("it gives NaN or infinite results")
    convention = model.bbox_head_refine[-1].bbox_coder.angle_version
    if not _in_convention(outputs[0], convention):
        raise _mismatch(f"its boxes are not in the {convention} convention")
    sizes = torch.maximum(_longer_side(boxes), _longer_side(anchors))
    return MaxErrors(
        (box_distances(outputs[0], boxes) / sizes).max().item(),
        ((outputs[1] - scores).abs() / scores.clamp(min=_SCORE_FLOOR)).max().item(),
    )


@torch.no_grad()
def _reference(
    model: Any, images: Tensor, file_anchors: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """Give the boxes, scores and anchors of the model's own preprocessor, layers and decoding."""
    heads = [model.bbox_head_init, *model.bbox_head_refine]
    with ExitStack() as hooks:
        for head, next_head, theirs in zip(heads, heads[1:], file_anchors, strict=False):
            align = functools.partial(_align_tied_anchors, head.bbox_coder, theirs)
            hooks.enter_context(next_head.feat_refine_module.register_forward_pre_hook(align))
        inputs = model.data_preprocessor({"inputs": list(images)})["inputs"]
        logits, deltas, anchors = model.last_stage(inputs)
    results = heads[-1].predict_by_feat(
        logits,
        deltas,
        batch_img_metas=[{"img_shape": tuple(images.shape[2:])}] * len(images),
        cfg=_KEEP_ALL_CFG,
        with_nms=False,
        rois=anchors[-1],
    )
    cells, classes = anchors[-1].size(1), heads[-1].num_classes
    boxes = anchors[-1].new_full((len(images), cells, 5), math.nan)
    scores = boxes.new_full((len(images), cells, classes), math.nan)
    for index, result in enumerate(results):
        # A NaN passes no threshold, so its cell would be missing.
        if len(result) == cells * classes:
            boxes[index], scores[index] = result.bboxes[::classes], result.scores.view(cells, -1)
    return boxes, scores, anchors[-1]


def _align_tied_anchors(coder: Any, theirs: Tensor, module: Any, args: tuple[Any, Tensor]) -> None:
    """A forward pre-hook that takes over the file's anchors where rounding decides their form.

    An anchor whose angle is at the end of its range may gain a half turn, and a square one may
    swap its sides. It is the same rectangle, but AlignConv's taps come in another order, and so
    the cells around it get other results.
    """
    ours = args[1]
    _, _, w, h, angle = ours.unbind(-1)
    below, above = (normalize_angle(angle + step, coder.angle_version) for step in (-_TIE, _TIE))
    tied = below > above
    if coder.edge_swap:
        tied |= (w - h).abs() <= _TIE * w
    tied &= box_distances(ours, theirs) <= _TIE * _longer_side(ours)
    ours[tied] = theirs[tied]


def _in_convention(boxes: Tensor, convention: str) -> bool:
    _, _, w, h, angle = boxes.unbind(-1)
    low, high = angle_range(convention)
    in_range = (angle >= low - _TIE) & (angle <= high + _TIE)
    return bool(in_range.all() and (convention == "oc" or (w >= h).all()))


def _longer_side(boxes: Tensor) -> Tensor:
    return boxes[..., 2:4].amax(dim=-1)


def _mismatch(how: str) -> UserError:
    return UserError(
        f"The exported file differs from the torch model, so it was not kept: {how}. A layer or "
        "preprocessor of your own may act differently when it is traced. If the model has none, "
        "try another release of torch or of the runtime."
    )
