"""Telling a plain call from one that a compiler or an exporter records."""

import torch


def is_traced() -> bool:
    """Whether a graph is being recorded, which must not depend on caches or on tensors' values."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()
