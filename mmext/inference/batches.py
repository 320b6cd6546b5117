"""Which images and tiles go through the model together."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from mmext.utils.arguments import Arguments

T = TypeVar("T")

# The input pixels of a batch. A CPU gains only while a batch's feature maps fit in its caches.
_CPU_PIXELS, _OTHER_PIXELS = 2**18, 2**22
_MAX_SIZE = 32
# The most batches that wait to be filled, which bounds the memory that mixed sizes take.
_MAX_OPEN = 8


class Batching:
    """Batches of inputs of one shape. Padding to a common shape would change their detections."""

    def __init__(self, batch_size: int | None, device: torch.device) -> None:
        self._size = None if batch_size is None else Arguments().integer("--batch-size", batch_size)
        self._pixels = _CPU_PIXELS if device.type == "cpu" else _OTHER_PIXELS

    def size(self, pixels: int) -> int:
        """Return how many inputs of this many pixels make a batch."""
        return self._size or min(max(self._pixels // pixels, 1), _MAX_SIZE)

    def batches(self, items: Iterable[T], image_of: Callable[[T], Any]) -> Iterator[list[T]]:
        """Group the items, not always in their order, by the shape of their ``[C, H, W]`` image."""
        waiting: dict[tuple[Any, ...], list[T]] = {}
        for item in items:
            image = image_of(item)
            if not isinstance(image, torch.Tensor):  # As from a pipeline with several views.
                yield [item]
                continue
            kind = (image.shape, image.dtype)
            waiting.setdefault(kind, []).append(item)
            if len(waiting[kind]) >= self.size(image.size(-2) * image.size(-1)):
                yield waiting.pop(kind)
            elif len(waiting) > _MAX_OPEN:
                yield waiting.pop(next(iter(waiting)))
        yield from waiting.values()
