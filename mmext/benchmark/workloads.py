"""What is timed: inputs of the shapes that networks use, in three sizes."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mmext import ops
from mmext.ops.runtime import observers
from mmext.ops.spec import Args, OpSpec
from mmext.ops.specs.ms_deform_attn import level_tables
from mmext.ops.specs.samples import Draw

from .worker.job import OpJob, Run, make_torch_run

SIZES = ("small", "standard", "large")
_FORWARD_AND_BOTH = ("forward", "both")


@dataclass(frozen=True)
class Workload:
    """Calls of one operator.

    Args:
        operator: The name of its spec, and of its function in ``mmext.ops``.
        name: What tells it from the operator's other workloads.
        calls: Makes the arguments of each call.
        size: One of ``SIZES``, or ``'sample'`` for a spec's own sample.
        grown_from: For a large one, the name of the standard one that has a tenth of its work.
        passes: Each gets a row.
        leaves: The positions of the arguments that get a gradient.
        maps: The positions of those that may be channels-last.
        options: Keyword arguments.
        plain: The name of a plain operation to time beside it, and what prepares that.
        cheap_reference: Whether the reference is affordable at the standard size too.
        is_nms: Whether the operator is an NMS, whose results are kept rows and then their indices.
        function: What takes the calls, if the function in ``mmext.ops`` has other arguments.
        spec: For a sample, the spec that it comes from.
    """

    operator: str
    name: str
    calls: Callable[[Draw], list[Args]]
    size: str = "standard"
    grown_from: str | None = None
    passes: tuple[str, ...] = ("forward",)
    leaves: tuple[int, ...] = ()
    maps: tuple[int, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    plain: tuple[str, Callable[[OpJob], Run]] | None = None
    cheap_reference: bool = False
    is_nms: bool = False
    spec: OpSpec | None = None
    function: Callable[..., Any] | None = None

    def job(self, passes: str, dtype: torch.dtype, layout: str, device: torch.device) -> OpJob:
        calls = [list(args) for args in self.calls(Draw(dtype, device))]
        if layout == "channels_last":
            for index in self.maps:
                calls[0][index] = calls[0][index].contiguous(memory_format=torch.channels_last)
        options = {k: device if k == "device" else v for k, v in self.options.items()}
        # A backward spec's sample is a plain call of its kernel.
        return OpJob(self.operator, calls, options, "forward" if self.spec else passes, self.leaves)

    def prepare(self, job: OpJob) -> Run:
        spec = self.spec
        if spec is not None:
            return make_torch_run(lambda *args: observers.call(spec, args), job)
        return make_torch_run(self.function or getattr(ops, self.operator), job)


def _sized(
    operator: str, name: str, make: Callable[..., Any], *shapes: Args | None, **fields: Any
) -> Iterator[Workload]:
    """A workload for each size's shape, which fills in ``name`` and is given to ``make``."""
    names = [None if shape is None else name.format(*shape) for shape in shapes]
    for size, shape, own in zip(SIZES, shapes, names, strict=True):
        if shape is not None and own is not None:
            calls = functools.partial(_calls, make, shape)
            grown_from = names[1] if size == "large" else None
            yield Workload(operator, own, calls, size, grown_from, **fields)


def _calls(make: Callable[..., Any], shape: Args, draw: Draw) -> list[Args]:
    made = make(draw, *shape)
    return made if isinstance(made, list) else [made]


def _boxes(draw: Draw, count: int, spread: float, least: float, most: float) -> Tensor:
    centres, sides = draw.uniform(0, spread, count, 2), draw.uniform(least, most, count, 2)
    return torch.cat([centres, sides, draw.uniform(-math.pi / 2, math.pi / 2, count, 1)], 1)


def _anchors(draw: Draw, image: int) -> Tensor:
    levels = []
    for stride in (8, 16, 32, 64, 128):
        y, x = torch.cartesian_prod(*[torch.arange(0.0, image, stride)] * 2).T
        side = torch.full_like(x, 4 * stride)
        levels.append(torch.stack([x, y, side, side, 0 * x], 1))
    return torch.cat(levels).to(draw.device, draw.dtype)


def _to_xyxy(boxes: Tensor) -> Tensor:
    return torch.cat([boxes[:, :2] - boxes[:, 2:4] / 2, boxes[:, :2] + boxes[:, 2:4] / 2], 1)


