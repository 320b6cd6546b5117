"""How far rounding may move a sum whose terms cancel, in kernels that choose their own order."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.observers import as_tuple, device_of
from ..spec import Args, Compare, Outputs, Pair

# Wider than for mmext's operators: libraries transform their inputs, and round partial sums.
ALLOWED = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 3e-2}
_ALLOWED_BY_SETTING = {"tf32": ALLOWED[torch.float16], "bf16": ALLOWED[torch.bfloat16]}
# Terms of one sign build up partial sums, whose rounding grows with this share of them all.
_BUILD_UP = 0.01
# Added one by one in float32, equal terms all round one way. Flat images give such terms.
_DRIFT_PER_TERM = 2.0**-25
# Squares of larger inputs overflow in float32, and smaller results may be flushed to zero.
_LARGEST, _LEAST = 1e15, 1e-30


def part(count: int, limit: int, rng: Any) -> slice:
    """At most ``limit`` neighbours among ``range(count)``."""
    start = rng.randrange(max(count - limit, 0) + 1)
    return slice(start, min(start + limit, count))


def with_floats(change: Callable[[Tensor], Tensor], args: Args) -> Args:
    return tuple(change(a) if isinstance(a, Tensor) and a.is_floating_point() else a for a in args)


def size_of_sum(squares: Tensor, magnitudes: Tensor) -> Tensor:
    """What a sum's rounding is relative to, from the sums of its terms' squares and magnitudes."""
    return squares.sqrt() + _BUILD_UP * magnitudes.abs()


def sizes_of_products(reference: Callable[..., Any]) -> Callable[..., Outputs]:
    """For an operator whose results are sums of products of its inputs."""

    def sizes(*args: Any) -> Outputs:
        positive = with_floats(lambda tensor: tensor.double().abs(), args)
        squares = as_tuple(reference(*with_floats(torch.square, positive)))
        return tuple(map(size_of_sum, map(torch.abs, squares), as_tuple(reference(*positive))))

    return sizes


def against_terms(
    sizes: Callable[..., Any],
    products: Sequence[str] = (),
    length: Callable[..., int] = lambda *_: 0,
) -> Compare:
    """Compare relative to the terms of each result, where those are larger than the result.

    Args:
        sizes: Given a call's arguments, the size of the terms behind each element of each result.
        products: ``'conv'`` or ``'matmul'``: torch's settings that may lower float32's precision.
        length: Given a call's arguments, the most terms in a sum whose terms may be alike.
    """

    def compare(args: Args, actual: Outputs, expected: Outputs) -> list[Pair]:
        tensors = [arg for arg in args if isinstance(arg, Tensor) and arg.numel()]
        # The model has diverged, and kernels need not overflow or spread a NaN alike.
        if not all(
            float(tensor.nan_to_num(torch.inf, torch.inf, 0).abs().max()) < _LARGEST
            for tensor in tensors
        ):
            return [Pair(output, output) for output in actual]
        allowed = max(ALLOWED.get(tensor.dtype, 0.0) for tensor in (*tensors, *actual))
        if actual[0].dtype == torch.float32:
            settings = (float32_precision(device_of(args).type, kind) for kind in products)
            allowed = max([allowed, *(_ALLOWED_BY_SETTING.get(s, 0.0) for s in settings)])
        if actual[0].dtype != torch.float64:
            allowed += _DRIFT_PER_TERM * length(*args)
        return [
            Pair(a, b, least_threshold=allowed * _cancellation(b.to(a.dtype).double(), size))
            for a, b, size in zip(actual, expected, as_tuple(sizes(*args)), strict=True)
        ]

    return compare


def float32_precision(device: str, product: str) -> str:
    """``'tf32'`` or ``'bf16'`` if torch may compute a float32 ``'conv'`` or ``'matmul'`` so."""
    backends: Any = torch.backends
    library = backends.mkldnn
    if device == "cuda":
        library = backends.cudnn if product == "conv" else backends.cuda
    # From torch 2.9 on, reading the older settings fails once this one has been used.
    if setting := getattr(getattr(library, product, None), "fp32_precision", None):
        return str(setting)
    if device == "cuda":
        return "tf32" if getattr(library, product, library).allow_tf32 else "ieee"
    lowered = product == "matmul" and torch.get_float32_matmul_precision() == "medium"
    return "bf16" if lowered else "ieee"


def _cancellation(result: Tensor, size: Tensor) -> float:
    """How many times larger the terms are than the result, and at least 1."""
    result, size = result.nan_to_num(0, 0, 0).abs(), size.nan_to_num(0, 0, 0).clamp(min=_LEAST)
    if not result.any():  # Then the error is measured as it is.
        return max(1.0, float(size.max())) if size.numel() else 1.0
    return max(1.0, float(size.sum() / result.sum()), float(size.norm() / result.norm()))
