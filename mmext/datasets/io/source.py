"""What :class:`~mmext.datasets.io.raster.Raster` needs of a file format, and the limits on size."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from mmext.utils import UserError
from mmext.utils.files import PathLike

MAX_IMAGE_PIXELS = 2**30
"""The most pixels in an image that is read whole, as in 32,768 x 32,768. Also OpenCV's limit."""
MAX_IMAGE_SIDE = 2**20
CHUNK_PIXELS = 2**21
"""About how many pixels are held at once, in their own type, on a pass over an image."""

Window = tuple[int, int, int, int]
"""``(left, top, right, bottom)`` in pixels. Right and bottom lie just outside."""


class Source(Protocol):
    """An open file's pixels as they are stored: neither turned nor stretched."""

    size: tuple[int, int]
    """``(width, height)``."""
    block_size: tuple[int, int]
    """The ``(width, height)`` of the parts that are decoded in one go."""
    orientation: object
    """The value of the orientation tag, or None."""

    @property
    def count(self) -> int:
        """The number of bands. A palette counts as red, green and blue."""

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def bits(self) -> int:
        """The bits that a value takes in the file, which may be fewer than its type's."""

    @property
    def colour_bands(self) -> tuple[int, ...]:
        """The bands of red, green and blue, or the one of grey, counted from 1."""

    @property
    def has_alpha(self) -> bool:
        """Whether the last band only says where there is data."""

    def read(self, bands: Sequence[int], window: Window) -> np.ndarray:
        """Return ``[H, W, len(bands)]``."""

    def mask(
        self, bands: Sequence[int], window: Window, values: np.ndarray | None
    ) -> np.ndarray | None:
        """Return where the file says that there is data, or None for everywhere.

        The shape is ``[H, W, len(bands)]`` or ``[H, W, 1]``. ``values`` is what :meth:`read`
        gave, if the caller has it.
        """

    def close(self) -> None: ...


def chunks(source: Source, window: Window) -> Iterator[Window]:
    """Cut a window into parts of bounded size, of whole blocks where blocks are small enough."""
    left, top, right, bottom = window
    block_width, block_height = source.block_size
    width = min(right - left, max(CHUNK_PIXELS // block_height // block_width, 1) * block_width)
    height = max(CHUNK_PIXELS // width, 1)
    height -= height % block_height if height > block_height else 0
    for y in range(top, bottom, height):
        for x in range(left, right, width):
            yield x, y, min(x + width, right), min(y + height, bottom)


def check_size(path: PathLike, width: int, height: int) -> None:
    """Refuse an image that is too large to be held whole."""
    if width * height > MAX_IMAGE_PIXELS or max(width, height) > MAX_IMAGE_SIDE:
        raise UserError(
            f"{path}: {width:,} x {height:,} pixels is past the limit of {MAX_IMAGE_PIXELS:,} "
            f"pixels, or {MAX_IMAGE_SIDE:,} on a side. Cut it into tiles with mmext split, which "
            "like mmext detect takes a TIFF of any number of pixels. gdal_translate makes one."
        )


def unreadable(path: PathLike, error: object) -> UserError:
    """Return the error for a file that the system or a decoder refuses."""
    return UserError(f"{path}: cannot be read ({error}). Replace or remove it.")
