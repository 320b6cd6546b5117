"""Writing an image's tiles, so that a config's ``LoadImage`` reads them as it reads the image.

Tiles have 8 bits, which ``LoadImage`` never stretches again, and each chosen band keeps its number.
"""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from mmext.datasets.io.image_files import write_image
from mmext.datasets.io.raster import Raster
from mmext.datasets.io.stretch import ReadOptions, joint_range, swap_red_and_blue
from mmext.datasets.io.tile_reader import TileReader, UnreadableImage, reading_image
from mmext.datasets.io.tile_stretch import write_tile_stretch
from mmext.datasets.tiling import pad_tile, tile_name
from mmext.utils import UserError, atomic_write
from mmext.utils.arguments import Arguments


@dataclass(frozen=True)
class TileImages:
    """The settings of the tiles' image files, as :func:`split` takes them."""

    options: ReadOptions
    padding: Sequence[int] | None
    image_format: str

    def __post_init__(self) -> None:
        Arguments().choice("--image-format", self.image_format, "png", "jpg", "tif", "bmp")
        if max(self.options.bands or [1]) > 3 and self.image_format in ("jpg", "bmp"):
            raise UserError(
                f"--image-format {self.image_format} cannot hold a band after the third. Use tif."
            )
        if self.padding is not None:
            if np.shape(self.padding) != (3,):
                raise Arguments().error("--padding", "three numbers, B G R", self.padding)
            for value in self.padding:
                Arguments().integer("--padding", value, 0, 255)

    def write(
        self,
        raster: Raster,
        tiles: np.ndarray,
        name: Path,
        on_tile: Callable[[int, int], None],
    ) -> tuple[np.ndarray, str]:
        """Write the tiles that have data.

        Args:
            raster: The image, opened with ``options``.
            tiles: ``[T, 4]``, row by row.
            name: The tiles' folder, and what their names begin with.
            on_tile: Called with the number of tiles that are done, and the number of all.

        Returns:
            The tiles that were written, and their summary for a log.

        Raises:
            UnreadableImage: The image is damaged. None of its tiles is left.
        """
        with reading_image():
            kept = self._kept_bands(raster)
            is_colour = len(kept.bands) in (1, 3)
            suffix = self.image_format if is_colour else "tif"
            as_geotiff = not is_colour or (suffix == "tif" and raster.transform is not None)
        reader, colour = TileReader(kept), self._colour(raster, kept)

        def file_of(tile: np.ndarray) -> Path:
            return name.with_name(f"{tile_name(name.name, tile)}.{suffix}")

        def save(pixels: np.ndarray, tile: np.ndarray) -> None:
            if self.padding is not None:
                pixels = pad_tile(pixels, tile[2:] - tile[:2], colour)
            if as_geotiff:
                _write_geotiff(file_of(tile), pixels, raster, tile)
            else:
                write_image(file_of(tile), pixels)

        has_data, threads = np.zeros(len(tiles), bool), torch.get_num_threads()
        waiting: deque[Future[None]] = deque()
        try:
            # Encoding is most of the work, and lets other threads run. Few tiles wait for it.
            with ThreadPoolExecutor(threads) as pool:
                for index, tile in enumerate(tiles):
                    if (pixels := reader.tile(tile)) is not None:
                        has_data[index] = True
                        waiting.append(pool.submit(save, pixels, tile))
                    while len(waiting) > (threads if index + 1 < len(tiles) else 0):
                        waiting.popleft().result()
                    on_tile(index + 1, len(tiles))
        except UnreadableImage:
            for tile in tiles[has_data]:
                file_of(tile).unlink(missing_ok=True)
            raise
        source, note = raster.source, ""
        if source.dtype != np.uint8 and has_data.any():
            write_tile_stretch(name.parent, self.options)
        if not is_colour:
            note = f" of {len(kept.bands)} bands, as TIFF"
        elif not self.options.bands and source.count - source.has_alpha > len(kept.bands):
            note = f" of {len(kept.bands)} of its {source.count} bands (--bands keeps others)"
        return tiles[has_data], reader.summary(len(tiles)) + note

    def _kept_bands(self, raster: Raster) -> Raster:
        """Return the image with all the bands that its tiles keep, in the file's order."""
        chosen, source = raster.bands, raster.source
        count = max(*chosen, len(source.colour_bands))
        if not self.options.bands or count == 1:
            return raster
        options = replace(self.options, bands=tuple(range(1, count + 1)))
        if ranges := raster.ranges:
            # The chosen bands decide a range that bands share.
            others = [joint_range(ranges)] * count
            if options.percentiles and len(set(chosen)) < count:
                others = Raster(raster.path, source, options).ranges or others
            by_band = dict(enumerate(others, 1)) | dict(zip(chosen, ranges, strict=True))
            options = ReadOptions(tuple(by_band.values()), options.bands)
        return Raster(raster.path, source, options)

    def _colour(self, raster: Raster, kept: Raster) -> Sequence[int]:
        """Return the padding for each of a tile's channels: the chosen bands read as its colour."""
        if self.padding is None or kept is raster:
            return () if self.padding is None else self.padding
        by_band = dict(zip(raster.bands, self.padding[::-1], strict=False))
        return [by_band.get(band, 0) for band in swap_red_and_blue(kept.bands)]


def _write_geotiff(path: Path, pixels: np.ndarray, raster: Raster, tile: np.ndarray) -> None:
    from mmext.datasets.io.gdal import encode_tiff

    profile = {}
    if (transform := raster.transform) is not None:
        matrix = np.array(transform[:6]).reshape(2, 3)
        matrix[:, 2] = matrix @ (*tile[:2], 1)
        profile = {"transform": type(transform)(*matrix.ravel().tolist()), "crs": raster.crs}
    count = pixels.shape[2]
    colours = (1, 2, 3) if count == 3 else raster.source.colour_bands
    data = encode_tiff(pixels[..., swap_red_and_blue(range(count))], colours, **profile)
    with atomic_write(path) as partial:
        partial.write_bytes(data)
