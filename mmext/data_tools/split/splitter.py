"""``mmext split``."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mmext.datasets import Split
from mmext.datasets.formats.dota import write_dota_labels
from mmext.datasets.io.stretch import ReadOptions, ValueRange
from mmext.datasets.io.tile_reader import UnreadableImage, open_for_tiles
from mmext.datasets.messages import warn
from mmext.datasets.tiling import (
    CUT_DIFFICULTY,
    MIN_TILE_SIZE,
    OVERLAP,
    PADDING,
    TILE_SIZE,
    dota_tiles,
    iof_in_tile,
    tile_name,
)
from mmext.utils import UserError
from mmext.utils.arguments import Arguments
from mmext.utils.files import PathLike
from mmext.utils.progress import ImageProgress
from mmext.utils.text import format_names, printable

from ..output_folder import require_empty, staging_folder
from .sources import Source, read_sources
from .tile_images import TileImages

_MAX_TILE_SIZE = 16384
# Warnings of what the tiles' labels lack. No later check of the tiles could notice it.
_UNPLACED = (
    "{} object(s) are left out, as no tile shows enough of them: {}. "
    "Unless they lie off the image's data, raise --overlap or lower --iof-thr."
)
_CROWDS = (
    "{} crowd region(s) are left out, as DOTA text cannot mark them: {}. "
    "They now count as background; label their objects one by one to keep them."
)
_RESIZED = (
    "{} image(s) have another size than their labels state: {}. "
    "If they were resized or turned after labelling, the boxes are misplaced."
)


@dataclass
class SplitResult:
    """What :func:`split` wrote.

    Attributes:
        out: The output folder.
        classes: The class names of all inputs.
        images: The number of images that were cut.
        tiles: The number of tiles.
        objects: The number of objects in the images.
        left_out: The number of objects that are in no tile.
        skipped: The message for each image that could not be read.
    """

    out: Path
    classes: tuple[str, ...]
    images: int = 0
    tiles: int = 0
    objects: int = 0
    left_out: int = 0
    skipped: dict[Path, str] = field(default_factory=dict)

    def __str__(self) -> str:
        kept = f", with {self.objects - self.left_out} of their {self.objects} object(s)"
        kept = kept if self.objects else ", with no labelled object"
        return printable(
            f"{self.tiles} tile(s) of {self.images} image(s){kept}. The tiles are in {self.out}"
        )


def split(
    folders: PathLike | Split | Iterable[PathLike | Split],
    out: PathLike,
    *,
    tile_size: int = TILE_SIZE,
    overlap: int = OVERLAP,
    rates: Sequence[float] = (1.0,),
    iof_thr: float = 0.7,
    image_rate_thr: float = 0.6,
    padding: Sequence[int] | None = PADDING,
    image_format: str = "png",
    format: str | None = None,
    classes: Sequence[str] | None = None,
    value_range: ValueRange = None,
    bands: Sequence[int] | None = None,
    percentiles: Sequence[float] | None = None,
    progress: bool = True,
) -> SplitResult:
    """Cut images and their labels into tiles with DOTA text labels, as the DOTA recipe does.

    A TIFF is read a tile at a time, and tiles that are all no-data are left out.
    An image that cannot be read is reported on standard error and listed in the result.

    Args:
        folders: Data in any layout that :func:`~mmext.datasets.find_splits` knows, or splits
            that it gave. They go together, but if a folder has several splits, each split gets
            a subfolder.
        out: A new or empty folder, which fills only when all tiles are done.
        tile_size: The side of a tile, in pixels.
        overlap: The pixels that neighbouring tiles share.
        rates: Images are cut once for each, with the size and the overlap divided by it.
        iof_thr: A tile gets an object if it shows this share of it.
        image_rate_thr: The image must fill more than this share of a tile, unless it fills none so.
        padding: The BGR colour of a tile's part that is off the image. With None that is cut off.
        image_format: ``'png'``, ``'jpg'``, ``'tif'`` or ``'bmp'``. TIFF keeps an image's place
            on the map, and takes PNG's place for bands that PNG cannot hold.
        format: The labels' format, as in :func:`~mmext.datasets.read_split`.
        classes: The class names, as there.
        value_range: As in :class:`~mmext.datasets.LoadImage`. Tiles have 8 bits, so give this
            and the next two as the config has them.
        bands: As there. Each band keeps its number, so that one config reads tiles and images.
            Those after the highest chosen are left out. With None, tiles have only the colours.
        percentiles: As there.
        progress: Show progress on standard error.

    Returns:
        The numbers of images, tiles and objects, and the images that were skipped.

    Example:
        >>> from mmext.datasets import generate_scenes
        >>> generate_scenes("large", 1, seed=0, size=192)
        >>> result = split("large", "tiles", tile_size=128, overlap=64, progress=False)
        >>> result.images, result.tiles
        (1, 4)
    """
    grids = _grids(tile_size, overlap, rates)
    # With 0, every tile would get every object of its image.
    Arguments().number("--iof-thr", iof_thr, 0.001, 1)
    Arguments().number("--image-rate-thr", image_rate_thr, 0, 1)
    images = TileImages(ReadOptions.of(value_range, bands, percentiles), padding, image_format)
    target = Path(out).expanduser()
    require_empty(target, "tiles")
    several = [folders] if isinstance(folders, str | os.PathLike | Split) else folders
    groups, names = read_sources(several, format, classes)
    result = SplitResult(target, names)
    warnings: dict[str, list[str]] = {_UNPLACED: [], _CROWDS: [], _RESIZED: []}

    def cut(source: Source, folder: Path, bar: ImageProgress) -> None:
        """Cut one image. Its pixels are freed on return, before the next is read."""
        path = source.image.path
        try:
            with open_for_tiles(path, images.options) as raster:
                size, name = raster.size, folder / "images" / source.name
                planned = dota_tiles(size, grids, image_rate_thr)
                tiles, summary = images.write(raster, planned, name, bar.tiles)
        except UnreadableImage as error:
            result.skipped[path] = str(error)
            bar.finish(str(error), failed=True)
            return
        placed = _write_labels(source, tiles, folder / "labelTxt", names, iof_thr)
        for template, place in _label_warnings(source, size, placed):
            warnings[template].append(place)
        result.images += 1
        result.tiles += len(tiles)
        result.objects += len(placed)
        result.left_out += int((~placed).sum())
        renamed = "" if source.name == path.stem else f", as {source.name}"
        bar.finish(f"{path}: {summary}{renamed}")

    count = sum(map(len, groups.values()))
    with staging_folder(target) as stage, ImageProgress(count, shown=progress) as bar:
        for subfolder, sources in groups.items():
            for source in sources:
                cut(source, stage / subfolder, bar)
        if not result.images:
            raise UserError(
                "No image could be read, so there are no tiles. The lines above say why."
            )
        if names:
            # A name that starts with "# " or "0 " would be read back as a comment or an index.
            lines = (re.sub(r"^([#0]) ", r"\1-", name) + "\n" for name in names)
            (stage / "classes.txt").write_bytes("".join(lines).encode())
    for template, places in warnings.items():
        if places:
            warn(template.format(len(places), format_names(places)))
    return result


def _write_labels(
    source: Source, tiles: np.ndarray, folder: Path, classes: Sequence[str], iof_thr: float
) -> np.ndarray:
    """Write each tile's labels, and return for each object whether a tile got it."""
    labels = source.image.labels
    placed = np.zeros(len(labels), bool)
    if source.classes is None:
        return placed
    usable = labels.has_area() & ~labels.crowd
    for tile in tiles:
        iof = iof_in_tile(labels.corners, tile)
        kept = usable & (iof >= iof_thr)
        write_dota_labels(
            folder / f"{tile_name(source.name, tile)}.txt",
            labels.corners[kept] - tile[:2],
            [source.classes[index] for index in labels.class_ids[kept]],
            np.where(iof < 1, CUT_DIFFICULTY, labels.difficulty)[kept],
            classes,
        )
        placed |= kept
    return placed


