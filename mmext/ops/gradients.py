"""What the operators that have a backward pass share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_FORMULAS = torch.library.Library("mmext", "FRAGMENT")


def register_gradient(
    operator: Any, gradient: Callable[..., Any], save: Callable[[Any, Any, Any], None]
) -> None:
    """As ``torch.library.register_autograd``, for an operator without defaults or keywords.

    That one reads the schema anew in each call, which takes longer than a small kernel.
    """

    def forward(ctx: Any, *args: Any) -> Any:
        # The dispatch keys come last, so that needs_input_grad counts as the operator does.
        inputs, keys = args[:-1], args[-1] & torch._C._after_autograd_keyset
        with torch._C._AutoDispatchBelowAutograd():
            output = operator.redispatch(keys, *inputs)
        save(ctx, inputs, output)
        return output

    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return (*gradient(ctx, *grads), None)

    passes = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    name = operator.__name__.removesuffix(".default").title().replace("_", "")
    function: Any = type(name, (torch.autograd.Function,), passes)
    _FORMULAS.impl(
        operator, lambda keys, *args: function.apply(*args, keys), "Autograd", with_keyset=True
    )


def refuse_tangents(name: str, *tensors: Tensor | None) -> None:
    """torch would drop a tangent without a word, and forward-mode results would be zero."""
    if forward_ad._current_level < 0:
        return
    if any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors):
        raise NotImplementedError(
            f"{name}: forward-mode differentiation is not supported. Use backward() or "
            "torch.autograd.grad."
        )


def gradients_by_autograd(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    grad_output: Tensor,
    wanted: Sequence[bool],
) -> tuple[Tensor, ...]:
    """A backward reference from a forward one, in float64. An unwanted gradient has no elements."""
    # Observers run beneath autograd. Leaving inference mode is the public way to bring it back.
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [
            tensor.detach().to(torch.float64, copy=True).requires_grad_(want)
            for tensor, want in zip(inputs, wanted, strict=True)
        ]
        chosen = [leaf for leaf in leaves if leaf.requires_grad]
        grad = grad_output.detach().double()
        grads = iter(torch.autograd.grad(function(*leaves), chosen, grad) if chosen else ())
    return tuple(next(grads) if want else grad.new_empty(0) for want in wanted)
