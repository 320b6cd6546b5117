"""Finding a layer whose result is mostly rounding noise in half precision.

Its kernel is right for the numbers that it is given, so a check against the reference passes.
"""

import math
import random
from typing import Any

import torch
from torch import Tensor

from mmext.ops.runtime.observers import OpCall, moved_to
from mmext.ops.specs.rounding import with_floats

# The share of a result that rounding noise must reach. A sound layer's is under 0.01.
LOST = 0.3
# The root mean square of the error of rounding a number, over the number and its type's epsilon.
_ROUNDING = 0.21
_LEAST_ELEMENTS = 16


def is_half(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)


def noise_share(call: OpCall, seed: int) -> float:
    """How far rounding a forward call's inputs to their half precision moves its result."""
    assert call.spec.shrink is not None
    args, (cut,) = call.spec.shrink(call.args, call.outputs, random.Random(seed))
    args, generator = moved_to(torch.device("cpu"), args), torch.Generator().manual_seed(seed)

    def rounded_otherwise(tensor: Tensor) -> Tensor:
        if not is_half(tensor):
            return tensor
        draws = torch.randn(tensor.shape, generator=generator, device="cpu")
        return tensor.double() * (1 + _ROUNDING * torch.finfo(tensor.dtype).eps * draws)

    change = call.spec.reference(*with_floats(rounded_otherwise, args)) - call.spec.reference(*args)
    # Where the image is flat, a part of a sound result may be no more than noise.
    return share_of(_rms(change), cut, call.outputs[0])


def noise_of_sum(*terms: Any) -> float:
    """The noise that rounding has left in the terms of an addition or subtraction."""
    return math.hypot(
        *(_ROUNDING * torch.finfo(t.dtype).eps * _rms(t) for t in terms if is_half(t))
    )


def share_of(noise: float, *results: Tensor) -> float:
    """``noise`` over the largest of the results, and at most 1."""
    sizes = [noise, *map(_rms, results)]
    if not noise or not all(map(math.isfinite, sizes)) or results[-1].numel() < _LEAST_ELEMENTS:
        return 0.0
    return noise / max(sizes)


def _rms(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.float())) / math.sqrt(max(tensor.numel(), 1))