def _label_warnings(
    source: Source, size: tuple[int, int], placed: np.ndarray
) -> Iterator[tuple[str, str]]:
    """Yield a message's template and the place, for all that cutting drops from the labels."""
    image, labels = source.image, source.image.labels
    name = printable(image.path.name)
    # The reader has already warned of the objects without area.
    unplaced = ~placed & ~labels.crowd & labels.has_area()
    for template, mask in (_UNPLACED, unplaced), (_CROWDS, labels.crowd):
        yield from ((template, f"{name} (label {labels.unit} {n})") for n in labels.lines[mask])
    if (stated := image.stated_size) and stated != size:
        yield _RESIZED, f"{name} ({size[0]} x {size[1]}, not {stated[0]} x {stated[1]})"


def _grids(tile_size: int, overlap: int, rates: Sequence[float]) -> list[tuple[int, int]]:
    """Each rate's side and overlap, rounded down as in the recipe."""
    Arguments().integer("--tile-size", tile_size, MIN_TILE_SIZE, _MAX_TILE_SIZE)
    Arguments().integer("--overlap", overlap, 0, tile_size - 1)
    if np.ndim(rates) != 1 or not len(rates):
        raise Arguments().error("--rates", "a list of numbers, such as [0.5, 1]", rates)
    grids: dict[int, int] = {}
    for rate in rates:
        Arguments().number("--rates", rate, tile_size / _MAX_TILE_SIZE, tile_size / MIN_TILE_SIZE)
        side, shared = int(tile_size / rate), int(overlap / rate)
        if side in grids or side == shared:
            fault = "as another rate does" if side in grids else "that overlap entirely"
            raise UserError(f"--rates: {rate:g} gives tiles of {side} px {fault}. Leave it out.")
        grids[side] = shared
    return list(grids.items())
