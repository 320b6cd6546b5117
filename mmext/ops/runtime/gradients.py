"""What the operators that have a backward pass share."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad


def refuse_tangents(name: str, *tensors: Tensor | None) -> None:
    """torch would silently drop a tangent, and forward-mode results would be zero."""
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
