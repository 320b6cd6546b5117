"""The checks, layouts and types that all RoI operators have in common."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..layouts import is_channels_last
from ..runtime.checks import INT32_MAX, bad_value, expect_floating, expect_shape
from ..runtime.library import on_gpu
from ..runtime.tensors import CHANNELS_LAST, PLANAR, as_map, compute_type, dense, new_map

_MOST_BINS = 1 << 15
_FIELDS = {5: "batch, x1, y1, x2, y2", 6: "batch, cx, cy, w, h, angle"}


class RoICall:
    """One call's RoIs and sizes.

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
        if len(size) != 4 or size[0] < 0 or min(size[1:]) <= 0 or size[2] * size[3] > INT32_MAX:
            expected = f"of shape [N, C, H, W], with channels and 1 to {INT32_MAX} cells"
            raise bad_value("input", expected, size)
        if rois.dim() != 2 or rois.shape[1] != columns:
            raise bad_value("rois", f"of shape [K, {columns}] ({_FIELDS[columns]})", rois.shape)
        expect_floating("rois", rois)
        if len(bins) != 2 or min(bins) <= 0 or max(bins) > _MOST_BINS:
            raise bad_value("output_size", f"two integers from 1 to {_MOST_BINS}", bins)

        self.size, self.bins = size, bins
        self.count, self.channels = rois.shape[0], size[1]
        self.rois, self.on_gpu = dense(rois, torch.float64), on_gpu(rois)
        planar = not channels_last and not self.on_gpu
        self.words = (*size, self.count, *bins, columns, planar, self.rois)
        self._layout = CHANNELS_LAST if channels_last else PLANAR
        self._kernel_layout = PLANAR if planar else CHANNELS_LAST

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
        """An empty pooled tensor in the kernels' layout."""
        return new_map(self.rois, (self.count, channels, *self.bins), self._kernel_layout, dtype)

    def staged(self, pooled: Tensor, dtype: torch.dtype) -> Tensor:
        """A given pooled tensor in the kernels' layout."""
        return as_map(pooled, dtype, self._kernel_layout)

    def result(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """What a kernel wrote, in the layout of the features."""
        return as_map(tensor, dtype, self._layout)

    def forward(self, input: Tensor, kernel: Callable[..., Any], *rest: Any) -> Tensor:
        """Run an entry that takes the words, the map, the output and ``rest``."""
        output = self.new_pooled(self.channels, self._kernel_type(input))
        if self.count:
            features = as_map(input, output.dtype, CHANNELS_LAST)
            kernel(output, *self.words, features, output, *rest)
        return self.result(output, input.dtype)

    def backward(
        self, grad_output: Tensor, kernel: Callable[..., Any], *rest: Any, of_maximum: bool = False
    ) -> Tensor:
        """The same for the features' gradient. That of a maximum is summed in the pooled layout."""
        layout = self._kernel_layout if of_maximum else CHANNELS_LAST
        sums = new_map(grad_output, self.size, layout, compute_type(grad_output)).zero_()
        if self.count:
            grad = self.staged(grad_output, self._kernel_type(grad_output))
            ordered = torch.are_deterministic_algorithms_enabled()
            kernel(grad, *self.words, grad, sums, ordered, *rest)
        return self.result(sums, grad_output.dtype)

    def _kernel_type(self, tensor: Tensor) -> torch.dtype:
        return tensor.dtype if self.on_gpu else compute_type(tensor)
