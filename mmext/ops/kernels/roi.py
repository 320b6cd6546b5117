"""The checks, layouts and types that all RoI operators have in common."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.checks import INT32_MAX, bad_value, expect_floating, expect_positive, expect_shape
from ..runtime.layouts import is_channels_last
from ..runtime.library import Entry, on_gpu
from ..runtime.tensors import (
    CHANNELS_LAST,
    PLANAR,
    as_map,
    compute_type,
    dense,
    new_map,
    new_tensor,
)

# As many as Pyramid in csrc/common/roi.h has room for.
MOST_LEVELS = 8
_NO_LEVEL = (None, 0, 0, 0.0)
_ROOM_BYTES = Entry("roi_room_bytes")
_MOST_BINS = 1 << 15
_FIELDS = {5: "batch, x1, y1, x2, y2", 6: "batch, cx, cy, w, h, angle"}


def expect_map_size(argument: str, size: Sequence[int]) -> None:
    if len(size) != 4 or size[0] < 0 or min(size[1:]) <= 0 or size[2] * size[3] > INT32_MAX:
        expected = f"of shape [N, C, H, W], with channels and 1 to {INT32_MAX} cells"
        raise bad_value(argument, expected, size)


class RoICall:
    """One call's RoIs and sizes. ``size`` is that of the features, or of a pyramid's first level.

    ``channels_last`` is the layout of the features, which their gradient and the results share.
    ``words`` is what every RoI entry takes first: ``Shape`` of ``csrc/common/roi.h``, and the RoIs.
    """

    def __init__(
        self,
        columns: int,
        size: Sequence[int],
        channels_last: bool,
        rois: Tensor,
        bins: Sequence[int],
    ) -> None:
        expect_map_size("input", size)
        if rois.dim() != 2 or rois.shape[1] != columns:
            raise bad_value("rois", f"of shape [K, {columns}] ({_FIELDS[columns]})", rois.shape)
        expect_floating("rois", rois)
        if len(bins) != 2 or min(bins) <= 0 or max(bins) > _MOST_BINS:
            raise bad_value("output_size", f"two integers from 1 to {_MOST_BINS}", bins)

        self.bins = bins
        self.count, self.channels = rois.shape[0], size[1]
        self.rois, self.on_gpu = dense(rois, torch.float64), on_gpu(rois)
        self.words = (*size[:2], self.count, *bins, columns, not channels_last, self.rois)
        self._layout = CHANNELS_LAST if channels_last else PLANAR
        # The CPU's kernels read a cell's channels as vectors. A GPU's take either layout.
        self._map_layout = self._layout if self.on_gpu else CHANNELS_LAST

    @classmethod
    def for_forward(
        cls, columns: int, input: Tensor, rois: Tensor, bins: Sequence[int]
    ) -> "RoICall":
        expect_floating("input", input)
        return cls(columns, tuple(input.shape), is_channels_last(input), rois, bins)

    @classmethod
    def for_backward(
        cls,
        columns: int,
        grad_output: Tensor,
        rois: Tensor,
        size: Sequence[int],
        channels_last: bool,
    ) -> "RoICall":
        if grad_output.dim() != 4:
            raise bad_value("grad_output", "of shape [K, C, height, width]", grad_output.shape)
        expect_floating("grad_output", grad_output)
        call = cls(columns, size, channels_last, rois, grad_output.shape[2:])
        call.expect_pooled("grad_output", grad_output, call.channels)
        return call

    def expect_pooled(self, argument: str, tensor: Tensor, channels: int) -> None:
        expect_shape(argument, tensor, (self.count, channels, *self.bins))

    def new_pooled(self, channels: int, dtype: torch.dtype) -> Tensor:
        """An empty pooled tensor."""
        return new_map(self.rois, (self.count, channels, *self.bins), self._layout, dtype)

    def to_layout(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """A pooled tensor or a gradient, dense in the layout of the features."""
        return as_map(tensor, dtype, self._layout)

    def workspace(self) -> Tensor | None:
        """Scratch memory for what a GPU computes once for each RoI."""
        if not self.on_gpu:
            return None
        size = _ROOM_BYTES(self.rois, on_cpu=True)
        return new_tensor(self.rois, self.count, size, dtype=torch.uint8)

    def forward(
        self,
        inputs: Sequence[Tensor],
        scales: Sequence[float],
        kernel: Callable[..., Any],
        *rest: Any,
        levels: Tensor | None = None,
    ) -> Tensor:
        """Run an entry that takes the words, a pyramid, the output and ``rest``."""
        for scale in scales:
            expect_positive("spatial_scale", scale)
        output = self.new_pooled(self.channels, self._kernel_type(inputs[0]))
        if self.count:
            maps = [as_map(input, output.dtype, self._map_layout) for input in inputs]
            kernel(output, *self.words, *_pyramid(maps, scales, levels), output, *rest)
        return self.to_layout(output, inputs[0].dtype)

    def backward(
        self,
        grad_output: Tensor,
        sizes: Sequence[Sequence[int]],
        scales: Sequence[float],
        kernel: Callable[..., Any],
        *rest: Any,
        levels: Tensor | None = None,
        of_maximum: bool = False,
    ) -> list[Tensor]:
        """The same for each level's gradient. That of a maximum is summed in the pooled layout."""
        for scale in scales:
            expect_positive("spatial_scale", scale)
        layout, dtype = self._layout if of_maximum else self._map_layout, compute_type(grad_output)
        sums = [new_map(grad_output, size, layout, dtype).zero_() for size in sizes]
        if self.count:
            grad = self.to_layout(grad_output, self._kernel_type(grad_output))
            ordered = torch.are_deterministic_algorithms_enabled()
            kernel(grad, *self.words, *_pyramid(sums, scales, levels), grad, ordered, *rest)
        return [self.to_layout(level, grad_output.dtype) for level in sums]

    def _kernel_type(self, tensor: Tensor) -> torch.dtype:
        return tensor.dtype if self.on_gpu else compute_type(tensor)


def _pyramid(maps: Sequence[Tensor], scales: Sequence[float], levels: Tensor | None) -> list[Any]:
    """The words of a ``Pyramid``."""
    words: list[Any] = [levels, len(maps)]
    for level, scale in zip(maps, scales, strict=True):
        _, _, height, width = level.shape
        words += level, height, width, scale
    words += _NO_LEVEL * (MOST_LEVELS - len(maps))
    return words
