"""Falling back to an operator's reference in place of its kernel."""

from typing import Any

import torch
from torch import Tensor

from mmext.ops.runtime.observers import OpCall, as_tuple, device_of
from mmext.ops.spec import no_reference
from mmext.utils import UserError

from ..base.optimizers import each_wrapper, scales_loss
from ..base.overhead import hook_overhead
from ..nan.tracer import floats_in
from .call_sampler import Kernel


class Fallback:
    """An observer that replaces the outputs of the kernels in ``kernels``.

    The kernel still runs, since the caller or a compiled graph counts on its outputs' types and
    layouts.
    """

    def __init__(self) -> None:
        self.kernels: set[Kernel] = set()

    def replaces(self, call: OpCall) -> bool:
        spec = call.spec
        return (spec.name, spec.direction) in self.kernels and spec.reference is not no_reference

    def __call__(self, call: OpCall) -> None:
        if not self.replaces(call):
            return
        # A user's kernel that is made of torch's operators gets its gradient from autograd.
        differentiable = any(output.requires_grad for output in call.outputs)
        with (
            hook_overhead(waits_for_gpu=True),
            torch.set_grad_enabled(differentiable),
            torch.autocast(device_of(call.args).type, enabled=False),
        ):
            try:
                expected = as_tuple(call.spec.reference(*call.args))
            except Exception as error:
                raise UserError(
                    f"{call.spec.name} {call.spec.direction} fell back to its reference, which "
                    f"failed on a whole call: {type(error).__name__}: {error}. References need "
                    "far more memory than kernels. Use smaller images or batches."
                ) from error
            call.outputs = tuple(map(_in_place_of, call.outputs, expected))


class StepRescue:
    """Undoes what a kernel's NaN did to a step that has not reached the optimiser yet."""

    def __init__(self, model: torch.nn.Module, optim_wrapper: Any) -> None:
        self._model, self._wrappers = model, each_wrapper(optim_wrapper)
        self._buffers: list[Tensor] = []

    def keep(self) -> None:
        """Copy the running statistics before a step."""
        self._buffers = [buffer.detach().clone() for buffer in self._float_buffers()]

    def drop_step(self) -> None:
        for buffer, before in zip(self._float_buffers(), self._buffers, strict=True):
            buffer.detach().copy_(before)
        for wrapper in self._wrappers:
            if not scales_loss(wrapper):  # A scaler skips the update by itself.
                wrapper.optimizer.zero_grad(set_to_none=True)

    def _float_buffers(self) -> list[Tensor]:
        return floats_in(list(self._model.buffers()))


def _in_place_of(output: Tensor, expected: Tensor) -> Tensor:
    if output.shape != expected.shape:
        return expected.to(output.device, output.dtype).contiguous()
    return torch.empty_like(output).copy_(expected)
