"""RiRoIAlign is rotated RoIAlign, and then a cyclic shift of the orientation channels."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..runtime.checks import bad_value
from ..runtime.dispatch import define
from ..runtime.library import Entry
from . import roi_align
from .roi import RoICall

_TURN = Entry("riroi_align_turn")
_MOST_ORIENTATIONS = 1 << 16
_SETTINGS = "float spatial_scale, int num_samples, int num_orientations, bool clockwise"


def _checked_settings(
    call: RoICall, samples: int, orientations: int, clockwise: bool
) -> tuple[int, tuple[Any, ...]]:
    """The orientations, and what RoIAlign's entries take last."""
    settings = roi_align.checked_settings(samples, False, clockwise, "num_samples")
    if not 0 < orientations <= _MOST_ORIENTATIONS or call.channels % orientations:
        expected = f"a divisor of the {call.channels} channels, up to {_MOST_ORIENTATIONS}"
        raise bad_value("num_orientations", expected, orientations)
    return orientations, (*settings, None, call.workspace())


@define(
    f"riroi_align_rotated(Tensor input, Tensor rois, int[2] output_size, {_SETTINGS}) -> Tensor",
    differentiable=True,
)
def forward(
    input: Tensor, rois: Tensor, bins: Sequence[int], scale: float, *settings: Any
) -> Tensor:
    call = RoICall.for_forward(6, input, rois, bins)
    orientations, rest = _checked_settings(call, *settings)

    def pool_and_shift(like: Tensor, *args: Any) -> None:
        *words, output = args
        # Only the CPU's kernel can shift in place.
        pooled = call.new_pooled(call.channels, output.dtype) if call.on_gpu else output
        roi_align.FORWARD(like, *words, pooled, *rest)
        _TURN(like, *call.words, orientations, False, pooled, output)

    return call.forward([input], [scale], pool_and_shift)


@define(
    "riroi_align_rotated_backward(Tensor grad_output, Tensor rois, SymInt[] input_size, "
    f"bool channels_last, {_SETTINGS}) -> Tensor"
)
def backward(
    grad_output: Tensor,
    rois: Tensor,
    size: Sequence[int],
    channels_last: bool,
    scale: float,
    *settings: Any,
) -> Tensor:
    call = RoICall.for_backward(6, grad_output, rois, size, channels_last)
    orientations, rest = _checked_settings(call, *settings)

    def shift_and_scatter(like: Tensor, *args: Any) -> None:
        *words, grad, ordered = args
        turned = call.new_pooled(call.channels, grad.dtype)
        _TURN(like, *call.words, orientations, True, grad, turned)
        roi_align.BACKWARD(like, *words, turned, ordered, *rest)

    return call.backward(grad_output, [size], [scale], shift_and_scatter)[0]
