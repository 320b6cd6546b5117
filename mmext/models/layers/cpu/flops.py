"""``FlopCounterMode`` gets the plain convolution's count, so a model's is the same anywhere."""

from collections.abc import Callable
from typing import Any

from torch.utils.flop_counter import flop_registry, register_flop_formula

from mmext.ops.kernels import layers

_FLOPS: dict[Any, Callable[..., int]] = {
    layers.convolution: lambda _, weight, *rest, out_shape: (
        2 * out_shape.numel() * weight[1:].numel()
    ),
    layers.convolution_backward_input: lambda grad, weight, *_, **__: (
        2 * grad.numel() * weight[1:].numel()
    ),
    layers.convolution_backward_weight: lambda grad, *_, out_shape: (
        2 * grad.numel() * out_shape[1:].numel()
    ),
}
for _overload, _formula in _FLOPS.items():
    register_flop_formula(_overload.overloadpacket)(_formula)
    # torch 2.4 files a formula under the overload, and looks for it under the operator.
    if _overload in flop_registry:
        flop_registry[_overload.overloadpacket] = flop_registry[_overload]
