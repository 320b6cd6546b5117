"""Fast R-CNN's RoI max pooling (Girshick, 2015)."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .runtime.dispatch import operator, register_fake
from .runtime.gradients import refuse_tangents
from .runtime.layouts import Size, pairs
from .runtime.registry import register_spec
from .spec import Args, Outputs, by_rule
from .specs import roi

_FORWARD = operator("roi_pool")
_BACKWARD = operator("roi_pool_backward")


def roi_pool(
    input: Tensor,
    rois: Tensor,
    output_size: Size,
    spatial_scale: float = 1.0,
    *,
    convention: str = "mmcv",
    return_indices: bool = False,
) -> Any:
    """The maximum of each bin of each RoI.

    The first maximum in row order wins, however negative, and a NaN wins over all. An empty bin, or
    a RoI with a field that is not finite, gives 0 and no gradient. A batch index that is out of
    range is an error on a CPU, and gives zeros on a GPU.

    Args:
        input: ``[N, C, H, W]``, contiguous or channels-last.
        rois: ``[K, 5]``, as ``(batch, x1, y1, x2, y2)``, of any floating type. The far corner is
            inclusive.
        output_size: The bins, as ``(height, width)`` or one number for both.
        spatial_scale: Cells for each unit of the RoIs.
        convention: ``'mmcv'`` lets a RoI span ``y1 * scale`` to ``(y2 + 1) * scale``, and a
            reversed one gives zeros. ``'torchvision'`` rounds the scaled corners, and makes a
            reversed RoI one cell large. They agree on integer RoIs at scale 1.
        return_indices: Also return the int64 position ``y * W + x`` of each maximum, or -1.

    Returns:
        ``[K, C, height, width]``, in the input's type and layout. With ``return_indices``, a pair
        of that and the positions, in the same shape.

    Example:
        >>> import torch
        >>> from mmext.ops import roi_pool
        >>> features = torch.arange(16.0).view(1, 1, 4, 4)
        >>> roi_pool(features, torch.tensor([[0.0, 0, 0, 3, 3]]), 2)[0, 0].tolist()
        [[5.0, 7.0], [13.0, 15.0]]
    """
    refuse_tangents("roi_pool", input)
    (size,) = pairs("roi_pool", output_size=output_size)
    output, indices = _FORWARD(input, rois, size, spatial_scale, convention)
    return (output, indices.long()) if return_indices else output


def roi_pool_nhwc(input: Tensor, rois: Tensor, output_size: Size) -> tuple[Tensor, Tensor]:
    """:func:`roi_pool` in the form that TensorFlow code has.

    Args:
        input: ``[B, H, W, C]``.
        rois: ``[K, 5]`` integers, as ``(batch, top, left, bottom, right)``. The far corner is
            inclusive, and a RoI is at least one cell large.
        output_size: The bins, as ``(height, width)`` or one number for both.

    Returns:
        The maxima, and their int64 positions in ``input.flatten()``, or -1 for an empty bin. Both
        are ``[K, height, width, C]``.
    """
    if input.dim() != 4:
        raise ValueError(
            f"roi_pool_nhwc: input must be of shape [B, H, W, C], got {[*input.shape]}"
        )
    if rois.dim() != 2 or rois.shape[1] != 5:
        raise ValueError(
            "roi_pool_nhwc: rois must be of shape [K, 5] (batch, top, left, bottom, right), "
            f"got {[*rois.shape]}"
        )
    if rois.is_floating_point() or rois.is_complex():
        raise TypeError(f"roi_pool_nhwc: rois must be of an integer type, got {rois.dtype}")
    batch, top, left, bottom, right = rois.unbind(1)
    corners = torch.stack([batch, left, top, right, bottom], 1).double()
    output, cells = roi_pool(
        input.permute(0, 3, 1, 2),
        corners,
        output_size,
        convention="torchvision",
        return_indices=True,
    )
    _, height, width, channels = input.shape
    cells = cells.permute(0, 2, 3, 1)
    flat = (batch.long().view(-1, 1, 1, 1) * (height * width) + cells) * channels
    flat = flat + torch.arange(channels, device=input.device)
    return output.permute(0, 2, 3, 1).contiguous(), flat.where(cells >= 0, -1).contiguous()


class RoIPool(nn.Module):
    """:func:`roi_pool` with its settings. Call it with the features and the RoIs.

    Args:
        output_size: The bins, as ``(height, width)`` or one number for both.
        spatial_scale: Cells for each unit of the RoIs.
        convention: ``'mmcv'`` lets a RoI span ``y1 * scale`` to ``(y2 + 1) * scale``, and a
            reversed one gives zeros. ``'torchvision'`` rounds the scaled corners, and makes a
            reversed RoI one cell large. They agree on integer RoIs at scale 1.
    """

    def __init__(
        self, output_size: Size, spatial_scale: float = 1.0, *, convention: str = "mmcv"
    ) -> None:
        super().__init__()
        (self.output_size,) = pairs("RoIPool", output_size=output_size)
        self.spatial_scale, self.convention = float(spatial_scale), convention

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:
        """Pool the features of each RoI.

        Args:
            input: ``[N, C, H, W]``, contiguous or channels-last.
            rois: ``[K, 5]``, as ``(batch, x1, y1, x2, y2)``, of any floating type. The far corner
                is inclusive.

        Returns:
            ``[K, C, height, width]``, in the input's type and layout.
        """
        return roi_pool(
            input, rois, self.output_size, self.spatial_scale, convention=self.convention
        )

    def extra_repr(self) -> str:
        return f"{self.output_size}, {self.spatial_scale}, convention={self.convention!r}"


def _fake(input: Tensor, rois: Tensor, size: Sequence[int], *_: Any) -> Outputs:
    output = roi.fake_pooled(input, rois, size)
    return output, torch.empty_like(output, dtype=torch.int32)


register_fake(_FORWARD, _fake)


roi.register_backward(_FORWARD, _BACKWARD, lambda indices, *_: ((indices,), ()))


def _spans(
    low: float, high: float, scale: float, rounded: bool, bins: int, size: int
) -> list[range]:
    """The cells of each bin along one side."""
    start, length = low * scale, (high + 1 - low) * scale
    if not math.isfinite(start + length * bins):
        return [range(0)] * bins
    if rounded:
        start, last = (
            math.copysign((abs(v) * scale + 0.5 + roi.SLACK) // 1, v) for v in (low, high)
        )
        length = max(last - start + 1, 1)
    edges = [min(max(start + i * length / bins, -1), size + 1) for i in range(bins + 1)]
    return [
        range(max(math.floor(a + roi.SLACK), 0), min(math.ceil(b - roi.SLACK), size) * (length > 0))
        for a, b in itertools.pairwise(edges)
    ]


def _reference(
    input: Tensor, rois: Tensor, size: Sequence[int], scale: float, convention: str
) -> Outputs:
    images, channels, height, width = input.shape
    output = input.new_zeros((len(rois), channels, *size), dtype=torch.float64)
    indices = torch.full_like(output, -1, dtype=torch.int32)
    for k, fields in enumerate(rois.tolist()):
        if (image := roi.image_of(fields, images)) is None:
            continue
        rounded = convention == "torchvision"
        rows = _spans(fields[2], fields[4], scale, rounded, size[0], height)
        columns = _spans(fields[1], fields[3], scale, rounded, size[1], width)
        for (i, ys), (j, xs) in itertools.product(enumerate(rows), enumerate(columns)):
            if ys and xs:
                cells = input[image, :, ys.start : ys.stop, xs.start : xs.stop].double().flatten(1)
                best = cells.argmax(1)
                output[k, :, i, j] = cells.gather(1, best[:, None])[:, 0]
                indices[k, :, i, j] = (ys[0] + best // len(xs)) * width + xs[0] + best % len(xs)
    return output, indices


def _reference_backward(
    grad: Tensor, rois: Tensor, indices: Tensor, size: Sequence[int], _: bool
) -> Tensor:
    # One cell more takes the gradients of empty bins.
    cells = size[2] * size[3]
    sums = grad.new_zeros((size[0], size[1], cells + 1), dtype=torch.float64)
    targets = indices.long().where((indices >= 0) & (indices < cells), cells).flatten(2)
    for k, fields in enumerate(rois.tolist()):
        if (image := roi.image_of(fields, size[0])) is not None:
            sums[image].scatter_add_(1, targets[k], grad[k].double().flatten(1))
    return sums[..., :cells].reshape(size)


def _samples(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    return roi.with_settings(
        roi.sample_calls(dtype, device, rotated=False), ("mmcv",), ("torchvision",)
    )


def _samples_backward(dtype: torch.dtype, device: torch.device) -> Iterator[Args]:
    for args in _samples(dtype, device):
        yield roi.backward_sample(args, _reference(*args)[1:], ())


register_spec(
    _FORWARD,
    reference=_reference,
    cost=lambda input, rois, size, *_: roi.cost(input, rois, size, flops=1, record_bytes=4),
    samples=_samples,
    compare=by_rule("exact"),
    shrink=roi.shrink,
)
register_spec(
    _BACKWARD,
    reference=_reference_backward,
    cost=lambda *args: roi.cost_backward(args, flops=1),
    samples=_samples_backward,
    shrink=roi.shrink_backward,
)
