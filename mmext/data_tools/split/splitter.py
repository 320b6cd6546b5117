"""``mmext split``."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
import torch

from mmext.datasets import LoadImage, Split
from mmext.datasets.formats.dota import write_dota_labels
from mmext.datasets.io.image_files import write_image, writing_to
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
from mmext.utils.files import PathLike, make_writable_folder
from mmext.utils.progress import ImageProgress
from mmext.utils.text import format_names, printable

from .sources import Source, read_sources

__all__ = ["SplitResult", "split"]

_IMAGE_FORMATS = ("png", "jpg", "tif", "bmp")
_MAX_TILE_SIZE = 16384


@dataclass
class SplitResult:
    """What :func:`split` wrote.

    Attributes:
        images: The number of images that were cut.
        objects: The number of objects in those.
        left_out: The number of them that are in no tile.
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
    value_range: Sequence[float] | str | None = None,
    progress: bool = True,
) -> SplitResult:
    """Cut images and their labels into tiles with DOTA text labels, as the DOTA recipe does.

    An image that cannot be read is told on standard error and listed in the result's ``skipped``.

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
        image_format: ``'png'``, ``'jpg'``, ``'tif'`` or ``'bmp'``.
        format: The labels' format, as in :func:`~mmext.datasets.read_split`.
        classes: The class names, as there.
        value_range: As in :class:`~mmext.datasets.LoadImage`. Tiles have 8 bits.
        progress: Show progress on standard error.
    """
    recipe = _Recipe(
        _grids(tile_size, overlap, rates), iof_thr, image_rate_thr, padding, image_format
    )
    load = LoadImage(value_range)
    target = Path(out).expanduser()
    _require_empty(target)
    several = [folders] if isinstance(folders, str | os.PathLike | Split) else folders
    groups, names = read_sources(several, format, classes)
    result = SplitResult(target, names)
    losses = _Losses()

    def run(source: Source, folder: Path, shown: ImageProgress) -> None:
        """A function, so that one image is freed before the next is read."""
        path = source.image.path
        try:
            pixels = load.transform({"img_path": str(path)})["img"]
        except UserError as error:
            result.skipped[path] = str(error)
            shown.finish(str(error), failed=True)
            return
        size = (pixels.shape[1], pixels.shape[0])
        tiles = dota_tiles(size, recipe.grids, recipe.image_rate_thr)
        recipe.write_tiles(pixels, tiles, source.name, folder / "images", shown)
        placed = recipe.write_labels(source, tiles, folder / "labelTxt", names)
        losses.note(source, size, placed)
        result.images += 1
        result.tiles += len(tiles)
        result.objects += len(placed)
        result.left_out += int((~placed).sum())
        renamed = f", as {source.name}" * (source.name != path.stem)
        shown.finish(f"{path}: {size[0]} x {size[1]}, {len(tiles)} tile(s){renamed}")

    count = sum(map(len, groups.values()))
    with _filled_at_the_end(target) as stage, ImageProgress(count, shown=progress) as shown:
        for subfolder, sources in groups.items():
            for source in sources:
                run(source, stage / subfolder, shown)
        if not result.images:
            raise UserError(
                "No image could be read, so there are no tiles. The lines above say why."
            )
        if names:
            # With the space, these would read as a comment, or as an index before the name.
            lines = (re.sub(r"^([#0]) ", r"\1-", name) + "\n" for name in names)
            (stage / "classes.txt").write_bytes("".join(lines).encode())
    losses.tell()
    return result


