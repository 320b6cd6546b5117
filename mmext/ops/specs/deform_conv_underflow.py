"""How far underflow can move the results of a deformable convolution in float16.

On a GPU the columns, and their gradient, are kept in the input's type for the matrix products.
Rounding moves each that is subnormal by up to half a step. The results are linear in them, so
these bounds are half the sum of the magnitudes that multiply them. All are in steps.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..spec import Outputs


def output_bound(weight: Tensor) -> Tensor:
    """Each filter's bound, shaped to broadcast. The product is rounded before a bias is added."""
    return (weight.double().abs().sum((1, 2, 3)).view(-1, 1, 1) + 1) / 2


def gradient_bounds(
    reference: Callable[..., Outputs],
    grad: Tensor,
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    *rest: Any,
) -> list[Tensor | float]:
    """The bounds for input, offset, mask, weight and bias, from the modulated backward pass's
    ``reference`` and its arguments."""
    *settings, wanted = rest
    sizes, mask = input.double().abs(), None if mask is None else mask.abs()
    # With these, every column has a gradient of one half.
    halves = torch.full_like(grad, 0.5)
    means = torch.full_like(weight, settings[3] / len(weight), dtype=torch.float64)

    def spread(maps: Tensor, *chosen: int) -> Outputs:
        flags = [want and index in chosen for index, want in enumerate(wanted)]
        return reference(halves, maps, offset, mask, means, *settings, flags)

    of_input, _, of_mask, _, _ = spread(sizes, 0, 2)
    # An offset's gradient has the difference of two cells. Stripes of signs make that their sum.
    down, across = (1 - torch.arange(n, device=input.device) % 2 * 2 for n in input.shape[2:])
    of_offset = spread(sizes * down[:, None], 1)[1].abs()
    if wanted[1]:
        of_offset[:, 1::2] = spread(sizes * across, 1)[1][:, 1::2].abs()
    # The sum over pixels is rounded in parts: an image's, or those of at least its square root.
    of_sums = (len(grad) + math.sqrt(grad[:, 0].numel())) / 2
    of_columns = grad.double().abs().sum((0, 2, 3)).view(-1, 1, 1, 1) / 2
    return [of_input, of_offset, of_mask, of_columns + of_sums, of_sums]
