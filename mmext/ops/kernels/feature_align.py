"""Feature alignment: a list of links between cells, and then weighted sums along them."""

import functools

import torch
from torch import Tensor

from ..runtime.checks import bad_value, expect_floating, expect_positive
from ..runtime.dispatch import define
from ..runtime.library import Entry, on_gpu
from ..runtime.tensors import (
    PLANAR,
    as_map,
    cast,
    compute_type,
    dense,
    layout_of,
    new_map,
    new_tensor,
)

_LIST = Entry("feature_align_list")
_REVERSE = Entry("feature_align_reverse")
_ADD = Entry("feature_align_add")
_MOST_ROWS = 1 << 26  # Links are then counted in 32 bits.


def _align(name: str, features: Tensor, boxes: Tensor, scale: float, points: int) -> Tensor:
    shape = features.shape
    if len(shape) != 4 or shape[0] * shape[2] * shape[3] > _MOST_ROWS:
        raise bad_value(name, f"of shape [N, C, H, W], with N * H * W at most {_MOST_ROWS}", shape)
    expect_floating(name, features)
    images, _, height, width = shape
    rows = images * height * width
    if boxes.shape not in ((images, height, width, 5), (images, height * width, 5), (rows, 5)):
        shapes = f"[{images}, {height}, {width}, 5], [{images}, {height * width}, 5] or [{rows}, 5]"
        raise bad_value("best_rbboxes", f"of shape {shapes}, a box for each cell", boxes.shape)
    expect_floating("best_rbboxes", boxes)
    expect_positive("spatial_scale", scale)
    if points not in (1, 5):
        raise bad_value("points", "1 or 5", points)

    layout, gpu = layout_of(features), on_gpu(features)
    if 0 in shape:
        return new_map(features, shape, layout)
    input = as_map(features, features.dtype if gpu else compute_type(features), layout)
    grid, per_row = (*shape, layout == PLANAR), 4 * points
    links = _new_links(input, rows, per_row)
    _LIST(input, *grid, dense(boxes, torch.float64), scale, points, *links)
    if name == "grad_output":
        listed, links = links, _new_links(input, rows, per_row)
        by_source = listed[1].sort(stable=True) if gpu else (None, None)
        _REVERSE(input, rows, per_row, *listed, *by_source, *links)
    output = new_map(input, shape, layout)
    _ADD(input, *grid, *links, input, output)
    return cast(output, features.dtype)


def _new_links(features: Tensor, rows: int, per_row: int) -> tuple[Tensor, Tensor, Tensor]:
    """Where each row's links start, their sources, and their weights."""
    return (
        new_tensor(features, rows + 1, dtype=torch.int32),
        new_tensor(features, rows * per_row, dtype=torch.int32),
        new_tensor(features, rows * per_row, dtype=compute_type(features)),
    )


_REST = "Tensor best_rbboxes, float spatial_scale, int points) -> Tensor"
define(f"rotated_feature_align(Tensor features, {_REST}", differentiable=True)(
    functools.partial(_align, "features")
)
define(f"rotated_feature_align_backward(Tensor grad_output, {_REST}")(
    functools.partial(_align, "grad_output")
)