@dataclass(frozen=True)
class _Recipe:
    grids: list[tuple[int, int]]
    iof_thr: float
    image_rate_thr: float
    padding: Sequence[int] | None
    image_format: str

    def __post_init__(self) -> None:
        # With 0, every tile would get every object of its image.
        Arguments().number("--iof-thr", self.iof_thr, 0.001, 1)
        Arguments().number("--image-rate-thr", self.image_rate_thr, 0, 1)
        if self.image_format not in _IMAGE_FORMATS:
            raise UserError(
                f"--image-format must be one of {', '.join(_IMAGE_FORMATS)}, "
                f"got {self.image_format!r}."
            )
        if self.padding is not None:
            if np.shape(self.padding) != (3,):
                raise UserError(f"--padding must be three numbers, B G R, got {self.padding!r}.")
            for value in self.padding:
                Arguments().integer("--padding", value, 0, 255)

    def write_tiles(
        self, pixels: np.ndarray, tiles: np.ndarray, name: str, folder: Path, shown: ImageProgress
    ) -> None:
        def write(tile: np.ndarray) -> None:
            left, top, right, bottom = tile.tolist()
            crop = pixels[top:bottom, left:right]
            below, beside = bottom - top - crop.shape[0], right - left - crop.shape[1]
            if self.padding is not None and (below or beside):
                colour = [*map(int, self.padding)]
                crop = cv2.copyMakeBorder(
                    crop, 0, below, 0, beside, cv2.BORDER_CONSTANT, value=colour
                )
            write_image(folder / f"{tile_name(name, tile)}.{self.image_format}", crop)

        # Encoding is most of the work, and OpenCV lets other threads run meanwhile.
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            try:
                for done, _ in enumerate(pool.map(write, tiles), 1):
                    shown.tiles(done, len(tiles))
            finally:
                pool.shutdown(cancel_futures=True)

    def write_labels(
        self, source: Source, tiles: np.ndarray, folder: Path, classes: Sequence[str]
    ) -> np.ndarray:
        """Write each tile's labels, and return for each object whether a tile got it."""
        labels = source.image.labels
        placed = np.zeros(len(labels), bool)
        if source.classes is None:
            return placed
        usable = labels.has_area() & ~labels.crowd
        for tile in tiles:
            iof = iof_in_tile(labels.corners, tile)
            kept = usable & (iof >= self.iof_thr)
            write_dota_labels(
                folder / f"{tile_name(source.name, tile)}.txt",
                labels.corners[kept] - tile[:2],
                [source.classes[index] for index in labels.class_ids[kept]],
                np.where(iof < 1, CUT_DIFFICULTY, labels.difficulty)[kept],
                classes,
            )
            placed |= kept
        return placed


class _Losses:
    """What the source's labels say and the tiles' do not, which no later check could notice."""

    def __init__(self) -> None:
        self._unplaced: list[str] = []
        self._crowds: list[str] = []
        self._resized: list[str] = []

    def note(self, source: Source, size: tuple[int, int], placed: np.ndarray) -> None:
        image, labels = source.image, source.image.labels
        name = printable(image.path.name)
        # The reader has told of the objects without area.
        unplaced = ~placed & ~labels.crowd & labels.has_area()
        self._unplaced += [f"{name} (label {labels.unit} {n})" for n in labels.lines[unplaced]]
        self._crowds += [f"{name} (label {labels.unit} {n})" for n in labels.lines[labels.crowd]]
        if (stated := image.stated_size) and stated != size:
            self._resized.append(f"{name} ({size[0]} x {size[1]}, not {stated[0]} x {stated[1]})")

    def tell(self) -> None:
        for found, what, remedy in [
            (
                self._unplaced,
                "object(s) are left out, as no tile shows enough of them",
                "Unless they lie off the image, raise --overlap or lower --iof-thr.",
            ),
            (
                self._crowds,
                "crowd region(s) are left out, as DOTA text cannot mark them",
                "They now count as background; label their objects one by one to keep them.",
            ),
            (
                self._resized,
                "image(s) have another size than their labels state",
                "If they were resized or turned after labelling, the boxes are misplaced.",
            ),
        ]:
            if found:
                warn(f"{len(found)} {what}: {format_names(found)}. {remedy}")


def _grids(tile_size: int, overlap: int, rates: Sequence[float]) -> list[tuple[int, int]]:
    """Each rate's side and overlap, rounded down as in the recipe."""
    Arguments().integer("--tile-size", tile_size, MIN_TILE_SIZE, _MAX_TILE_SIZE)
    Arguments().integer("--overlap", overlap, 0, tile_size - 1)
    if np.ndim(rates) != 1 or not len(rates):
        raise UserError(f"--rates must be a list of numbers, such as [0.5, 1], got {rates!r}.")
    grids: dict[int, int] = {}
    for rate in rates:
        Arguments().number("--rates", rate, tile_size / _MAX_TILE_SIZE, tile_size / MIN_TILE_SIZE)
        side, shared = int(tile_size / rate), int(overlap / rate)
        if side in grids or side == shared:
            fault = "as another rate does" if side in grids else "that overlap entirely"
            raise UserError(f"--rates: {rate:g} gives tiles of {side} px {fault}. Leave it out.")
        grids[side] = shared
    return list(grids.items())


def _require_empty(folder: Path) -> None:
    with writing_to(folder):
        names = sorted(os.listdir(folder)) if folder.is_dir() else []
    if taken := [name for name in names if not name.startswith(".")]:
        raise UserError(
            f"{folder} already holds {format_names(taken)}, and old tiles must not mix with new "
            "ones. Empty it, or name another folder with --out."
        )


@contextmanager
def _filled_at_the_end(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder inside ``folder``, whose entries move up if the block succeeds."""
    make_writable_folder(folder, "the output folder", "--out")
    with writing_to(folder), tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as stage:
        yield Path(stage)
        # The images last: a data set without them is refused, and one without labels is not.
        for entry in sorted(Path(stage).iterdir(), key=lambda path: path.name == "images"):
            entry.rename(folder / entry.name)