def _points(boxes: Tensor, within: Tensor) -> Tensor:
    """Points in each box, from their places ``within`` it, which run from -1 to 1."""
    x, y = (within * boxes[:, None, 2:4] / 2).unbind(-1)
    cos, sin = boxes[:, 4:].cos(), boxes[:, 4:].sin()
    return (boxes[:, None, :2] + torch.stack([x * cos - y * sin, x * sin + y * cos], -1)).flatten(1)


def _corners(boxes: Tensor) -> Tensor:
    return _points(boxes, boxes.new_tensor([[-1, -1], [1, -1], [1, 1], [-1, 1]]))


def _point_sets(draw: Draw, boxes: Tensor) -> Tensor:
    return _points(boxes, draw.uniform(-1, 1, len(boxes), 9, 2))


def _jittered(draw: Draw, boxes: Tensor) -> Tensor:
    return boxes + draw.normal(*boxes.shape) * boxes.new_tensor([4, 4, 2, 2, 0.1])


def _box_draw(draw: Draw) -> Draw:
    """A generator in float32 or wider, for the boxes beside half-precision features."""
    return Draw(torch.promote_types(draw.dtype, torch.float32), draw.device, seed=1)


def _filter_rotation() -> Iterator[Workload]:
    def make(draw: Draw, *shape: int) -> Args:
        return draw.normal(*shape, 3, 3), ops.rotation_indices(shape[2], 8).to(draw.device)

    def copy(job: OpJob) -> Run:
        return ops.active_rotated_filter(*job.calls[0]).clone

    for shapes in (
        [(4, 16, 1), (32, 256, 1), (320, 256, 1)],
        [None, (64, 512, 1), (640, 512, 1)],
        [(4, 4, 8), (32, 128, 8), (320, 128, 8)],
    ):
        yield from _sized(
            "active_rotated_filter",
            "[{},{},{},3,3]",
            make,
            *shapes,
            passes=("forward", "backward"),
            leaves=(0,),
            plain=("copy", copy),
            cheap_reference=True,
        )


def _overlaps() -> Iterator[Workload]:
    def assignment(draw: Draw, count: int, _: int, image: int) -> Args:
        return _boxes(draw, count, image, 8, 128), _anchors(draw, image)

    def batch(draw: Draw, *shape: int) -> Args:
        objects, anchors = assignment(draw, *shape)
        return anchors[None], objects[None], 0.5, 0.4, 0.01

    def dense(draw: Draw, count: int) -> Args:
        return _boxes(draw, count, 64, 32, 96), _boxes(draw, count, 64, 32, 96)

    def pairs(draw: Draw, count: int) -> Args:
        boxes = _boxes(draw, count, 1024, 16, 96)
        return boxes[None], _jittered(draw, boxes)[None]

    shapes = (4, 341, 128), (200, 21824, 1024), (2000, 21824, 1024)
    yield from _sized("box_iou_rotated", "assignment {} x {}", assignment, *shapes)
    yield from _sized("max_iou_assign", "{} objects x {}", batch, *shapes)
    yield from _sized("box_iou_rotated", "dense {0} x {0}", dense, (10,), (1000,), (3162,))
    yield from _sized(
        "diff_iou_rotated_2d",
        "{} pairs",
        pairs,
        *[(16,), (2000,), (20000,)],
        passes=_FORWARD_AND_BOTH,
        leaves=(0,),
    )


def _polygons() -> Iterator[Workload]:
    def scattered(draw: Draw, count: int) -> Tensor:
        return _boxes(draw, count, 1024, 16, 96)

    def dense(draw: Draw, count: int) -> Args:
        return tuple(_corners(_boxes(draw, count, 64, 32, 96)) for _ in range(2))

    def hulls(draw: Draw, _: int, objects: int, image: int) -> Args:
        """As in RepPoints, there are nine points around each anchor's centre."""
        return _point_sets(draw, _anchors(draw, image)), _corners(
            _boxes(draw, objects, image, 8, 128)
        )

    def points(draw: Draw, _: int, objects: int, image: int) -> Args:
        centres = _anchors(draw, image)[:, :2].contiguous()
        return centres, _corners(_boxes(draw, objects, image, 8, 128))

    def pairs(draw: Draw, count: int) -> Args:
        boxes = scattered(draw, count)
        return _point_sets(draw, boxes), _corners(_jittered(draw, boxes))

    def sets(draw: Draw, count: int) -> Args:
        return (_point_sets(draw, scattered(draw, count)),)

    def outlines(draw: Draw, count: int) -> Args:
        return draw.uniform(0, 96, count, 40, 2), draw.uniform(0, 96, count, 40, 2)

    yield from _sized("box_iou_quadri", "dense {0} x {0}", dense, (10,), (1000,), (3162,))
    shapes = (341, 4, 128), (21824, 200, 1024), (21824, 2000, 1024)
    yield from _sized("convex_iou", "{} sets x {}", hulls, *shapes)
    yield from _sized("points_in_polygons", "{} points x {}", points, *shapes)
    yield from _sized("convex_giou", "{} pairs", pairs, (16,), (2000,), (20000,))
    yield from _sized("min_area_polygons", "{} sets", sets, (16,), (21824,), (218240,))
    yield from _sized(
        "chamfer_distance",
        "{} pairs of 40 points",
        outlines,
        *[(4,), (2000,), (20000,)],
        passes=_FORWARD_AND_BOTH,
        leaves=(0, 1),
    )


