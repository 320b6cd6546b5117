"""The workloads that the benchmarks share. Their tensors are made on torch's default device."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import mmext.ops


@dataclass(frozen=True)
class Workload:
    """One call. ``passes`` is ``'forward'``, ``'backward'`` or ``'both'``, and the gradients are
    those of the arguments that require one."""

    operator: str
    args: tuple[Any, ...]
    passes: str = "forward"

    def prepare(self, ops: Any) -> Callable[[], Any]:
        """A function that runs the workload once, on an operator library."""
        function = getattr(ops, self.operator)
        if self.passes == "forward":
            plain = [arg.detach() if isinstance(arg, Tensor) else arg for arg in self.args]
            return lambda: function(*plain)
        leaves = [arg for arg in self.args if isinstance(arg, Tensor) and arg.requires_grad]
        output = function(*self.args)
        grad = output.detach().sin()
        if self.passes == "backward":
            return lambda: torch.autograd.grad(output, leaves, grad, retain_graph=True)
        return lambda: torch.autograd.grad(function(*self.args), leaves, grad)


def leaf(*shape: int) -> Tensor:
    return torch.randn(shape, requires_grad=True)


def random_boxes(count: int, spread: float, least: float, most: float) -> Tensor:
    low = torch.tensor([0, 0, least, least, -math.pi / 2])
    high = torch.tensor([spread, spread, most, most, math.pi / 2])
    return low + torch.rand(count, 5) * (high - low)


def corners_of(boxes: Tensor) -> Tensor:
    """Rotated boxes as quadrilaterals."""
    spokes = boxes[:, None, 2:4] * torch.tensor([[-1, -1], [1, -1], [1, 1], [-1, 1]]) / 2
    (u, v), cos, sin = spokes.unbind(2), boxes[:, 4:].cos(), boxes[:, 4:].sin()
    return (torch.stack([u * cos - v * sin, u * sin + v * cos], 2) + boxes[:, None, :2]).flatten(1)


def square_anchors() -> Tensor:
    levels = []
    for stride in (8, 16, 32, 64, 128):
        y, x = torch.cartesian_prod(*[torch.arange(0.0, 1024, stride)] * 2).T
        side = torch.full_like(x, 4 * stride)
        levels.append(torch.stack([x, y, side, side, 0 * x], 1))
    return torch.cat(levels)


def with_passes(name: str, operator: str, *args: Any) -> Iterator[tuple[str, Workload]]:
    yield f"{name}, forward", Workload(operator, args)
    yield f"{name}, both passes", Workload(operator, args, "both")


def roi_workloads(features: Tensor, suffix: str = "") -> Iterator[tuple[str, Workload]]:
    """512 RoIs with sides of 32 to 400 px on a map of stride 16, pooled to 7x7."""
    torch.manual_seed(1)  # Both layouts get the same RoIs.
    rotated = torch.cat([torch.arange(512)[:, None] % 2, random_boxes(512, 1024, 32, 400)], 1)
    centres, halves = rotated[:, 1:3], rotated[:, 3:5] / 2
    upright = torch.cat([rotated[:, :1], centres - halves, centres + halves], 1).clamp(0, 1023)
    yield from with_passes(f"RoI pooling{suffix}", "roi_pool", features, upright, 7, 1 / 16)
    for name, operator, rois in (
        ("RoIAlign", "roi_align", upright),
        ("Rotated RoIAlign", "roi_align_rotated", rotated),
    ):
        yield from with_passes(name + suffix, operator, features, rois, 7, 1 / 16, 2)


def workloads() -> Iterator[tuple[str, Workload]]:
    for shape in ([32, 256, 1, 3, 3], [64, 512, 1, 3, 3], [32, 128, 8, 3, 3]):
        rotation = (leaf(*shape), mmext.ops.rotation_indices(shape[2], 8))
        for passes in ("forward", "backward"):
            yield (
                f"Filter rotation {shape}, {passes}",
                Workload("active_rotated_filter", rotation, passes),
            )

    assignment = (random_boxes(200, 1024, 8, 128), square_anchors())
    yield "Rotated IoU, 200 boxes x 21,824 anchors", Workload("box_iou_rotated", assignment)
    dense = (random_boxes(1000, 64, 32, 96), random_boxes(1000, 64, 32, 96))
    yield "Rotated IoU, dense 1000 x 1000", Workload("box_iou_rotated", dense)
    quadrilaterals = tuple(map(corners_of, dense))
    yield "Quadrilateral IoU, dense 1000 x 1000", Workload("box_iou_quadri", quadrilaterals)

    for count in (2000, 10000):
        boxes = random_boxes(200, 1024, 16, 96).repeat(count // 200, 1)
        boxes += torch.randn(count, 5) * torch.tensor([4, 4, 2, 2, 0.1])
        scores = torch.randperm(count) / count
        yield f"Rotated NMS, {count:,} boxes", Workload("nms_rotated", (boxes, scores, 0.1))
        suppression = (corners_of(boxes), scores, 0.1)
        yield f"Quadrilateral NMS, {count:,} boxes", Workload("nms_quadri", suppression)

    # Offsets stay clear of cell borders, where their gradient jumps.
    offset = torch.randint(-2, 2, (2, 18, 64, 64)) + 0.01 + 0.98 * torch.rand(2, 18, 64, 64)
    convolution = (leaf(2, 256, 64, 64), offset.requires_grad_(), leaf(256, 256, 3, 3), 1, 1)
    yield from with_passes("Deformable convolution", "deform_conv2d", *convolution)
    yield from roi_workloads(leaf(2, 256, 64, 64))


def polygon_workloads() -> Iterator[tuple[str, Workload]]:
    """RepPoints on a 1024 px image: nine points round each anchor's centre, and 200 objects."""
    anchors, objects = square_anchors(), corners_of(random_boxes(200, 1024, 8, 128))
    offsets = (torch.rand(len(anchors), 9, 2) - 0.5) * anchors[:, None, 2:4]
    sets = (anchors[:, None, :2] + offsets).flatten(1)
    yield "Convex IoU, 21,824 sets x 200", Workload("convex_iou", (sets, objects))
    centres = anchors[:, :2].contiguous()
    yield "Points in polygons, 21,824 x 200", Workload("points_in_polygons", (centres, objects))
    yield "Smallest rectangles, 2,000 sets", Workload("min_area_polygons", (sets[:2000],))
    targets = corners_of(anchors[:2000])
    yield "Convex GIoU, 2,000 sets", Workload("convex_giou", (sets[:2000], targets))
    pairs = tuple(random_boxes(2000, 32, 32, 96)[None].requires_grad_() for _ in range(2))
    yield "Differentiable IoU, 2,000 pairs", Workload("diff_iou_rotated_2d", pairs, "both")


