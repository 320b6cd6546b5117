"""The arguments that both deformable convolutions share, and their validation."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ...runtime import checks
from ...runtime.checks import INT32_MAX, bad_type, bad_value, expect_floating, show


class Layout(NamedTuple):
    """As ``Layout`` in ``csrc/deform_conv/kernel.h``."""

    channels: int
    height: int
    width: int
    filters: int
    out_height: int
    out_width: int
    kernel_h: int
    kernel_w: int
    stride_h: int
    stride_w: int
    pad_h: int
    pad_w: int
    dilation_h: int
    dilation_w: int
    groups: int
    deform_groups: int

    @property
    def taps(self) -> int:
        return self.kernel_h * self.kernel_w

    @property
    def pixels(self) -> int:
        return self.out_height * self.out_width

    @property
    def weight_shape(self) -> tuple[int, int, int, int]:
        return self.filters, self.channels // self.groups, self.kernel_h, self.kernel_w

    def output_shape(self, input: Tensor) -> tuple[int, int, int, int]:
        return input.shape[0], self.filters, self.out_height, self.out_width


def expect_shape(argument: str, tensor: Tensor, shape: tuple[int, ...], meaning: str) -> None:
    checks.expect_shape(argument, tensor, shape, f" ({meaning})")
    expect_floating(argument, tensor)


def expect_type_of_input(argument: str, tensor: Tensor, input: Tensor) -> None:
    if tensor.dtype != input.dtype:
        raise bad_type(argument, f"of the type of input, {input.dtype}", tensor)


def _expect_pair(argument: str, pair: Sequence[int], least: int) -> None:
    # Within this limit no product of a setting and a size overflows.
    if len(pair) != 2 or min(pair) < least or max(pair) > INT32_MAX:
        raise bad_value(argument, f"two integers from {least} to {INT32_MAX}", pair)


def check(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    deform_groups: int,
) -> Layout:
    if input.dim() != 4:
        raise bad_value("input", "of shape [N, C, H, W]", input.shape)
    expect_floating("input", input)
    if weight.dim() != 4 or 0 in weight.shape:
        expected = "of shape [filters, C / groups, kH, kW] and not empty"
        raise bad_value("weight", expected, weight.shape)
    expect_type_of_input("weight", weight, input)
    (batch, channels, *size), (filters, group_channels, *kernel) = input.shape, weight.shape
    _expect_pair("stride", stride, 1)
    _expect_pair("padding", padding, 0)
    _expect_pair("dilation", dilation, 1)
    _expect_pair("the kernel size of weight", kernel, 1)

    if not (0 < channels <= INT32_MAX and 0 < size[0] * size[1] <= INT32_MAX):
        expected = f"a map with 1 to {INT32_MAX} channels, and as many cells"
        raise bad_value("input", expected, input.shape)
    if groups <= 0 or channels % groups or filters % groups:
        expected = f"a divisor of the {channels} channels and the {filters} filters"
        raise bad_value("groups", expected, groups)
    if deform_groups <= 0 or channels % deform_groups:
        raise bad_value("deform_groups", f"a divisor of the {channels} channels", deform_groups)
    if group_channels != channels // groups:
        expected = f"for {channels // groups} channels (those of input over groups)"
        raise bad_value("weight", expected, weight.shape)

    out = []
    for axis in (0, 1):
        span = (kernel[axis] - 1) * dilation[axis] + 1
        slack = size[axis] + 2 * padding[axis] - span
        if slack < 0:
            expected = f"with its padding at least as large as the dilated kernel ({span})"
            raise bad_value("input", expected, f"{show(input.shape)} and padding {show(padding)}")
        out.append(slack // stride[axis] + 1)
    points = deform_groups * kernel[0] * kernel[1]
    meaning = "deform_groups * kH * kW, and the output's size"
    expect_shape("offset", offset, (batch, 2 * points, *out), f"N, 2 * {meaning}")
    if mask is not None:
        expect_shape("mask", mask, (batch, points, *out), f"N, {meaning}")
    sizes = (channels, *size, filters, *out, *kernel)
    return Layout._make((*sizes, *stride, *padding, *dilation, groups, deform_groups))
