"""Telling whether a module must be called, or may be replaced by a fused operation."""

from torch import nn


def has_hooks(module: nn.Module) -> bool:
    """Whether the module has a forward or backward hook, which runs only if it is called."""
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)
