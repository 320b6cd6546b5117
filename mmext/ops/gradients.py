"""What the operators that have a backward pass share."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor


def refuse_double_backward(backward_op: Any) -> None:
    def refuse(ctx: Any, *grads: Tensor) -> NoReturn:
        name = backward_op.name().removeprefix("mmext::").removesuffix("_backward")
        raise NotImplementedError(
            f"{name}: gradients of gradients are not supported. Keep this operator out of the "
            "part of the model that is differentiated twice."
        )

    torch.library.register_autograd(backward_op, refuse)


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
