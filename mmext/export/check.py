"""Comparing an exported file with the model that it came from, at every cell."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmext.utils import UserError

from .detectors import exportable_class
from .formats import Run
from .network import box_distances

# Both differ from the batch size of 2 that the graph is traced with.
BATCH_SIZES = (1, 3)
TOLERANCE = 2e-3
# Most scores are near 0, so their errors are relative. Below this they are absolute, since runtimes
# approximate the sigmoid's tail.
_SCORE_FLOOR = 1e-3


class MaxErrors(NamedTuple):
    """The greatest differences between a file and its model.

    Attributes:
        box: How far a corner is off, as a share of the longest side of the box and its anchor.
        score: How far a score is off, as a share of that score.
    """

    box: float
    score: float


def check_export(
    model: nn.Module, shape: Sequence[int], run: Run, run_with_anchors: Callable[[], Run]
) -> MaxErrors:
    """Raise :class:`UserError` unless a file gives the model's boxes and scores.

    Args:
        model: The ordinary model, in evaluation mode.
        shape: ``[C, H, W]`` of an image.
        run: Runs the exported file.
        run_with_anchors: Exports a second file that also returns its anchors. It is called only
            if the first comparison fails: see S2ANet's ``_align_tied_anchors``.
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


@torch.no_grad()
def _max_errors(
    model: nn.Module, images: Tensor, outputs: Sequence[Tensor], file_anchors: Sequence[Tensor] = ()
) -> MaxErrors:
    network = exportable_class(type(model))
    boxes, scores, sizes = network.reference(model, images, file_anchors)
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
    convention = network.output_head(model)[1]
    if not network.in_convention(model, images, outputs[0], convention):
        raise _mismatch(f"its boxes are not in the {convention} convention")
    return MaxErrors(
        (box_distances(outputs[0], boxes) / sizes).max().item(),
        ((outputs[1] - scores).abs() / scores.clamp(min=_SCORE_FLOOR)).max().item(),
    )


def _mismatch(how: str) -> UserError:
    return UserError(
        f"The exported file differs from the torch model, so it was not kept: {how}. A layer or "
        "preprocessor of your own may act differently when it is traced. If the model has none, "
        "try another release of torch or of the runtime."
    )
