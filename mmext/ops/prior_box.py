"""SSD's default boxes."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .kernels.prior_box import known_plan
from .runtime.dispatch import operator, register_fake
from .runtime.registry import register_spec
from .spec import Args, Cost, Outputs, by_rule

_PRIOR_BOX = operator("prior_box")
_ON_CPU = torch.empty(0, dtype=torch.float32, device="cpu")
_CHECKED_SIDE = 64


def prior_box(
    featmap_size: Sequence[int],
    image_size: Sequence[int],
    min_sizes: Sequence[float],
    max_sizes: Sequence[float] = (),
    aspect_ratios: Sequence[float] = (1.0,),
    variance: Sequence[float] = (0.1, 0.1, 0.2, 0.2),
    flip: bool = False,
    clip: bool = False,
    step_w: float | None = None,
    step_h: float | None = None,
    offset: float = 0.5,
    min_max_aspect_ratios_order: bool = False,
    device: torch.device | str | None = None,
) -> tuple[Tensor, Tensor]:
    """SSD's default boxes for one feature map, as Paddle's ``prior_box`` gives them.

    Args:
        featmap_size: ``(height, width)`` in cells. A map with no cells gives empty results.
        image_size: ``(height, width)`` in pixels.
        min_sizes: Each gives a box per ratio ``a``, ``size * sqrt(a)`` pixels wide and ``size /
            sqrt(a)`` high.
        max_sizes: None, or one above each min size. Each adds a square of side ``sqrt(min * max)``.
        aspect_ratios: They follow ratio 1. One that is already in the list (within 1e-6) is
            skipped.
        variance: Four numbers, repeated for each box.
        flip: Follow each ratio with its reciprocal.
        clip: Limit the corners to [0, 1].
        step_w: Pixels between cells across; by default the image's width over the map's.
        step_h: The same, downwards.
        offset: Where a cell's centre lies in it, in steps.
        min_max_aspect_ratios_order: Put each max square straight after ratio 1, not after all
            ratios.
        device: Where the results go; by default the CPU.

    Returns:
        Boxes ``(x1, y1, x2, y2)``, divided by the image's width and height, and their variances.
        Both are float32 ``[height, width, num_priors, 4]``.

    Example:
        >>> from mmext.ops import prior_box
        >>> boxes, variances = prior_box((38, 38), (300, 300), [30], [60], [2], flip=True)
        >>> boxes.shape
        torch.Size([38, 38, 4, 4])
    """
    sizes = (featmap_size, image_size, min_sizes, max_sizes, aspect_ratios, variance)
    settings = (flip, clip, step_w, step_h, offset, min_max_aspect_ratios_order)
    # Dispatching takes longer than computing a small map, so a repeated call skips it.
    if not torch.compiler.is_compiling() and (plan := known_plan(sizes, settings, device)):
        return plan.run(_ON_CPU)
    return _PRIOR_BOX(*sizes, *settings, device)


def _ratios(aspect_ratios: Sequence[float], flip: bool) -> list[float]:
    ratios = [1.0]
    for ratio in aspect_ratios:
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    return ratios


def _shape(*args: Any) -> tuple[int, ...]:
    featmap_size, _, min_sizes, max_sizes, aspect_ratios, _, flip = args[:7]
    return (*featmap_size, len(min_sizes) * len(_ratios(aspect_ratios, flip)) + len(max_sizes), 4)


def _fake(*args: Any) -> tuple[Tensor, Tensor]:
    boxes = torch.empty(_shape(*args), dtype=torch.float32, device=args[-1] or "cpu")
    return boxes, torch.empty_like(boxes)


register_fake(_PRIOR_BOX, _fake)


def _reference(*args: Any) -> tuple[Tensor, Tensor]:
    (rows, columns), (image_h, image_w), min_sizes, max_sizes, aspect_ratios, variance = args[:6]
    flip, clip, step_w, step_h, offset, square_second, device = args[6:]
    sizes = []
    for index, size in enumerate(min_sizes):
        group = [(size * math.sqrt(a), size / math.sqrt(a)) for a in _ratios(aspect_ratios, flip)]
        if max_sizes:
            side = math.sqrt(size * max_sizes[index])
            group.insert(1 if square_second else len(group), (side, side))
        sizes += group

    wide: dict[str, Any] = {"dtype": torch.float64, "device": device or "cpu"}
    xs = (torch.arange(columns, **wide) + offset) * (step_w or image_w / max(columns, 1))
    ys = (torch.arange(rows, **wide) + offset) * (step_h or image_h / max(rows, 1))
    centres = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)[:, :, None]
    halves = torch.tensor(sizes, **wide) / 2
    boxes = torch.cat([centres - halves, centres + halves], -1)
    boxes = boxes / torch.tensor([image_w, image_h] * 2, **wide)
    return boxes.clamp(0, 1) if clip else boxes, torch.tensor(variance, **wide).expand_as(boxes)


def _samples(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    variance = [0.1, 0.1, 0.2, 0.2]
    ssd = ([5, 5], [300, 300], [153.0], [207.0], [2.0, 3.0], variance, True, True)
    yield *ssd, 64.0, 64.0, 0.5, True, device
    oblong = ([3, 7], [48, 100], [8.0, 12.0], [20.0, 30.0], [2.0, 0.5], variance, False, False)
    yield *oblong, None, None, 0.25, False, device
    yield [0, 4], [8, 8], [2.0], [], [1.0], variance, False, False, None, None, 0.5, False, device


def _shrink(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
    """The map's top left corner, with the steps of the whole map."""
    (rows, columns), (image_h, image_w) = args[:2]
    if rows * columns <= _CHECKED_SIDE**2:
        return args, outputs
    corner = [min(rows, _CHECKED_SIDE), min(columns, _CHECKED_SIDE)]
    steps = (args[8] or image_w / columns, args[9] or image_h / rows)
    parts = tuple(output[: corner[0], : corner[1]] for output in outputs)
    return (corner, *args[1:8], *steps, *args[10:]), parts


def _cost(*args: Any) -> Cost:
    numbers = math.prod(_shape(*args))
    return Cost(2 * 4 * numbers, numbers)


register_spec(
    _PRIOR_BOX, _reference, _cost, _samples, compare=by_rule("relative", "exact"), shrink=_shrink
)
