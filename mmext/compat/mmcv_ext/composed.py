"""The rest of what MMDetection's models call, composed of torch's own operators.

These run on any device, in float32 or better. They have no spec, so the hooks do not see them, and
each backward pass repeats its forward pass.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mmext.utils.devices import has_float64, to_float64

from .supply import supplied_if_missing

_MOST_SAMPLES = 1 << 26
_WINDOW_ELEMENTS = 1 << 25


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _add_gradients(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    grad_output: Tensor,
    buffers: Sequence[Tensor],
) -> None:
    """MMCV's buffers start at zero."""
    with torch.enable_grad():
        leaves = [_wide(tensor.detach()).requires_grad_() for tensor in inputs]
        output = function(*leaves)
        grads = torch.autograd.grad(output, leaves, grad_output.to(output), allow_unused=True)
    for buffer, grad in zip(buffers, grads, strict=True):
        if grad is not None:
            buffer.add_(grad)


@supplied_if_missing
def nms_match(dets: Tensor, iou_threshold: float) -> list[list[int]]:
    """Each box that NMS keeps, followed by those that it drops. An IoU at the threshold drops."""
    dets = to_float64(dets)
    low, high = dets[:, :2], dets[:, 2:4]
    areas = (high - low).prod(1)
    left, groups = (-dets[:, 4]).argsort(stable=True), []
    while len(left):
        best = int(left[0])
        shared = (high.minimum(high[best]) - low.maximum(low[best])).clamp(min=0).prod(1)
        matched = (shared / (areas + areas[best] - shared) >= iou_threshold)[left]
        matched[0] = True
        groups.append(left[matched].tolist())
        left = left[~matched]
    return groups


@supplied_if_missing
@torch.no_grad()
def bbox_overlaps(
    first: Tensor, second: Tensor, ious: Tensor, mode: int, aligned: bool, offset: int
) -> None:
    """IoU, or with ``mode=1`` the share of the first box. Boxes without area overlap by 0."""

    def area(low: Tensor, high: Tensor) -> Tensor:
        return (high - low + offset).clamp(min=0).prod(-1)

    low, high = _wide(first if aligned else first[:, None]).chunk(2, -1)
    other_low, other_high = _wide(second).chunk(2, -1)
    shared, whole = area(low.maximum(other_low), high.minimum(other_high)), area(low, high)
    if mode == 0:
        whole = whole + area(other_low, other_high) - shared
    ious.copy_(shared / whole.clamp(min=torch.finfo(whole.dtype).tiny))


@supplied_if_missing
def masked_im2col_forward(
    features: Tensor, rows: Tensor, columns: Tensor, patches: Tensor, **sizes: int
) -> None:
    padded = functional.pad(features[0], [sizes["pad_w"]] * 2 + [sizes["pad_h"]] * 2)
    windows = padded.unfold(1, sizes["kernel_h"], 1).unfold(2, sizes["kernel_w"], 1)
    patches.copy_(windows.permute(0, 3, 4, 1, 2)[..., rows, columns].flatten(0, 2))


@supplied_if_missing
def masked_col2im_forward(
    values: Tensor, rows: Tensor, columns: Tensor, output: Tensor, **_: int
) -> None:
    output[0, :, rows, columns] = values.to(output.dtype)


