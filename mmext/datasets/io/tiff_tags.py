"""What a TIFF's tags say, and GDAL does not tell."""

import contextlib
import os
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import TiffImagePlugin as tiff

from .orientation import ORIENTATION_TAG

_RGB, _CMYK, _YCBCR, _LAB = 2, 5, 6, 8
_UNCOMPRESSED, _JPEG = 1, 7


class TiffTags(NamedTuple):
    """Facts of a TIFF's first image.

    Attributes:
        orientation: The value of that tag, or None.
        is_raw_rgb: It is uncompressed 8-bit RGB, and all there. GDAL can copy such a file three
            times as fast as through its cache, but would then miss a cut.
        is_flipped_by_block: libtiff converts its colours for GDAL, and flips each block by the
            orientation as it does so, which scrambles the image.
    """

    orientation: object = None
    is_raw_rgb: bool = False
    is_flipped_by_block: bool = False


def read_tags(file: BinaryIO) -> TiffTags | None:
    """Read the tags of a file that is open at its start. None if it is no TIFF."""
    start = file.read(16)
    if start[:4] not in tiff.PREFIXES:
        return None
    found = TiffTags()
    # Pillow raises errors of many types. GDAL then decides whether the file is an image.
    with contextlib.suppress(Exception):
        # Pillow knows BigTIFF's mark only in little-endian order.
        header = b"II+\0" + start[4:] if b"+" in start[2:4] else start[:8]
        tags = tiff.ImageFileDirectory_v2(header, prefix=start[:2])
        file.seek(tags.next)
        tags.load(file)
        found = TiffTags(tags.get(ORIENTATION_TAG))
        colours, compression = tags[tiff.PHOTOMETRIC_INTERPRETATION], tags[tiff.COMPRESSION]
        if colours in (_CMYK, _LAB) or (colours == _YCBCR and compression != _JPEG):
            return found._replace(is_flipped_by_block=found.orientation in (2, 3, 4, 6, 7, 8))
        kind = (
            colours,
            compression,
            tags[tiff.BITSPERSAMPLE],
            tags.get(tiff.PLANAR_CONFIGURATION, 1),
        )
        if kind == (_RGB, _UNCOMPRESSED, (8, 8, 8), 1):
            starts, lengths = tags[tiff.STRIPOFFSETS], tags[tiff.STRIPBYTECOUNTS]
            size = 3 * tags[tiff.IMAGEWIDTH] * tags[tiff.IMAGELENGTH]
            end = int(np.add(starts, lengths).max())
            return found._replace(
                is_raw_rgb=sum(lengths) == size and end <= file.seek(0, os.SEEK_END)
            )
    return found
