"""Where an image's tiles lie, what they are named, and which of its objects each tile gets.

A tile is ``(left, top, right, bottom)`` in the image's pixels. "The DOTA recipe" is the way in
which MMRotate's ``img_split.py`` cuts that data set.
"""

import re
from collections.abc import Sequence

import numpy as np
import torch

from mmext import ops

TILE_SIZE = 1024
"""The side of a tile in the DOTA recipe, in pixels."""

OVERLAP = 200
"""The pixels that neighbouring tiles share in the DOTA recipe."""

PADDING = (104, 116, 124)
"""The recipe's BGR colour for the part of a tile that is off the image: ImageNet's mean."""

CUT_DIFFICULTY = 2
"""The difficulty that the recipe gives an object of which a tile shows only a part."""

MIN_TILE_SIZE = 32
"""In a tile's name, a number below this is not its side but the DOTA devkit's resize rate."""


TILE_SUFFIX = r"__(\d+(?:\.\d+)?)__(\d+)___(\d+)"
"""What follows an image's name in its tile's: the tile's side, left and top."""


def tile_grid(size: tuple[int, int], tile_size: tuple[int, int], overlap: int) -> np.ndarray:
    """Return the int64 ``[T, 4]`` tiles that cover an image.

    Both sizes are ``(width, height)``. The last tile of a row or a column moves back to end with
    the image, so a tile passes the image's edge only if the image is the smaller.
    """
    lefts, tops = (
        [*range(0, length - side, side - overlap), max(length - side, 0)]
        for length, side in zip(size, tile_size, strict=True)
    )
    starts = np.stack(np.meshgrid(lefts, tops), axis=-1).reshape(-1, 2)
    return np.hstack([starts, starts + tile_size]).astype(np.int64)


def dota_tiles(
    size: tuple[int, int], grids: Sequence[tuple[int, int]], image_rate_thr: float
) -> np.ndarray:
    """Return the square tiles for each ``(side, overlap)`` that the image fills well enough.

    It must fill more than ``image_rate_thr`` of a tile. If it fills none so, the fullest stay.
    """
    tiles = np.vstack([tile_grid(size, (side, side), overlap) for side, overlap in grids])
    sides = tiles[:, 2:] - tiles[:, :2]
    filled = (np.minimum(sides, size) / sides).prod(axis=1)
    wanted = filled > image_rate_thr
    return tiles[wanted if wanted.any() else filled > filled.max() - 0.01]


def iof_in_tile(corners: np.ndarray, tile: np.ndarray) -> np.ndarray:
    """Return the share of each of ``[N, 4, 2]`` objects that is in a tile: its IoF.

    The share is exactly 1 for an object with no corner outside, and below 1 for any other.
    """
    moved, sides = corners - tile[:2], tile[2:] - tile[:2]
    inside = ((moved >= 0) & (moved <= sides)).all(axis=(1, 2))
    crossing = (
        ~inside & (moved.max(axis=1) > 0).all(axis=1) & (moved.min(axis=1) < sides).all(axis=1)
    )
    frame = torch.from_numpy(sides * np.array([[0.0, 0], [1, 0], [1, 1], [0, 1]])).reshape(1, 8)
    parts = ops.box_iou_quadri(torch.from_numpy(moved[crossing]).reshape(-1, 8), frame, mode="iof")
    iof = inside.astype(np.float64)
    iof[crossing] = np.minimum(parts[:, 0].numpy(), np.nextafter(1, 0))
    return iof


def pad_tile(pixels: np.ndarray, size: Sequence[int], colour: Sequence[int]) -> np.ndarray:
    """Fill a tile up to ``(width, height)``. Channels that ``colour`` has no value for get 0."""
    height, width = pixels.shape[:2]
    if (width, height) == tuple(size):
        return pixels
    padded = np.zeros((size[1], size[0], *pixels.shape[2:]), pixels.dtype)
    for channel, value in enumerate(colour):
        padded[..., channel] = value
    padded[:height, :width] = pixels
    return padded


def tile_name(image: str, tile: np.ndarray) -> str:
    """Return ``IMAGE__SIDE__LEFT___TOP``, which :func:`parse_tile_name` reads."""
    return f"{image}__{tile[2] - tile[0]}__{tile[0]}___{tile[1]}"


def parse_tile_name(name: str) -> tuple[str, float, int, int] | None:
    """Return the image's name, its resize rate and the tile's left and top; None for other names.

    The DOTA devkit writes a resize rate in the second field (``P0001__0.5__0___824``), and MMRotate
    the side of the tile (``P0001__1024__0___824``).
    """
    match = re.fullmatch(f"(.+){TILE_SUFFIX}", name)
    if match is None or float(match[2]) == 0:
        return None
    rate = float(match[2]) if float(match[2]) < MIN_TILE_SIZE else 1.0
    return match[1], rate, int(match[3]), int(match[4])
