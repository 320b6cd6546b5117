"""Splitting a batch into slabs of a few images, so that layout and type conversions stay small."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.tensors import CHANNELS_LAST, PLANAR, compute_type, copy_map, new_map
from .checks import Layout


class Maps(NamedTuple):
    """A call's tensors that have a batch, in the order of ``Slab`` in ``csrc/deform_conv``.

    Those that it lacks or does not want are None.
    """

    input: Tensor
    offset: Tensor
    mask: Any = None
    output: Any = None
    grad_output: Any = None
    grad_input: Any = None
    grad_offset: Any = None
    grad_mask: Any = None

    @property
    def words(self) -> tuple[Any, ...]:
        """As the entries take a slab."""
        return (self.input.shape[0], *self)


# For each of the maps: its layout, whether it is in the type of sums, and whether it is written.
_FORMS = (
    (CHANNELS_LAST, False, False),
    (PLANAR, True, False),
    (PLANAR, True, False),
    (CHANNELS_LAST, False, True),
    (CHANNELS_LAST, False, False),
    (CHANNELS_LAST, True, True),
    (PLANAR, True, True),
    (PLANAR, True, True),
)


def slabs(layout: Layout, whole: Maps, dtype: torch.dtype, elements: int) -> Iterator[Maps]:
    """Yield the tensors' own memory where it suits a kernel of ``dtype``, and else a copy.

    A slab has as many images as keep each of its tensors to ``elements``, and at least one. Its
    results are stored when the next is asked for.
    """
    images, sum_type = whole.input.shape[0], compute_type(whole.input)
    widest = max(layout.filters, whole.offset.shape[1]) * layout.pixels
    step = max(1, elements // max(layout.channels * layout.height * layout.width, widest))
    # The first slab is the largest. New copies for each would leave holes in malloc's heap.
    copies: dict[int, Tensor] = {}
    for first in range(0, images, step):
        staged: list[Any] = []
        results = []
        for place, (tensor, (order, is_sum, is_result)) in enumerate(
            zip(whole, _FORMS, strict=True)
        ):
            part = tensor if tensor is None or step >= images else tensor[first : first + step]
            wanted = sum_type if is_sum else dtype
            if part is None or (part.dtype is wanted and part.is_contiguous(memory_format=order)):
                staged.append(part)
                continue
            if place not in copies:
                copies[place] = new_map(part, part.shape, order, wanted)
            copy = copies[place] if first == 0 else copies[place][: part.shape[0]]
            staged.append(copy if is_result else copy_map(copy, part))
            if is_result:
                results.append((part, copy))
        yield Maps._make(staged)
        for part, copy in results:
            copy_map(part, copy)
