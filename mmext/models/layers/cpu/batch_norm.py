"""A batch norm on the batch's own statistics, with the sum and the activation that follow it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from mmext.ops.runtime import observers

from . import specs


def normalise(self: Any, input: Tensor, residual: Tensor | None, activation: str) -> Tensor:
    """Give ``activation(self(input) + residual)``, and update the running statistics.

    The norm is ``self``, since that is how the hooks find the layer that a call belongs to.
    """
    tensors = input, self.weight, self.bias, residual
    output, (mean, variance) = _BatchNorm.apply(*tensors, self.eps, activation)
    count = input.numel() // input.size(1)
    # Unseen by autograd, as in torch's own norm, which may have saved them in an earlier call.
    self.running_mean.data.lerp_(mean, self.momentum)
    self.running_var.data.lerp_(variance * (count / (count - 1)), self.momentum)
    self.num_batches_tracked.add_(1)
    return output


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        output, statistics = observers.call(specs.BATCH_NORM, args)
        input, weight, bias, _, ctx.eps, ctx.activation = args
        kept = output if ctx.activation == "relu" else None
        ctx.save_for_backward(input, kept, statistics, weight, bias)
        ctx.mark_non_differentiable(statistics)
        return output, statistics

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[:4]
        if torch.is_grad_enabled():
            grads = _differentiable_gradients(ctx, grad)
        else:
            args = grad, *ctx.saved_tensors, ctx.eps, ctx.activation, needs[3]
            of_input, of_residual, (of_bias, of_weight) = observers.call(
                specs.BATCH_NORM_BACKWARD, args
            )
            grads = [of_input, of_weight, of_bias, of_residual]
        return *(g if need else None for g, need in zip(grads, needs, strict=True)), None, None


def _differentiable_gradients(ctx: Any, grad: Tensor) -> list[Tensor]:
    """Only torch's own passes have second derivatives."""
    input, output, _, *affine = ctx.saved_tensors
    tensors = [t if t.requires_grad else t.detach().requires_grad_() for t in (input, *affine)]
    result = F.batch_norm(
        tensors[0], None, None, tensors[1], tensors[2], training=True, eps=ctx.eps
    )
    if output is not None:
        grad = grad.masked_fill(output <= 0, 0)
    result = F.silu(result) if ctx.activation == "silu" else result
    return [*torch.autograd.grad(result, tensors, grad, create_graph=True), grad]
