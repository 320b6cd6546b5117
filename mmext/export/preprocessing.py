"""What a config's test pipeline says about the images that an exported file takes."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mmengine.config import Config

from mmext.datasets.io.stretch import swap_red_and_blue
from mmext.datasets.tiling import TILE_SIZE
from mmext.engine.bands import load_steps, read_options
from mmext.engine.config import scope_of, tested_dataset
from mmext.registry import DATASETS
from mmext.utils import UserError

MAX_SIDE = 8192
_LOADING = ("LoadImage", "LoadImageFromFile")
_FOR_LABELS = ("LoadAnnotations", "LoadRotatedAnnotations", "ConvertBoxType")


@dataclass(frozen=True)
class ExportInput:
    """The images that a file takes.

    Attributes:
        size: ``(width, height)``.
        scale_factor: By how much the pipeline scales an image, or ``None`` if to a fixed size.
        load_image: The bands and the stretch that the pipeline's ``LoadImage`` states.
        notes: Where the size came from, and what else the caller must do to an image.
    """

    size: tuple[int, int]
    scale_factor: float | None
    load_image: dict[str, Any]
    notes: tuple[str, ...]


def checked_size(size: int | Sequence[int]) -> tuple[int, int]:
    """Give ``(width, height)`` for a pair or for a square's side, or raise :class:`UserError`."""
    sides = list(size) if isinstance(size, Sequence) else [size, size]
    if len(sides) != 2 or not all(
        isinstance(side, numbers.Integral) and 1 <= side <= MAX_SIDE for side in sides
    ):
        raise UserError(
            f"The input size must be a width and a height from 1 to {MAX_SIDE} pixels, got "
            f"{size!r}. Set another with --size, and cut larger images into tiles."
        )
    return int(sides[0]), int(sides[1])


def export_input(cfg: Config, size: tuple[int, int] | None) -> ExportInput:
    """Read the test pipeline. Without ``size``, choose the size that it gives."""
    dataset = tested_dataset(cfg)
    factor: float | None = 1.0
    fixed, others = None, []
    for step in dataset.get("pipeline") or ():
        kind = getattr(step["type"], "__name__", step["type"]).rpartition(".")[2]
        if kind == "Resize" and step.get("scale") is not None:
            fixed, factor = step["scale"], None
            if not step.get("keep_ratio"):
                others.append("Resize without keep_ratio")
        elif kind == "Resize" and isinstance(step.get("scale_factor"), float):
            factor = None if factor is None else factor * step["scale_factor"]
        elif kind not in (*_LOADING, *_FOR_LABELS, "PackDetInputs"):  # These change no pixel.
            others.append(kind)
            if kind == "Pad" and step.get("size") is not None:
                fixed = step["size"]

    notes = []
    if size is None:
        if fixed is not None:
            size, origin = checked_size(fixed), "the test pipeline's"
        else:
            with scope_of(cfg):
                size, origin = _size_from_data(dataset)
        notes.append(f"The input size is {origin}. Set another with --size.")
    if others:
        notes.append(f"Apply these steps of the test pipeline yourself: {', '.join(others)}.")
    reading = next((read_options(step).stated() for step in load_steps(dataset)), {})
    if "bands" in reading:
        order = ", ".join(
            map(str, swap_red_and_blue((reading["bands"] * 3)[:3] + reading["bands"][3:]))
        )
        notes.append(f"The input's channels are the bands {order}, in that order.")
    return ExportInput(size, factor, reading, tuple(notes))


def _size_from_data(dataset: Mapping[str, Any]) -> tuple[tuple[int, int], str]:
    tile = (TILE_SIZE, TILE_SIZE)
    try:
        height, width = DATASETS.build(dataset)[0]["inputs"].shape[-2:]
    except Exception as error:  # A data set is not needed, and each kind has its own errors.
        reason = str(error).partition(". ")[0] if dataset else "The config has no test set"
        return tile, f"a DOTA tile's, as no test image could be read ({reason})"
    if max(width, height) > 2 * TILE_SIZE:  # Such an image would be cut into tiles.
        return tile, f"a DOTA tile's, as the first test image is {width}x{height}"
    return (width, height), "that of the first test image, after the test pipeline"
