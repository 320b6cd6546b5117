"""Small tensors that are copied to a device once. ``new_tensor`` waits for a GPU each time."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from mmext.utils.devices import to_device

from .tracing import is_traced, is_transformed


def constant(values: Sequence[float], like: Tensor) -> Tensor:
    """Give ``like.new_tensor(values)``. The caller must not change it."""
    if is_traced() or is_transformed():
        return like.new_tensor(values)
    return _cached(tuple(values), like.dtype, like.device)


@functools.lru_cache(maxsize=256)
def _cached(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    # Autograd could not save a tensor that was made in inference mode.
    with torch.inference_mode(False):
        return to_device(torch.tensor(values, dtype=dtype, device="cpu"), device)
