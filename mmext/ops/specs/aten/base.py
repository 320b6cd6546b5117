"""What the specs of torch's operators share."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...spec import Compare, Cost, OpSpec, Shrink, nbytes

# A large call is cut to about this many elements of a tensor.
CUT_ELEMENTS = 2**13


def checked_spec(
    name: str,
    direction: Any,
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    compare: Compare,
    shrink: Shrink,
) -> OpSpec:
    """A spec that serves only to check real calls: it has no samples, and counts no arithmetic."""

    def cost(*args: Any) -> Cost:
        return Cost(nbytes(*(arg for arg in args if isinstance(arg, Tensor))), 0)

    return OpSpec(
        f"aten.{name}", kernel, reference, cost, lambda *_: (), compare, shrink, direction
    )
