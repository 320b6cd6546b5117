"""The specs of torch's own operators, and how their calls in the dispatcher map onto them."""

from collections.abc import Callable
from typing import Any

import torch

from ...runtime.registry import register_internal
from ...spec import Args, OpSpec
from ..convolution import backward_spec, convolve, forward_spec, gradients
from . import norms, products, softmax

_SETTINGS = ("conv", "matmul")  # Some convolutions are computed as matrix products.
SPECS: dict[tuple[str, str], OpSpec] = {
    (spec.name, spec.direction): spec
    for spec in (
        forward_spec("aten.convolution", convolve, settings=_SETTINGS),
        backward_spec("aten.convolution", gradients, settings=_SETTINGS),
        *products.SPECS,
        *norms.SPECS,
        *softmax.SPECS,
    )
}
register_internal(*SPECS.values())


def _product(*args: Any, beta: float = 1, alpha: float = 1) -> Args:
    added = args[0] if len(args) == 3 else None
    if added is not None and not beta:  # It is not read, and may be uninitialised.
        added = added.new_zeros(())
    return *args[-2:], added, beta, alpha


def _batch_norm(*args: Any) -> Args:
    input, weight, bias, mean, variance, training, _, eps = args
    return input, weight, bias, *((None, None) if training else (mean, variance)), None, eps


def _batch_norm_backward(*args: Any) -> Args:
    grad, input, weight, stored_mean, variance, mean, rstd, training, eps, wanted = args
    if not training:
        mean, rstd = (
            stored_mean,
            (variance.float() if variance.itemsize < 4 else variance).add(eps).rsqrt(),
        )
    return grad, input, weight, mean, rstd, None, not training, wanted


# By operator: its spec's name, and a function from its arguments to the spec's.
_READERS: dict[str, tuple[str, Callable[..., Args]]] = {
    "convolution": ("convolution", lambda *a: (*a[:3], a[3:])),
    "convolution_backward": ("convolution", lambda *a: (*a[:3], a[4:10], a[10])),
    **{name: (name, _product) for name in ("mm", "addmm", "bmm", "baddbmm")},
    "native_batch_norm": ("batch_norm", _batch_norm),
    "native_batch_norm_backward": ("batch_norm", _batch_norm_backward),
    "cudnn_batch_norm": ("batch_norm", _batch_norm),
    "cudnn_batch_norm_backward": (
        "batch_norm",
        lambda input, grad, *a: _batch_norm_backward(grad, input, *a[:5], True, a[5], [True] * 3),
    ),
    "native_group_norm": ("group_norm", lambda *a: (*a[:3], None, None, *a[6:])),
    "native_group_norm_backward": (
        "group_norm",
        lambda *a: (*a[:2], a[4], *a[2:4], a[8], False, a[9]),
    ),
    "native_layer_norm": ("layer_norm", lambda *a: (a[0], *a[2:4], None, None, a[1], a[4])),
    "native_layer_norm_backward": (
        "layer_norm",
        lambda *a: (*a[:2], a[5], *a[3:5], a[2], False, a[7]),
    ),
    "_softmax": ("softmax", lambda *a: a[:2]),
    "_softmax_backward_data": ("softmax", lambda *a: a[:3]),
    "_log_softmax": ("log_softmax", lambda *a: a[:2]),
    "_log_softmax_backward_data": ("log_softmax", lambda *a: a[:3]),
}
READERS = {
    getattr(torch.ops.aten, operator).default: (f"aten.{name}", read)
    for operator, (name, read) in _READERS.items()
}
