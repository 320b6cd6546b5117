"""``Postprocess`` in ONNX's standard operators, in forms that opsets 17 and later share."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import GraphProto

from mmext.models.heads.postprocess import Postprocess

from .graph_builder import Graph, Value, tensor
from .network import HORIZONTAL
from .onnx_graph import DECODING

# The candidates that one round can settle. Memory is in proportion to this times all candidates.
_WINDOW = 128
# The score of what is no candidate, and the states of one that is.
_NONE = -1.0
_DROPPED, _OPEN, _KEPT = 0, 1, 2
# Boxes that are apart may get an IoU up to this.
_ROUNDING = 1e-5


def nms_graph(metadata: Mapping[str, Any]) -> GraphProto:
    """Give the graph from ``cell_boxes`` and ``cell_scores`` to a file's three outputs.

    It reads only the size of its input ``images``. No tensor in it is ever empty, since runtimes
    differ on those.
    """
    graph, settings = Graph(f"{DECODING}nms/"), Postprocess(**metadata["test_cfg"])
    op, classes, most = graph.op, len(metadata["classes"]), settings.max_per_img
    images, cells, scores = (Value(graph, n) for n in ("images", "cell_boxes", "cell_scores"))

    scores, pairs = _candidates(scores, _level_sizes(images, metadata), classes, settings)
    rows = pairs / classes
    labels, boxes = pairs - rows * classes, _rows(cells, rows)
    large = op("Min", boxes.take(2, 2), boxes.take(3, 2)) > float(settings.min_bbox_size)
    groups = labels * int(not settings.class_agnostic)
    kept = _suppress(boxes, groups, (scores > _NONE) & large, settings)

    # This moves the kept ones to the front. Their keys differ, as OpenVINO's TopK is not stable.
    flags = kept.to(np.float32)
    keys = op("Pad", flags / op("Max", op("CumSum", flags, 1), 1.0), [0, 0, 0, most])
    keys, order = op("TopK", keys, [most], outputs=2)
    found = keys > 0.0
    order = op("Where", found, order, 0)
    scores, labels = (op("GatherElements", x, order, axis=1) for x in (scores, labels))
    boxes = _rows(boxes, order)
    if metadata["angle_version"] != HORIZONTAL:
        headed = [float(label in metadata.get("heading_labels", ())) for label in range(classes)]
        boxes = op("Where", op("Gather", headed, labels).unsqueeze(2) > 0.0, boxes, _le90(boxes))
    graph.name(op("Where", found.unsqueeze(2), boxes, 0.0), "boxes")
    graph.name(op("Where", found, scores, 0.0), "scores")
    graph.name(op("Where", found, labels, -1), "labels")
    inputs = [
        tensor("images", np.float32, ["batch", None, None, None]),
        tensor("cell_boxes", np.float32, ["batch", "cells", 5]),
        tensor("cell_scores", np.float32, ["batch", "cells", classes]),
    ]
    outputs = [
        tensor("boxes", np.float32, ["batch", most, 5]),
        tensor("scores", np.float32, ["batch", most]),
        tensor("labels", np.int64, ["batch", most]),
    ]
    return graph.finish(inputs, outputs)


def _level_sizes(images: Value, metadata: Mapping[str, Any]) -> list[Value]:
    """``runtimes.level_sizes`` of the input, each as a tensor of one integer."""
    if not metadata["dynamic"]:
        return [images.graph.op("Identity", [size]) for size in metadata["level_sizes"]]
    divisor, strides = metadata["pad_size_divisor"], np.array(metadata["strides"])
    rows, columns = (
        ((images.size(axis) + (divisor - 1)) / divisor * divisor + (strides - 1)) / strides
        for axis in (2, 3)
    )
    sizes = rows * columns * metadata["boxes_per_cell"]
    return [sizes.take([level]) for level in range(len(strides))]


def _candidates(
    scores: Value, sizes: list[Value], classes: int, settings: Postprocess
) -> tuple[Value, Value]:
    """Pick from ``[B, N, C]`` scores as ``Postprocess.candidates`` does, and sort.

    The result is ``[B, K]`` scores, and their indices among ``N * C``. K is the most that any image
    has, and the others' are filled up with ``_NONE``.
    """
    op = scores.graph.op
    scores = op("Where", scores > float(settings.score_thr), scores, _NONE)
    picked, places, start = [], [], op("Identity", [0])
    for size in sizes:
        level = scores.part(start, start + size, 1)
        if settings.nms_pre_by_anchor:
            best = op("Flatten", op("TopK", level, [1], outputs=2)[0])
            rows = _best(best, settings.nms_pre)[1]
            values = op("Flatten", _rows(level, rows))
            pairs = op("Flatten", rows.unsqueeze(2) * classes + list(range(classes)))
        else:
            values, pairs = _best(op("Flatten", level), settings.nms_pre)
        picked.append(values)
        places.append(pairs + start * classes)
        start = start + size
    scores, order = _best(op("Concat", *picked, axis=1), -1)
    return scores, op("GatherElements", op("Concat", *places, axis=1), order, axis=1)


def _best(scores: Value, limit: int) -> list[Value]:
    """Sort ``[B, M]`` scores, as far as any row has candidates or to a positive ``limit``."""
    op = scores.graph.op
    most = op("ReduceMax", (scores > _NONE).to(np.float32).sum(1)).to(np.int64)
    return op("TopK", scores, op("Clip", most, 1, limit if limit > 0 else 2**31 - 1), outputs=2)


def _suppress(boxes: Value, groups: Value, valid: Value, settings: Postprocess) -> Value:
    """Mark those of ``[B, K, 5]`` sorted boxes that greedy NMS keeps, as far as they are needed.

    An open box that is near no better open one cannot be suppressed any more. So each round keeps
    all such leaders among an image's best, and drops the open boxes that they overlap.
    """
    graph, op = boxes.graph, boxes.graph.op
    count = boxes.size(1)
    x, y, w, h, angle = (op("Reshape", boxes.take(column, 2), [-1]) for column in range(5))
    cos, sin = op("Cos", angle), op("Sin", angle)
    reach_x = (w * op("Abs", cos) + h * op("Abs", sin)) * 0.5
    reach_y = (w * op("Abs", sin) + h * op("Abs", cos)) * 0.5
    groups = op("Reshape", groups, [-1]).to(np.float32)

    def near(first: Value, second: Value) -> Value:
        """Whether the upright bounds of two boxes of one group meet, for all pairs."""
        first = first.unsqueeze(1)
        result = op("Equal", groups.take(first), groups.take(second))
        for centre, reach in ((x, reach_x), (y, reach_y)):
            apart = op("Abs", centre.take(first) - centre.take(second))
            result = result & (apart < reach.take(first) + reach.take(second))
        return result

    def fill(states: Value, places: Value, state: int) -> Value:
        return op("ScatterElements", states, places, places * 0 + state)

    def settle(before: Value) -> tuple[Value, Value]:
        states = op("Reshape", before, [-1])
        todo = op("NonZero", op("Equal", states, _OPEN)).take(0)
        todo = _where(todo, todo < (todo.take([0]) / count + 1) * count)
        window = todo.part([0], [_WINDOW])
        blocked = near(window, window) & (window.unsqueeze(1) > window)
        leaders = _where(window, blocked.to(np.float32).sum(1) < 0.5)
        # Each leader is paired with itself too, so that there is a pair even if it has no area.
        pairs = op("NonZero", near(leaders, todo) | op("Equal", leaders.unsqueeze(1), todo))
        first, second = leaders.take(pairs.take(0)), todo.take(pairs.take(1))
        ious = _iou(*([v.take(i) for v in (x, y, w, h, cos, sin)] for i in (first, second)))
        beaten = op("Where", ious > max(settings.iou_threshold, _ROUNDING), second, first)
        states = op("Reshape", fill(fill(states, beaten, _DROPPED), leaders, _KEPT), shape)
        # What comes after max_per_img kept boxes no longer matters.
        ranks = op("CumSum", op("Equal", states, _KEPT).to(np.float32), 1)
        is_open = op("Equal", states, _OPEN)
        needed = is_open & (ranks < float(settings.max_per_img))
        go_on = needed.to(np.float32).sum(1).sum(0) > 0.0
        return go_on, op("Where", is_open & ~needed, _DROPPED, states)

    shape = op("Shape", valid)
    # The first round needs an open box. It is the last of the last image, which suppresses nothing.
    states = op("Reshape", op("Where", valid, _OPEN, _DROPPED), [-1])
    states = op("Reshape", fill(states, states.size(0) - 1, _OPEN), shape)
    return op("Equal", graph.repeat(settle, states, np.int64, 2), _KEPT) & valid


def _iou(first: list[Value], second: list[Value]) -> Value:
    """The IoU of ``[P]`` pairs of boxes, each as x, y, w, h, and its angle's cosine and sine.

    In the first box's frame, clamping every point of the second's outline into the first gives a
    closed path round their intersection. Its area is the integral of ``x dy``, which along each
    edge has a closed form. This is continuous in the boxes, so shared edges need no care.
    """
    op = first[0].graph.op
    (x1, y1, w1, h1, cos1, sin1), (x2, y2, w2, h2, cos2, sin2) = first, second
    cos, sin = cos1 * cos2 + sin1 * sin2, cos1 * sin2 - sin1 * cos2
    along, across = w2 * [[-0.5], [0.5], [0.5], [-0.5]], h2 * [[-0.5], [-0.5], [0.5], [0.5]]
    shift_x, shift_y = x2 - x1, y2 - y1
    # The [4, P] corners, and the steps to the next ones.
    x = shift_x * cos1 + shift_y * sin1 + along * cos - across * sin
    y = shift_y * cos1 - shift_x * sin1 + along * sin + across * cos
    dx, dy = (v.take([1, 2, 3, 0]) - v for v in (x, y))
    right, below = w1 * 0.5, h1 * 0.5

    def clamp(value: Value, low: Any, high: Any) -> Value:
        return op("Min", op("Max", value, low), high)

    def crossings(start: Value, step: Value, bound: Value, *limits: Any) -> list[Value]:
        """The shares of each edge at which it enters and leaves the band within ``bound``."""
        step = op("Where", op("Abs", step) < 1e-12, 1e-12, step)
        ends = (-bound - start) / step, (bound - start) / step
        return [clamp(op(kind, *ends), *limits) for kind in ("Min", "Max")]

    # The clamped y moves between t0 and t3, and the clamped x is linear between any two of these.
    t0, t3 = crossings(y, dy, below, 0.0, 1.0)
    t1, t2 = crossings(x, dx, right, t0, t3)
    before, after = (clamp(x + dx * t, -right, right) for t in (t1, t2))
    integral = before * (t1 - t0) + (before + after) * (t2 - t1) * 0.5 + after * (t3 - t2)
    shared = (integral * dy).sum(0)
    return shared / op("Max", w1 * h1 + w2 * h2 - shared, 1e-30)


def _le90(boxes: Value) -> Value:
    """``regularize_boxes`` of ``[B, K, 5]`` boxes."""
    op = boxes.graph.op
    w, h, angle = (boxes.take([column], 2) for column in (2, 3, 4))
    angle = op("Where", w > h, angle, angle + math.pi / 2)
    angle = angle - op("Floor", angle / math.pi + 0.5) * math.pi
    return op("Concat", boxes.take([0, 1], 2), op("Max", w, h), op("Min", w, h), angle, axis=2)


def _rows(table: Value, rows: Value) -> Value:
    """Pick ``[B, K]`` rows of a ``[B, N, M]`` table."""
    return table.graph.op("GatherND", table, rows.unsqueeze(2), batch_dims=1)


def _where(values: Value, mask: Value) -> Value:
    """Pick from a vector. TensorRT has no ``Compress``."""
    return values.take(values.graph.op("NonZero", mask).take(0))
