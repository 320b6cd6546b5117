"""The specs of torch's batch, group and layer norms, which differ only in what shares a mean.

A forward call is ``(input, weight, bias, mean, variance, form, eps)``, with statistics only if they
are stored. A backward call is ``(grad, input, weight, mean, rstd, form, stored, wanted)``, where
``rstd`` is one over the deviation. ``form`` is ``None`` for a batch norm, a group norm's number of
groups, or a layer norm's shape.
"""

import math
import random
from typing import Any

import torch
from torch import Tensor

from ...runtime.layouts import is_channels_last
from ...spec import Args, Outputs
from ..convolution import only_wanted
from ..rounding import against_terms, part, size_of_sum
from .base import CUT_ELEMENTS, checked_spec

Form = int | list[int] | None
_ATEN = torch.ops.aten
# A CPU adds a weight's terms one by one. With this many, the error is relative to all of them.
_DRIFTS_FROM = 10_000


class _Grid:
    """Lays a call's tensors out as images, groups, a group's channels, and cells, in float64."""

    def __init__(self, input: Tensor, form: Form) -> None:
        if isinstance(form, list):
            self.shape = (input.numel() // math.prod(form), 1, math.prod(form), 1)
        else:
            groups = form or input.size(1)
            self.shape = (len(input), groups, input.size(1) // groups, input.shape[2:].numel())
        self.shared = (0, 2, 3) if form is None else (2, 3)

    def map(self, tensor: Tensor) -> Tensor:
        return tensor.double().reshape(self.shape)

    def weight(self, tensor: Tensor | None, default: float) -> Any:
        return default if tensor is None else tensor.double().reshape(*self.shape[1:3], 1)

    def statistic(self, tensor: Tensor) -> Tensor:
        return tensor.double().reshape(-1, self.shape[1], 1, 1)

    def mean(self, values: Tensor) -> Tensor:
        return values.mean(self.shared, keepdim=True)


def normalise(*args: Any) -> tuple[Tensor, Tensor]:
    """The result, and the size of its terms."""
    input, weight, bias, mean, variance, form, eps = args
    grid = _Grid(input, form)
    x, scale, shift = grid.map(input), grid.weight(weight, 1), grid.weight(bias, 0)
    centre = grid.mean(x) if mean is None else grid.statistic(mean)
    spread = grid.mean((x - centre).square()) if mean is None else grid.statistic(variance)
    rstd = (spread + eps).rsqrt()
    normal, terms = (x - centre) * rstd, (x.abs() + centre.abs()) * rstd
    if mean is None:  # Some kernels take the variance as a difference of two mean squares.
        terms = size_of_sum(terms.square(), normal * (centre * rstd).square())
    results = normal * scale + shift, terms * abs(scale) + abs(shift)
    return results[0].view(input.shape), results[1].view(input.shape)


def gradients(*args: Any, sizes: bool = False) -> Outputs:
    """The gradients, or with ``sizes`` the size of their terms."""
    grad, input, weight, mean, rstd, form, stored, wanted = args
    grid = _Grid(input, form)
    g, x, centre, rstd = grid.map(grad), grid.map(input), *map(grid.statistic, (mean, rstd))
    normal, scaled, sign = (x - centre) * rstd, g * grid.weight(weight, 1), -1
    if sizes:
        normal, scaled, sign = (x.abs() + centre.abs()) * rstd, scaled.abs(), 1
    if not stored:
        scaled = scaled + sign * (grid.mean(scaled) + normal * grid.mean(scaled * normal))

    def total(terms: Tensor) -> Tensor:
        if sizes:
            drifting = min(terms[:, 0, 0].numel() / _DRIFTS_FROM, 1)
            return terms.square().sum((0, 3)).sqrt() + drifting * terms.abs().sum((0, 3))
        return terms.sum((0, 3))

    sums = (total(t).reshape(form if isinstance(form, list) else -1) for t in (g * normal, g))
    return only_wanted([(scaled * rstd).view(input.shape), *sums], wanted, g)


def _kernel(*args: Any) -> Tensor:
    input, weight, bias, mean, variance, form, eps = args
    if form is None:
        return torch.batch_norm(input, weight, bias, mean, variance, mean is None, 0.0, eps, True)
    norm: Any = torch.layer_norm if isinstance(form, list) else torch.group_norm
    return norm(input, form, weight, bias, eps)


def _backward_kernel(*args: Any) -> Outputs:
    grad, input, weight, mean, rstd, form, stored, wanted = args
    if form is None:
        statistics = (mean, rstd**-2, None, None) if stored else (None, None, mean, rstd)
        rest = *statistics, not stored, 0.0, wanted
        grads = _ATEN.native_batch_norm_backward(grad, input, weight, *rest)
    elif isinstance(form, list):  # Only the bias's shape and type are read.
        rest = form, mean.contiguous(), rstd.contiguous(), weight, weight, wanted
        grads = _ATEN.native_layer_norm_backward(grad, input, *rest)
    else:
        layout = torch.channels_last if is_channels_last(input) else torch.contiguous_format
        maps = (tensor.contiguous(memory_format=layout) for tensor in (grad, input))
        rest = *input.shape[:2], input.shape[2:].numel(), form, wanted
        grads = _ATEN.native_group_norm_backward(
            *maps, mean.contiguous(), rstd.contiguous(), weight, *rest
        )
    return only_wanted(grads, wanted, grad)


def _few_groups(input: Tensor, form: int | None, rng: random.Random) -> tuple[slice, slice, Form]:
    """Some groups, their channels and their form. In a batch norm each channel is a group."""
    count = form or input.size(1)
    groups = part(count, max(CUT_ELEMENTS * count // input.numel(), 1), rng)
    width = input.size(1) // count
    channels = slice(groups.start * width, groups.stop * width)
    return groups, channels, form and groups.stop - groups.start


def _at(tensor: Tensor | None, index: slice) -> Any:
    return None if tensor is None else tensor.flatten()[index]


def _shrink(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
    (input, *vectors, form, eps), (output,) = args, outputs
    if isinstance(form, list):
        input, output = input.reshape(-1, *form), output.reshape(-1, *form)
        rows = part(len(input), max(CUT_ELEMENTS // math.prod(form), 1), rng)
        return (input[rows], *args[1:]), (output[rows],)
    _, channels, form = _few_groups(input, form, rng)
    cut = input[:, channels], *(_at(vector, channels) for vector in vectors), form, eps
    return cut, (output[:, channels],)


def _shrink_backward(args: Args, outputs: Outputs, rng: random.Random) -> tuple[Args, Outputs]:
    grad, input, weight, mean, rstd, form, stored, wanted = args
    if input.numel() <= CUT_ELEMENTS:
        return args, outputs
    if not isinstance(form, list):
        groups, channels, form = _few_groups(input, form, rng)
        maps, statistics = (
            (grad[:, channels], input[:, channels]),
            (mean[..., groups], rstd[..., groups]),
        )
        cut = *maps, _at(weight, channels), *statistics, form, stored, wanted
        first = outputs[0][:, channels] if wanted[0] else outputs[0]
        return cut, (first, *(output[channels] for output in outputs[1:]))

    # A layer norm's input gradient needs whole rows, and the others need whole columns.
    width, nothing = math.prod(form), grad.new_empty(0)
    grad, input, mean, rstd = (t.reshape(mean.numel(), -1) for t in (grad, input, mean, rstd))
    if wanted[0] and not (any(wanted[1:]) and rng.random() < 0.5):
        rows = part(len(input), max(CUT_ELEMENTS // width, 1), rng)
        tensors = grad[rows], input[rows], _at(weight, slice(None)), mean[rows], rstd[rows]
        first = outputs[0].reshape(-1, width)[rows]
        return (*tensors, [width], stored, [True, False, False]), (first, nothing, nothing)
    few = part(width, max(CUT_ELEMENTS // len(input), 1), rng)
    tensors = grad[:, few], input[:, few], _at(weight, few), mean, rstd
    cut = *tensors, [few.stop - few.start], stored, [False, *wanted[1:]]
    return cut, (nothing, *(_at(output, few) for output in outputs[1:]))


def _length(input: Tensor, form: Form) -> int:
    """The terms of a mean."""
    grid = _Grid(input, form)
    return math.prod(grid.shape[axis] for axis in grid.shared)


def _forward_length(*args: Any) -> int:
    return _length(args[0], args[5]) if args[3] is None else 0


def _backward_length(*args: Any) -> int:
    images, _, _, cells = _Grid(args[1], args[5]).shape
    terms = images * cells * any(args[7][1:])
    if isinstance(args[5], list) and args[1].is_cpu and args[1].itemsize == 2:
        # This kernel keeps its sums in the input's type, so each term rounds that much more.
        terms *= round(torch.finfo(args[1].dtype).eps / torch.finfo(torch.float32).eps)
    return max(_length(args[1], args[5]), terms)


_COMPARE = against_terms(lambda *a: normalise(*a)[1], length=_forward_length)
_COMPARE_BACKWARD = against_terms(lambda *a: gradients(*a, sizes=True), length=_backward_length)
_FORWARD = _kernel, lambda *a: normalise(*a)[0], _COMPARE
_BACKWARD = _backward_kernel, gradients, _COMPARE_BACKWARD
SPECS = [
    spec
    for name in ("batch_norm", "group_norm", "layer_norm")
    for spec in (
        checked_spec(name, "forward", *_FORWARD, _shrink),
        checked_spec(name, "backward", *_BACKWARD, _shrink_backward),
    )
]
