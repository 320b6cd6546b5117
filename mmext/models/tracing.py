"""Telling an eager call from one that a compiler or an exporter records."""

import torch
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
