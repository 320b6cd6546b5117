"""The deformable convolutions, plain and modulated."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...runtime.checks import bad_value
from ...runtime.dispatch import define
from ...runtime.library import on_gpu
from ...runtime.tensors import cast, layout_of, new_map, new_tensor
from . import cpu, gpu
from .checks import check, expect_shape, expect_type_of_input
from .slabs import Maps

_SETTINGS = "int[2] stride, int[2] padding, int[2] dilation, int groups, int deform_groups"


@define(
    f"deform_conv2d(Tensor input, Tensor offset, Tensor weight, {_SETTINGS}) -> Tensor",
    differentiable=True,
)
def plain(input: Tensor, offset: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    return forward(input, offset, None, weight, None, *settings)


@define(
    "deform_conv2d_backward(Tensor grad_output, Tensor input, Tensor offset, Tensor weight, "
    f"{_SETTINGS}, bool[3] output_mask) -> (Tensor, Tensor, Tensor)"
)
def plain_backward(
    grad_output: Tensor, input: Tensor, offset: Tensor, weight: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    *settings, output_mask = rest
    wanted = [*_flags(output_mask, 3), False]
    wanted.insert(2, False)
    grads = backward(grad_output, input, offset, None, weight, *settings, wanted)
    return grads[0], grads[1], grads[3]


@define(
    "modulated_deform_conv2d(Tensor input, Tensor offset, Tensor mask, Tensor weight, "
    f"Tensor? bias, {_SETTINGS}) -> Tensor",
    differentiable=True,
)
def forward(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    *settings: Any,
) -> Tensor:
    layout = check(input, offset, mask, weight, *settings)
    if bias is not None:
        expect_shape("bias", bias, (layout.filters,), "one per filter")
        expect_type_of_input("bias", bias, input)
    output = new_map(input, layout.output_shape(input), layout_of(input))
    back_end = gpu if on_gpu(input) else cpu
    back_end.forward(layout, Maps(input, offset, mask, output), weight, bias)
    return output


@define(
    "modulated_deform_conv2d_backward(Tensor grad_output, Tensor input, Tensor offset, "
    f"Tensor mask, Tensor weight, {_SETTINGS}, bool[5] output_mask) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def backward(
    grad_output: Tensor,
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    *rest: Any,
) -> tuple[Tensor, ...]:
    """The gradients of input, offset, mask, weight and bias. An unwanted one has no elements."""
    *settings, output_mask = rest
    wants_input, wants_offset, wants_mask, wants_weight, wants_bias = _flags(output_mask, 5)
    layout = check(input, offset, mask, weight, *settings)
    expect_shape("grad_output", grad_output, layout.output_shape(input), "that of the output")

    of_maps = (
        new_map(input, input.shape, layout_of(input)) if wants_input else None,
        new_tensor(offset, *offset.shape) if wants_offset else None,
        new_tensor(mask, *mask.shape) if wants_mask and mask is not None else None,
    )
    back_end = gpu if on_gpu(input) else cpu
    sums = back_end.backward(
        layout,
        Maps(input, offset, mask, None, grad_output, *of_maps),
        weight if wants_input or wants_offset or wants_mask else None,
        wants_weight,
        wants_bias,
    )
    grads = (*of_maps, *(None if grad is None else cast(grad, input.dtype) for grad in sums))
    return tuple(new_tensor(input, 0) if grad is None else grad for grad in grads)


def _flags(output_mask: Sequence[bool], count: int) -> Sequence[bool]:
    if len(output_mask) != count:
        raise bad_value("output_mask", f"{count} flags", output_mask)
    return output_mask