def _reassemble(
    features: Tensor, masks: Tensor, kernel_size: int, group_size: int, scale_factor: int
) -> Tensor:
    """The cells that replace an old one are the product of their masks and the window round it."""
    images, channels, height, width = features.shape
    padded = functional.pad(features, [kernel_size // 2] * 4).permute(0, 2, 3, 1).contiguous()
    groups = padded.unflatten(3, (group_size, -1))
    taps = itertools.product(range(kernel_size), repeat=2)
    windows = torch.stack([groups[:, y : y + height, x : x + width] for y, x in taps], 4)
    weights = masks.reshape(images, group_size, -1, height, scale_factor, width, scale_factor)
    with torch.autocast(features.device.type, enabled=False):
        result = torch.einsum("nhwgkc,ngkhywx->ngchywx", windows, weights.to(windows.dtype))
    return result.reshape(images, channels, *masks.shape[2:])


def _few_images(features: Tensor, kernel_size: int, **_: int) -> list[slice]:
    """Parts of the batch, each of one image or of as many as keep the windows' memory small."""
    step = max(_WINDOW_ELEMENTS // max(features[:1].numel() * kernel_size**2, 1), 1)
    return [slice(first, first + step) for first in range(0, len(features), step)]


@supplied_if_missing
def carafe_forward(
    features: Tensor, masks: Tensor, saved: Tensor, *buffers: Tensor, **settings: int
) -> None:
    saved.copy_(features)  # The backward pass is given this in their place.
    for part in _few_images(features, **settings):
        buffers[-1][part] = _reassemble(_wide(features[part]), masks[part], **settings)


@supplied_if_missing
def carafe_backward(
    grad_output: Tensor, features: Tensor, masks: Tensor, *buffers: Tensor, **settings: Any
) -> None:
    reassemble = functools.partial(_reassemble, **settings)
    for part in _few_images(features, **settings):
        grads = [buffer[part] for buffer in buffers[-2:]]
        _add_gradients(reassemble, (features[part], masks[part]), grad_output[part], grads)


def _bilinear(points: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    """The four cells and weights of each ``(x, y)``, with RoIAlign's treatment of the border."""
    size = points.new_tensor([width, height])
    on_map = ((points >= -1) & (points <= size)).all(1, keepdim=True)
    points = points.where(on_map, 0).clamp(min=0).clamp(max=size - 1)
    low = points.detach().floor()
    xs, ys = torch.stack([low, (low + 1).minimum(size - 1)], 2).long().unbind(1)
    across, down = torch.stack([1 - (points - low), points - low], 2).unbind(1)
    cells, weights = ys[:, :, None] * width + xs[:, None], down[:, :, None] * across[:, None]
    return cells.flatten(1), weights.flatten(1) * on_map


def _pool_shifted_bins(input: Tensor, offset: Tensor, rois: Tensor, **settings: Any) -> Tensor:
    """RoIAlign's mean, with each bin moved by its offset times ``gamma`` times its RoI's size."""
    images, channels, height, width = input.shape
    rows, columns, ratio = (
        settings[k] for k in ("pooled_height", "pooled_width", "sampling_ratio")
    )
    finite = rois.isfinite().all(1, keepdim=True)
    rois = (rois.double() if has_float64(rois.device) else rois.float()).where(finite, 0)
    if not ((rois[:, 0] >= 0) & (rois[:, 0] < images)).all():
        raise ValueError(
            "deform_roi_pool: the batch index of each of rois must be 0 or more and below the "
            f"batch size, {images}, got {rois[:, 0].min():g} to {rois[:, 0].max():g}"
        )
    # These are [K, bins, 2], with x before y.
    corners = rois[:, None, 1:] * settings["spatial_scale"] - 0.5
    sides = corners[..., 2:] - corners[..., :2]
    steps = sides / rois.new_tensor([columns, rows])
    places = rois.new_tensor([(x, y) for y in range(rows) for x in range(columns)])
    starts = corners[..., :2] + places * steps
    if offset.numel():
        starts = starts + settings["gamma"] * sides * offset.flatten(2).transpose(1, 2)
    grids = (torch.full_like(steps, ratio) if ratio > 0 else steps.ceil().clamp(min=0)) * finite[
        :, None
    ]
    grids, steps = (each.expand_as(starts).flatten(0, 1) for each in (grids, steps))
    if not (total := float(grids.prod(1).sum())) <= _MOST_SAMPLES:
        raise ValueError(
            f"deform_roi_pool: rois must need at most {_MOST_SAMPLES} samples, got {total:g}. "
            "Clip them to the image, or set sampling_ratio."
        )

    counts = grids.prod(1).long()
    bins, firsts = (
        torch.repeat_interleave(counts, output_size=int(total)),
        counts.cumsum(0) - counts,
    )
    numbers, grids = torch.arange(len(bins), device=bins.device) - firsts[bins], grids[bins]
    inside = (torch.stack([numbers % grids[:, 0], numbers // grids[:, 0]], 1) + 0.5) / grids
    cells, weights = _bilinear(starts.flatten(0, 1)[bins] + inside * steps[bins], height, width)
    cells = cells + rois[bins // (rows * columns), :1].long() * (height * width)
    # A bag's weighted sum never holds all the samples' channels in memory.
    means = functional.embedding_bag(
        cells.flatten(),
        input.permute(0, 2, 3, 1).reshape(-1, channels).contiguous(),
        4 * firsts,
        mode="sum",
        per_sample_weights=(weights / counts[bins, None]).flatten().to(input.dtype),
    )
    return means.view(len(rois), rows, columns, channels).permute(0, 3, 1, 2)


@supplied_if_missing
def deform_roi_pool_forward(
    input: Tensor, rois: Tensor, offset: Tensor, output: Tensor, **settings: Any
) -> None:
    output.copy_(_pool_shifted_bins(_wide(input), offset, rois, **settings))


@supplied_if_missing
def deform_roi_pool_backward(
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    *grads: Tensor,
    **settings: Any,
) -> None:
    pool = functools.partial(_pool_shifted_bins, rois=rois.detach(), **settings)
    _add_gradients(pool, (input, offset), grad_output, grads)
