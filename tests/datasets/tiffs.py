"""Writing TIFFs as GDAL does, for tests."""

import warnings

import numpy as np
import rasterio


def write_tiff(path, pixels, mask=None, colormap=None, **options):
    """Write ``[H, W]`` or ``[H, W, bands]`` with GDAL's creation options, and return the path."""
    bands = np.atleast_3d(pixels).transpose(2, 0, 1)
    size = dict(zip(("count", "height", "width"), bands.shape, strict=True))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        with rasterio.open(path, "w", "GTiff", dtype=bands.dtype, **size, **options) as file:
            if colormap:
                file.write_colormap(1, colormap)
            file.write(bands)
            if mask is not None:
                file.write_mask(mask)
    return path
