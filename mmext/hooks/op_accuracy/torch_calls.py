"""Seeing the calls of torch's own convolutions, matrix products, norms and softmaxes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from mmext.ops.runtime.accuracy import isolated_check
from mmext.ops.runtime.observers import OpCall, is_unobserved
from mmext.ops.runtime.timer import Timer
from mmext.ops.specs.aten import READERS, SPECS
from mmext.ops.specs.convolution import only_wanted

from ..base.layer_lookup import LayerFinder
from ..base.overhead import hook_overhead, in_hook_overhead
from ..base.watched_step import Watcher
from ..records import Site
from .precision import is_half, noise_of_sum, share_of

_ATEN = torch.ops.aten
_SUMS = {_ATEN.add.Tensor, _ATEN.add_.Tensor, _ATEN.sub.Tensor, _ATEN.sub_.Tensor}


class TorchCalls(TorchDispatchMode):
    """A context that shows those calls, in both passes and as autocast has cast them.

    Args:
        watcher: Is given each call. Outputs that it assigns are copied into the real ones.
        on_sum: Is given each addition in half precision, and the share of it that is noise.
    """

    supports_higher_order_operators = True

    def __init__(
        self,
        model: torch.nn.Module,
        watcher: Watcher,
        on_sum: Callable[[Site, float], None] | None = None,
    ) -> None:
        super().__init__()
        self._layers, self._watcher, self._on_sum = LayerFinder(model), watcher, on_sum

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise a compiled function would run eagerly here, and round differently."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_sum = func in _SUMS and self._on_sum is not None and _is_learnt_in_half(args[0])
        if not (is_sum or func in READERS) or is_unobserved() or in_hook_overhead():
            return func(*args, **kwargs)
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if not all(
            t.layout == torch.strided and not t.is_nested and not t.is_meta for t in tensors
        ):
            return func(*args, **kwargs)
        if is_sum:
            return self._add(func, args, kwargs)
        result = func(*args, **kwargs)
        if all(tensor.is_floating_point() and tensor.numel() for tensor in tensors[:2]):
            with hook_overhead(), _disable_current_modes(), isolated_check(tensors[0].device):
                self._show(func, args, kwargs, result)
        return result

    def _show(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        name, read = READERS[func]
        args = read(*args, **kwargs)
        # Only a product has the same arguments in both passes. Any other forward operator is one
        # wherever it runs, as in a second derivative or a function that checkpointing repeats.
        backward = self._in_backward_pass() if name.endswith("mm") else "backward" in func.__name__
        if isinstance(result, Tensor):
            outputs: tuple[Tensor, ...] = (result,)
        else:  # A norm's forward pass also gives its statistics, which its result depends on.
            outputs = only_wanted(result, args[-1], args[0]) if backward else (result[0],)
        direction = "backward" if backward else "forward"
        call = OpCall(SPECS[name, direction], args, outputs, Timer(torch.device("cpu")))
        self._watcher(call, Site.of(call, self._layers.layer_of(call)))
        if call.outputs is not outputs:
            for real, replacement in zip(outputs, call.outputs, strict=True):
                real.copy_(replacement)

    def _in_backward_pass(self) -> bool:
        """Activation checkpointing runs layers inside the backward pass, and those are forward."""
        return torch._C._current_autograd_node() is not None and not self._layers.innermost_module()

    def _add(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        assert self._on_sum is not None
        with hook_overhead(waits_for_gpu=True), _disable_current_modes():
            # Before the call, which may overwrite a term.
            noise = 0.0 if "alpha" in kwargs else noise_of_sum(*args)
        result: Tensor = func(*args, **kwargs)
        with hook_overhead(), _disable_current_modes():
            shapes = tuple(tuple(arg.shape) for arg in args if isinstance(arg, Tensor))
            name = f"aten.{func.overloadpacket.__name__.rstrip('_')}"
            place = self._layers.innermost_module(), shapes
            kind = str(args[0].dtype).removeprefix("torch."), str(result.device)
            self._on_sum(Site(name, "forward", *place, *kind), share_of(noise, result))
        return result


def _is_learnt_in_half(value: Any) -> bool:
    """Masks and other constants are often exact."""
    return is_half(value) and value.requires_grad
