"""Comparing a kernel's result with its reference, by the error metrics of MLU-OPS."""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..spec import Args, OpSpec, Pair
from .observers import as_tuple, device_of, moved_to, unobserved

THRESHOLDS = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 1e-2}
ABSOLUTE_THRESHOLD = 1e-5
# Below 6.1e-5, float16 has fixed steps of this size, and so no relative precision.
FLOAT16_STEP = 2.0**-24


class Comparison(NamedTuple):
    """How a result ``a`` differs from the reference's ``b``.

    ``diff1`` is ``sum|a-b| / sum|b|``, ``diff2`` is ``sqrt(sum (a-b)^2 / sum b^2)``, ``diff3`` is
    ``max|a-b|``, ``diff3_rel`` is the largest relative error where ``b`` is not tiny, and ``diff4``
    is the share of unequal elements with ``a > b``. A NaN or infinity that has no match in the same
    place, or another shape, makes the first four infinite. ``error`` is the metric that was
    compared with ``threshold``. In float16 it leaves out what underflow explains.
    """

    diff1: float
    diff2: float
    diff3: float
    diff3_rel: float
    diff4: float
    passed: bool
    threshold: float
    error: float = 0.0


def severity(result: Comparison) -> tuple[bool, float]:
    """A sort key that puts the worst result last."""
    return not result.passed, result.diff2


def can_underflow(values: Iterable[Any]) -> bool:
    """Whether a tensor is in float16, the one type whose subnormal numbers training reaches."""
    return any(isinstance(v, Tensor) and v.dtype == torch.float16 for v in values)


def underflow_tolerance(pair: Pair, inputs: Args = ()) -> Tensor:
    """The error of each element that underflow explains, in a call with these ``inputs``."""
    steps = torch.zeros_like(pair.actual, dtype=torch.float64)
    if pair.rule == "relative" and can_underflow((pair.actual, *inputs)):
        # A bound that is not finite comes from such inputs, and must not excuse everything.
        steps = (steps + pair.underflow).nan_to_num(0, 0) + 1
    return steps * FLOAT16_STEP


def measure(pair: Pair, threshold: float | None = None, inputs: Args = ()) -> Comparison:
    """Measure one result. ``threshold`` replaces the one that its rule and types give.

    The threshold is that of the least precise type among the result and the call's ``inputs``: a
    float32 gradient that came through half-precision products is no finer than they are.
    """
    dtype = pair.actual.dtype
    if threshold is None:
        by_rule = {"exact": 0.0, "absolute": ABSOLUTE_THRESHOLD}
        types = [t.dtype for t in (pair.actual, *inputs) if isinstance(t, Tensor)]
        threshold = by_rule.get(pair.rule, max(THRESHOLDS.get(t, 0.0) for t in types))
        threshold = max(threshold, pair.least_threshold)
    mismatch = Comparison(math.inf, math.inf, math.inf, math.inf, 0.0, False, threshold, math.inf)
    if pair.actual.shape != pair.expected.shape:
        return mismatch

    # A kernel can do no better than the exact answer rounded to its type, overflow and underflow
    # included.
    a, b = pair.actual.double().flatten(), pair.expected.to(dtype).double().flatten()
    finite = a.isfinite() & b.isfinite()
    if not (finite | (a == b) | (a.isnan() & b.isnan())).all():
        return mismatch
    a, b = a[finite], b[finite]
    unequal = int((a != b).sum())
    if not unequal:
        return Comparison(0.0, 0.0, 0.0, 0.0, 0.0, True, threshold)

    error, size = (a - b).abs(), b.abs()
    (diff1, diff2), diff3 = _relative(error, size), float(error.max())
    large = size > (1e-4 if dtype.itemsize == 2 else 1e-6)
    diff3_rel = float((error[large] / size[large]).max()) if large.any() else 0.0
    diff4 = int((a > b).sum()) / unequal
    unexplained = (error - underflow_tolerance(pair, inputs).flatten()[finite]).clamp(min=0)
    worst = max(_relative(unexplained, size)) if pair.rule == "relative" else diff3
    return Comparison(diff1, diff2, diff3, diff3_rel, diff4, worst <= threshold, threshold, worst)


def _relative(error: Tensor, size: Tensor) -> tuple[float, float]:
    """``diff1`` and ``diff2``."""
    scale = float(size.max())
    if not scale:  # Nothing to be relative to: the mean and the root-mean-square error stand in.
        return float(error.mean()), float(error.square().mean().sqrt())
    error, size = error / scale, size / scale
    return float(error.sum() / size.sum()), float(error.norm() / size.norm())


@contextmanager
def isolated_check(device: torch.device) -> Iterator[None]:
    """Isolate a check from the autograd, autocast and observers of the run around it."""
    with unobserved(), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def check(
    spec: OpSpec,
    args: Args,
    outputs: Any,
    *,
    seed: int = 0,
    threshold: float | None = None,
    ran_on: torch.device | None = None,
) -> Comparison:
    """Compare a call's ``outputs`` with the reference, and report the worst of them.

    A large call is shrunk to a sample that ``seed`` chooses; no shared random state is used.
    mmext's references compute in float64, which TF32 does not touch. ``ran_on`` is the device of
    the call, if its tensors have been moved since.
    """
    pairs = pair_with_reference(spec, args, outputs, seed=seed, ran_on=ran_on)
    with isolated_check(device_of(args)):
        return max((measure(pair, threshold, args) for pair in pairs), key=severity)


def pair_with_reference(
    spec: OpSpec, args: Args, outputs: Any, *, seed: int | None, ran_on: torch.device | None = None
) -> Sequence[Pair]:
    """The pairs that :func:`check` measures. With no ``seed``, a large call is taken whole."""
    args = tuple(arg.detach() if isinstance(arg, Tensor) else arg for arg in args)
    actual = tuple(out.detach() for out in as_tuple(outputs))
    with isolated_check(device := device_of(args)):
        if device.type not in ("cpu", "cuda"):  # References need float64, which MPS lacks.
            args, actual = (moved_to(torch.device("cpu"), values) for values in (args, actual))
        if spec.shrink is not None and seed is not None:
            args, actual = spec.shrink(args, actual, random.Random(seed))
        expected = as_tuple(spec.reference(*args))
        pairs = spec.compare(args, actual, expected)
    if spec.follows_tf32 and (ran_on or device).type == "cuda" and _tf32_is_allowed():
        # TF32 has the ten bits of float16.
        least = THRESHOLDS[torch.float16]
        return [
            p._replace(least_threshold=least) if p.actual.dtype == torch.float32 else p
            for p in pairs
        ]
    return pairs


def _tf32_is_allowed() -> bool:
    matmul = torch.backends.cuda.matmul
    # From torch 2.9 on, reading the older setting fails once the newer one has been used.
    precision = getattr(matmul, "fp32_precision", None)
    return matmul.allow_tf32 if precision is None else precision == "tf32"
