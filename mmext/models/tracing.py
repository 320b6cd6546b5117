"""Telling an eager call from one that a compiler or an exporter records."""

from typing import Any, cast

import torch
from torch import nn
from torch.autograd import forward_ad

_RECORDING_MODES = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY)


def is_traced() -> bool:
    """Whether a graph is being recorded, which must not depend on caches or on tensors' values."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_transformed() -> bool:
    """Whether ``torch.func``, forward-mode differentiation, ``make_fx`` or fake tensors are in use.

    Each needs a rule for every operator that it meets. ``torch.compile`` cannot trace this call.
    """
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or any(torch._C._get_dispatch_mode(key) is not None for key in _RECORDING_MODES)
    )


def is_fx_child(layer: nn.Module, input: Any) -> bool:
    """Whether ``torch.fx`` is tracing a module that holds this layer."""
    return isinstance(input, torch.fx.Proxy) and getattr(input.tracer, "root", layer) is not layer


def record_as_leaf(layer: nn.Module, input: Any) -> torch.Tensor:
    """Make a layer's call one node of ``torch.fx``'s graph, as that of a layer of torch's is.

    MMEngine's ``efficient_conv_bn_eval`` needs that of whatever comes before a batch norm.
    """
    path = input.tracer.path_of_module(layer)
    return cast(torch.Tensor, input.tracer.create_proxy("call_module", path, (input,), {}))
