"""The shapes, references and specs of the suppression operators."""

import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..box_iou_rotated import FLOPS_PER_PAIR
from ..box_iou_rotated import reference as rotated_iou
from ..runtime.dispatch import operator, register_fake
from ..runtime.registry import register_spec
from ..spec import Args, Cost, Outputs, Pair, nbytes
from .polygon_reference import box_iou_quadri as quadrilateral_iou
from .samples import Draw

_CHECKED_BOXES = 150
# An IoU is promised to within this, so either decision is right this near the threshold.
_DOUBT = 1e-5


class _Task(NamedTuple):
    """The arguments of any of the operators."""

    boxes: Tensor
    scores: Tensor
    threshold: float
    labels: Tensor | None = None
    offset: int = 0
    clockwise: bool = True


def _horizontal_iou(boxes: Tensor, offset: int) -> Tensor:
    low, high = boxes[:, :2].double() / 2, (boxes[:, 2:].double() + offset) / 2
    sides = high - low
    shared = (high[:, None].minimum(high) - low[:, None].maximum(low)).clamp(min=0)
    iou = 1 / ((sides[:, None] / shared).prod(-1) + (sides / shared).prod(-1) - 1)
    valid = ((sides > 0) & sides.isfinite()).all(1)
    return iou.where(valid[:, None] & valid, 0)


def _ranking(scores: Tensor) -> Tensor:
    return (-scores.double()).argsort(stable=True)  # torch sorts NaN last.


def _suppress(task: _Task, follow: frozenset[int] | None = None) -> Tensor:
    """The kept indices. A box with a borderline IoU is kept if it is in ``follow``."""
    if task.boxes.shape[1] == 5:
        iou = rotated_iou(task.boxes, task.boxes, clockwise=task.clockwise)
    elif task.boxes.shape[1] == 8:
        iou = quadrilateral_iou(task.boxes, task.boxes)
    else:
        iou = _horizontal_iou(task.boxes, task.offset)
    if task.labels is not None:
        iou = iou * (task.labels[:, None] == task.labels)
    rows = iou.tolist()
    keep: list[int] = []
    for index in _ranking(task.scores).tolist():
        worst = max((rows[index][other] for other in keep), default=0.0)
        if follow is not None and worst > 0 and abs(worst - task.threshold) <= _DOUBT:
            kept = index in follow
        else:
            kept = worst <= task.threshold
        if kept:
            keep.append(index)
    return torch.tensor(keep, dtype=torch.int64, device=task.boxes.device)


def _shrink(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
    """The best boxes. Only better boxes can suppress a box, so the result is unchanged."""
    count, keep = len(args[0]), outputs[0]
    if count <= _CHECKED_BOXES:
        return args, outputs
    best = _ranking(args[1])[:_CHECKED_BOXES].sort().values
    kept = torch.searchsorted(best, keep[torch.isin(keep, best)])
    return tuple(arg[best] if isinstance(arg, Tensor) else arg for arg in args), (kept,)


def _cost(*args: Any) -> Cost:
    """At the least, each box is read, and compared with one other."""
    count = len(args[0])
    tensors = (arg for arg in args if isinstance(arg, Tensor))
    return Cost(nbytes(*tensors) + 8 * count, count * FLOPS_PER_PAIR)


def _fake(boxes: Tensor, *args: Any) -> Tensor:
    return boxes.new_empty([torch.library.get_ctx().new_dynamic_size()], dtype=torch.int64)


def _register(
    name: str, task_of: Callable[..., _Task], arguments: Callable[[Draw, int], list[Args]]
) -> Any:
    def compare(args: Args, actual: Outputs, expected: Outputs) -> list[Pair]:
        if not torch.equal(actual[0], expected[0]):
            expected = (_suppress(task_of(*args), follow=frozenset(actual[0].tolist())),)
        return [Pair(actual[0], expected[0], "exact")]

    def samples(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
        draw = Draw(dtype, device)
        yield arguments(draw, 70)[0]
        yield arguments(draw, 1100)[1]  # More than one batch, on every device.
        for count in (70, 1, 0):
            yield from arguments(draw, count)

    register_fake(operator(name), _fake)
    return register_spec(
        operator(name),
        reference=lambda *args: _suppress(task_of(*args)),
        cost=_cost,
        samples=samples,
        compare=compare,
        shrink=_shrink,
    )


NMS = _register(
    "nms",
    lambda boxes, scores, threshold, offset: _Task(boxes, scores, threshold, offset=offset),
    lambda draw, n: [
        (draw.horizontal_boxes(n), draw.normal(n), 0.3, 0),
        (draw.horizontal_boxes(n), draw.normal(n).round(), 0.0, 1),
    ],
)
NMS_ROTATED = _register(
    "nms_rotated",
    lambda dets, scores, threshold, labels, cw: _Task(dets, scores, threshold, labels, 0, cw),
    lambda draw, n: [
        (draw.rotated_boxes(n), draw.normal(n), 0.1, None, True),
        (draw.rotated_boxes(n), draw.normal(n).round(), 0.2, draw.integers(3, n), False),
    ],
)
NMS_QUADRI = _register(
    "nms_quadri",
    _Task,
    lambda draw, n: [
        (draw.point_sets(n, 4), draw.normal(n), 0.1, None),
        (draw.quadrilaterals(n), draw.normal(n).round(), 0.2, draw.integers(3, n)),
    ],
)
BATCHED_NMS = _register(
    "batched_nms",
    lambda boxes, scores, idxs, threshold, offset: _Task(boxes, scores, threshold, idxs, offset),
    lambda draw, n: [
        (draw.horizontal_boxes(n), draw.normal(n), draw.integers(3, n), 0.2, 1),
        (draw.rotated_boxes(n), draw.normal(n), draw.integers(3, n), 0.1, 0),
    ],
)
