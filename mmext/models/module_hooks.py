"""Telling whether a module must be called, or may be replaced by a fused operation."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, nn


def has_hooks(module: nn.Module) -> bool:
    """Whether the module has a forward or backward hook, which runs only if it is called."""
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


_fused_watchers: list[Callable[..., Tensor]] = []


def run_fused(layers: Sequence[nn.Module], run: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Give ``run(x)``, which does the work of these layers and calls none of them."""
    return _fused_watchers[-1](layers, run, x) if _fused_watchers else run(x)


def is_watching_fused() -> bool:
    """Whether a watcher is to see every layer's result, but for those of :func:`run_fused`."""
    return bool(_fused_watchers)


@contextmanager
def watching_fused(watcher: Callable[..., Tensor]) -> Iterator[None]:
    """Hand each call of :func:`run_fused` in a block to ``watcher``, with the same arguments."""
    _fused_watchers.append(watcher)
    try:
        yield
    finally:
        _fused_watchers.pop()