def thin_boxes(draw: Draw, count: int) -> Tensor:
    """Boxes of 1000 x 1 px at any angle. About a third of the pairs cross, and few suppress."""
    boxes = _boxes(draw, count, 1024, 1, 1)
    boxes[:, 2] = 1000
    return boxes


def _suppression() -> Iterator[Workload]:
    def clustered(draw: Draw, count: int, objects: int) -> tuple[Tensor, Tensor]:
        """There are always 200 objects to a square of 1024 px. No two scores tie."""
        boxes = _boxes(draw, objects, 1024 * math.sqrt(objects / 200), 16, 96)
        scores = (_box_draw(draw).normal(count).argsort(stable=True) + 1) / count
        return _jittered(draw, boxes.repeat(count // objects, 1)), scores.to(draw.dtype)

    def rotated(draw: Draw, *shape: int) -> Args:
        return *clustered(draw, *shape), 0.1

    def quadrilaterals(draw: Draw, *shape: int) -> Args:
        boxes, scores = clustered(draw, *shape)
        return _corners(boxes), scores, 0.1

    def upright(draw: Draw, *shape: int) -> Args:
        boxes, scores = clustered(draw, *shape)
        return _to_xyxy(boxes), scores, 0.5

    def classes(draw: Draw, count: int, objects: int) -> Args:
        labels = draw.integers(15, objects).repeat(count // objects)
        return *upright(draw, count, objects)[:2], labels, {"iou_threshold": 0.5}

    def thin(draw: Draw, count: int, form: Callable[[Tensor], Tensor]) -> Args:
        return form(thin_boxes(draw, count)), clustered(draw, count, count)[1], 0.1

    few = (50, 5), (2000, 200), (20000, 2000)
    many = (50, 5), (10000, 200), (100000, 2000)
    for operator, make, shapes in (
        ("nms_rotated", rotated, few),
        ("nms_rotated", rotated, (None, *many[1:])),
        ("nms_rotated", rotated, (None, None, (200000, 4000))),
        ("nms_quadri", quadrilaterals, few),
        ("nms_quadri", quadrilaterals, (None, *many[1:])),
        ("nms", upright, many),
        ("batched_nms", classes, many),
        ("soft_nms", upright, few),
    ):
        yield from _sized(operator, "{} boxes", make, *shapes, is_nms=True)
    for operator, form in (("nms_rotated", Tensor.clone), ("nms_quadri", _corners)):
        yield from _sized(
            operator, "thin, {} boxes", thin, None, (10000, form), (31623, form), is_nms=True
        )


def _convolutions() -> Iterator[Workload]:
    def deformable(draw: Draw, batch: int, channels: int, side: int) -> Args:
        # Offsets stay clear of cell borders, where their gradient jumps.
        shape = (batch, 18, side, side)
        offset = draw.integers(4, *shape) - 2 + draw.uniform(0.01, 0.99, *shape)
        input = draw.normal(batch, channels, side, side)
        return input, offset, draw.normal(channels, channels, 3, 3), 1, 1

    def modulated(draw: Draw, batch: int, channels: int, side: int) -> Args:
        input, offset, weight, *rest = deformable(draw, batch, channels, side)
        mask = draw.uniform(0, 1, batch, 9, side, side)
        return input, offset, mask, weight, draw.normal(channels), *rest

    def convolution(job: OpJob) -> Run:
        args = job.calls[0]
        weight = args[2 if job.operator == "deform_conv2d" else 3]
        plain = job._replace(calls=[(args[0], weight, None, 1, 1)], leaves=(0, 1))
        return make_torch_run(torch.conv2d, plain)

    shapes = (1, 16, 8), (2, 256, 64), (20, 256, 64)
    for operator, make, tensors in (
        ("deform_conv2d", deformable, 3),
        ("modulated_deform_conv2d", modulated, 5),
    ):
        yield from _sized(
            operator,
            "[{0},{1},{2},{2}]",
            make,
            *shapes,
            passes=_FORWARD_AND_BOTH,
            leaves=tuple(range(tensors)),
            maps=(0,),
            plain=("convolution", convolution),
        )


def _sampling() -> Iterator[Workload]:
    def pooling(rotated: bool, *settings: Any) -> Callable[..., Args]:
        """RoIs with sides of 32 to 400 px on a map of stride 16, pooled to 7x7."""

        def make(draw: Draw, count: int, channels: int, side: int) -> Args:
            boxes = _boxes(_box_draw(draw), count, 16 * side, 32, 400)
            boxes = boxes if rotated else _to_xyxy(boxes).clamp(0, 16 * side - 1)
            rois = torch.cat([torch.arange(count, device=draw.device)[:, None] % 2, boxes], 1)
            return draw.normal(2, channels, side, side), rois, 7, 1 / 16, *settings

        return make

    def pyramid(draw: Draw, count: int, channels: int, side: int) -> Args:
        """The same RoIs, spread over that map and three of half the size each."""
        finest, rois, *_ = pooling(True)(draw, count, channels, side)
        coarser = [draw.normal(2, channels, side >> level, side >> level) for level in (1, 2, 3)]
        return finest, *coarser, rois, draw.integers(4, count)

    layers = [ops.RoIAlignRotated(7, 1 / stride, 2) for stride in (16, 32, 64, 128)]

    def extract(*args: Tensor) -> Tensor:
        return ops.multilevel_roi_extract(args[:4], args[4], args[5], layers)

    def refinement(draw: Draw, batch: int, channels: int, side: int) -> Args:
        """Each cell's box lies near that cell."""
        boxes = _boxes(_box_draw(draw), batch * side**2, 16, 16, 96).view(batch, side, side, 5)
        steps = torch.arange(side, device=draw.device) * 8 - 8
        boxes[..., :2] += torch.cartesian_prod(steps, steps).view(side, side, 2)
        return draw.normal(batch, channels, side, side), boxes, 1 / 8, 5

    fields: dict[str, Any] = {"passes": _FORWARD_AND_BOTH, "leaves": (0,), "maps": (0,)}
    shapes = (4, 16, 16), (512, 256, 64), (5120, 256, 64)
    for operator, make, options in (
        ("roi_pool", pooling(False), {"convention": "torchvision"}),
        ("roi_align", pooling(False, 2), {}),
        ("roi_align_rotated", pooling(True, 2), {}),
        ("riroi_align_rotated", pooling(True, 2), {}),
    ):
        yield from _sized(operator, "{} RoIs", make, *shapes, options=options, **fields)
    levels = fields | {"leaves": (0, 1, 2, 3), "maps": (0, 1, 2, 3), "function": extract}
    yield from _sized("multilevel_roi_extract", "{} RoIs", pyramid, *shapes, **levels)
    shapes = (1, 16, 8), (2, 256, 64), (20, 256, 64)
    yield from _sized("rotated_feature_align", "[{0},{1},{2},{2}]", refinement, *shapes, **fields)


def attention_inputs(draw: Draw, part: str, images: int, height: int, width: int) -> Args:
    """DINO's four levels, eight heads of 32 channels, and four points, for images of this size.

    In the ``'encoder'`` each cell is a query, and samples within a few cells of itself. The
    ``'decoder'`` has 900, which sample within their boxes.
    """
    sizes = [(-(-height // stride), -(-width // stride)) for stride in (8, 16, 32, 64)]
    shapes, starts = level_tables(sizes, draw.device)
    keys, wide = sum(map(math.prod, sizes)), _box_draw(draw)
    if part == "encoder":
        axes = ([(torch.arange(side) + 0.5) / side for side in size] for size in sizes)
        centres = torch.cat([torch.cartesian_prod(*pair).flip(1) for pair in axes])
        centres, reach = centres.to(draw.device).view(keys, 1, 1, 1, 2), 4 / shapes.flip(1)[:, None]
    else:
        centres, reach = (wide.uniform(0, top, images, 900, 1, 1, 1, 2) for top in (1, 0.2))
    shape = (images, centres.shape[-5], 8, 4, 4)
    locations = centres + reach * wide.uniform(-1, 1, *shape, 2)
    weights = wide.normal(*shape[:3], 16).softmax(-1).view(shape)
    return draw.normal(images, keys, 8, 32), shapes, starts, locations, weights


def _attention() -> Iterator[Workload]:
    for part, small in (("encoder", ("encoder", 1, 32, 32)), ("decoder", None)):
        yield from _sized(
            "ms_deform_attn",
            "DINO's {}, {} x {} x {} px",
            attention_inputs,
            *[small, (part, 1, 800, 1333), (part, 10, 800, 1333)],
            passes=_FORWARD_AND_BOTH,
            leaves=(0, 3, 4),
        )


def _losses() -> Iterator[Workload]:
    def make(draw: Draw, rows: int, labels: int) -> Args:
        return draw.normal(rows, 15), draw.integers(labels, rows), 2.0, 0.25, None, "none"

    for operator, labels in (("sigmoid_focal_loss", 16), ("softmax_focal_loss", 15)):
        yield from _sized(
            operator,
            "{} x 15",
            make,
            *[(rows, labels) for rows in (64, 43648, 436480)],
            passes=_FORWARD_AND_BOTH,
            leaves=(0,),
            cheap_reference=True,
        )


def loss_inputs(draw: Draw, positives: int, rows: int) -> Args:
    """Predictions near their targets, and weights that are 0 for all rows but the positives."""
    target = _boxes(draw, rows, 1024, 16, 96)
    weight = draw.uniform(0.1, 1, rows) * (draw.normal(rows).argsort(stable=True) < positives)
    return _jittered(draw, target), target, weight


def assignment_inputs(draw: Draw, images: int, objects: int, image: int) -> Args:
    """A dense head's points, logits and boxes, and each image's objects and labels."""
    anchors = _anchors(draw, image).repeat(images, 1, 1)
    logits = draw.normal(*anchors.shape[:2], 15) - 4
    boxes = _boxes(draw, images * objects, image, 8, 128).view(images, objects, 5)
    labels = draw.integers(15, images, objects)
    return anchors[..., :2].contiguous(), logits, _jittered(draw, anchors), boxes, labels


def _gaussians() -> Iterator[Workload]:
    shapes = (16, 64), (5200, 43648), (52000, 436480)
    fields: dict[str, Any] = {"passes": _FORWARD_AND_BOTH, "leaves": (0,), "cheap_reference": True}
    yield from _sized("gaussian_box_loss", "{} of {} rows", loss_inputs, *shapes, **fields)
    sizes = (2, 4, 128), (2, 200, 1024), (2, 2000, 1024)
    yield from _sized("task_aligned_assign", "{} x {} objects, {} px", assignment_inputs, *sizes)


def _priors() -> Iterator[Workload]:
    sizes = (21.0, 45.0, 99.0, 153.0, 207.0, 261.0, 315.0)
    levels = ((38, 8.0), (19, 16.0), (10, 32.0), (5, 64.0), (3, 100.0), (1, 300.0))

    def make(draw: Draw, _: str, first: int, widths: int) -> list[Args]:
        calls: list[Args] = []
        for level, (cells, step) in list(enumerate(levels))[first:]:
            ratios = [2.0, 3.0] if 1 <= level <= 3 else [2.0]
            shapes = [cells, cells * widths], [300, 300 * widths]
            boxes = [sizes[level]], [sizes[level + 1]], ratios, [0.1, 0.1, 0.2, 0.2]
            calls.append((*shapes, *boxes, True, True, step, step, 0.5, True))
        return calls

    shapes = ("SSD300, last level", 5, 1), ("SSD300", 0, 1), ("SSD300, 3000 px wide", 0, 10)
    yield from _sized(
        "prior_box", "{}", make, *shapes, options={"device": None}, cheap_reference=True
    )


def _sample(spec: OpSpec) -> Workload:
    def calls(draw: Draw) -> list[Args]:
        return [max(spec.samples(draw.dtype, draw.device), key=lambda args: spec.cost(*args))]

    return Workload(
        spec.name, "largest sample", calls, "sample", None, (spec.direction,), spec=spec
    )


def workloads() -> list[Workload]:
    """Those of every registered operator. One that has none here is run on its spec's sample."""
    groups = (_filter_rotation, _overlaps, _suppression, _convolutions, _sampling, _priors)
    specs = ops.registered_ops()
    names = {spec.name for spec in specs}
    every = (w for group in (*groups, _polygons, _attention, _losses, _gaussians) for w in group())
    known = [workload for workload in every if workload.operator in names]
    covered = {workload.operator for workload in known}
    return known + [_sample(spec) for spec in specs if spec.name not in covered]
