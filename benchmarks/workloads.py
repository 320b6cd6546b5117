"""The workloads that the benchmarks share. Their tensors are made on torch's default device."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import mmext.ops

# Given an operator library, a function that runs the workload once.
Workload = Callable[[Any], Callable[[], Any]]


def random_boxes(count: int, spread: float, least: float, most: float) -> Tensor:
    low = torch.tensor([0, 0, least, least, -math.pi / 2])
    high = torch.tensor([spread, spread, most, most, math.pi / 2])
    return low + torch.rand(count, 5) * (high - low)


def square_anchors() -> Tensor:
    levels = []
    for stride in (8, 16, 32, 64, 128):
        y, x = torch.cartesian_prod(*[torch.arange(0.0, 1024, stride)] * 2).T
        side = torch.full_like(x, 4 * stride)
        levels.append(torch.stack([x, y, side, side, 0 * x], 1))
    return torch.cat(levels)


def calling(name: str, *args: Any) -> Workload:
    return lambda ops: lambda: getattr(ops, name)(*args)


def filter_gradient(filters: Tensor, indices: Tensor) -> Workload:
    def prepare(ops: Any) -> Callable[[], Any]:
        leaf = filters.clone().requires_grad_()
        copies = ops.active_rotated_filter(leaf, indices)
        grad = copies.detach().sin()
        return lambda: torch.autograd.grad(copies, leaf, grad, retain_graph=True)

    return prepare


def both_passes(name: str, tensors: Sequence[Tensor]) -> Workload:
    """A convolution with stride and padding 1, and the gradients of all its tensors."""
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    grad = torch.randn_like(tensors[0])
    return lambda ops: lambda: torch.autograd.grad(getattr(ops, name)(*leaves, 1, 1), leaves, grad)


def workloads() -> Iterator[tuple[str, Workload]]:
    for shape in ([32, 256, 1, 3, 3], [64, 512, 1, 3, 3], [32, 128, 8, 3, 3]):
        rotation = (torch.randn(shape), mmext.ops.rotation_indices(shape[2], 8))
        yield f"Filter rotation {shape}, forward", calling("active_rotated_filter", *rotation)
        yield f"Filter rotation {shape}, backward", filter_gradient(*rotation)

    assignment = (random_boxes(200, 1024, 8, 128), square_anchors())
    yield "Rotated IoU, 200 boxes x 21,824 anchors", calling("box_iou_rotated", *assignment)
    dense = (random_boxes(1000, 64, 32, 96), random_boxes(1000, 64, 32, 96))
    yield "Rotated IoU, dense 1000 x 1000", calling("box_iou_rotated", *dense)

    for count in (2000, 10000):
        boxes = random_boxes(200, 1024, 16, 96).repeat(count // 200, 1)
        boxes += torch.randn(count, 5) * torch.tensor([4, 4, 2, 2, 0.1])
        scores = torch.randperm(count) / count
        yield f"Rotated NMS, {count:,} boxes", calling("nms_rotated", boxes, scores, 0.1)

    # Offsets stay clear of cell borders, where their gradient jumps.
    offset = torch.randint(-2, 2, (2, 18, 64, 64)) + 0.01 + 0.98 * torch.rand(2, 18, 64, 64)
    convolution = (torch.randn(2, 256, 64, 64), offset, torch.randn(256, 256, 3, 3) / 48)
    name = "Deformable convolution [2, 256, 64, 64]"
    yield f"{name}, forward", calling("deform_conv2d", *convolution, 1, 1)
    yield f"{name}, both passes", both_passes("deform_conv2d", convolution)


def further_workloads() -> Iterator[tuple[str, Workload]]:
    """With :func:`workloads`, these call every operator."""
    boxes, scores = random_boxes(10000, 1024, 16, 96), torch.rand(10000)
    corners = torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:4]], 1)
    yield "NMS, 10,000 boxes", calling("nms", corners, scores, 0.5)
    batch = (corners, scores, torch.arange(10000) % 15, {"iou_threshold": 0.5})
    yield "NMS, 10,000 boxes of 15 classes", calling("batched_nms", *batch)
    ssd = ((38, 38), (300, 300), [21], [45], [2])
    yield "Priors, SSD300's first level", lambda ops: lambda: ops.prior_box(*ssd, flip=True, device=boxes.device)
    maps = (torch.randn(2, channels, 64, 64) for channels in (256, 18, 9))
    yield (
        "Modulated convolution [2, 256, 64, 64], both passes",
        both_passes("modulated_deform_conv2d", [*maps, torch.randn(256, 256, 3, 3), torch.randn(256)]),
    )