def further_workloads() -> Iterator[tuple[str, Workload]]:
    """With :func:`workloads`, these call every operator. No peer is timed on them."""
    boxes, scores = random_boxes(10000, 1024, 16, 96), torch.rand(10000)
    corners = torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:4]], 1)
    yield "NMS, 10,000 boxes", Workload("nms", (corners, scores, 0.5))
    batch = (corners, scores, torch.arange(10000) % 15, {"iou_threshold": 0.5})
    yield "NMS, 10,000 boxes of 15 classes", Workload("batched_nms", batch)
    yield from polygon_workloads()
    ssd = ((38, 38), (300, 300), [21], [45], [2], (0.1, 0.1, 0.2, 0.2), True, True, 8, 8, 0.5, True)
    yield "Priors, SSD300's first level", Workload("prior_box", (*ssd, boxes.device))
    maps = (leaf(2, channels, 64, 64) for channels in (256, 18, 9))
    modulated = (*maps, leaf(256, 256, 3, 3), leaf(256), 1, 1)
    yield "Modulated convolution", Workload("modulated_deform_conv2d", modulated, "both")
    features = torch.randn(2, 256, 64, 64).contiguous(memory_format=torch.channels_last)
    yield from roi_workloads(features.requires_grad_(), " (channels-last)")
